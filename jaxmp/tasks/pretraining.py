"""What the tasks on running text share: a corpus cut into windows, and perplexity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxmp.data.corpus import CORPUS_KINDS, Corpus, Framing, check_corpus, open_corpus
from jaxmp.data.examples import Draw, Examples, digest
from jaxmp.data.padding import Arrays
from jaxmp.data.splits import files_of_split, has_splits
from jaxmp.data.texts import CheckedTexts
from jaxmp.data.unknowns import Unknowns
from jaxmp.errors import JaxmpError, some
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.tasks.base import Reading, Scores, Task
from jaxmp.tasks.options import CorpusOptions
from jaxmp.tasks.preview import Preview, answered
from jaxmp.training.evaluation import mean_loss

_HELD_OUT = "holdout"  # the split that is the end of the training corpus
_COUNTED_AT_ONCE = 2**20  # tokens


@dataclass(frozen=True)
class Window:
    """The tokens that one example is made from."""

    ids: np.ndarray
    documents: np.ndarray  # each token's document, from 0
    rng: np.random.Generator  # this example's own, in this batch
    batch_rng: np.random.Generator  # gives the same numbers for every example of the batch


@dataclass(frozen=True, kw_only=True)
class Pretraining(CorpusOptions, Task):
    """A task on running text. A subclass says how long a window is, and makes an example from one.

    seq_length: the tokens of an example.
    documents: what a document is in a text file: the "file", a "paragraph" or a "line".
    text_field: where the text is in JSON Lines.
    holdout: the share of the corpus, at its end, that is evaluated on rather than trained on.
    """

    metrics = {"loss": min, "perplexity": min}
    predicts = False

    def frame(self, model: Model) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids before and after each document."""
        return (), model.config.eos_token_id[:1]

    def windows(self, model: Model) -> tuple[int, int]:
        """The tokens of a window, and how many of them the next one shares. Raises if the model does not suit."""
        raise NotImplementedError

    def example(self, model: Model, window: Window) -> Arrays:
        raise NotImplementedError

    def check(self, splits: Mapping[str, list[Path]]) -> None:
        for split, sources in splits.items():
            if self.holdout and splits.keys() == {"val"}:  # an evaluation on the end of the training corpus
                split = "train"
            check_corpus(_files_of(sources, split), self.text_field, self._checked)

    def read(self, sources: list[Path], split: str, reading: Reading) -> "Windows":
        if split == "train":
            return self._read_part(sources, split, reading, 0, 1 - self.holdout)
        if split == _HELD_OUT:
            return self._read_part(sources, "train", reading, 1 - self.holdout, 1)
        return self._read_part(sources, split, reading, 0, 1)

    def preview(self, model: Model, sources: list[Path], reading: Reading) -> Preview:
        windows = self.read(sources, "train", reading)
        first = windows.batch(np.array([0]), np.array([0]), None)
        counts = {"examples": len(windows), "tokens": windows.stop}
        if model.tokenizer is not None:
            unknowns = Unknowns(model.tokenizer)
            for start in range(0, windows.stop, _COUNTED_AT_ONCE):
                unknowns.add(windows.corpus.read(start, min(start + _COUNTED_AT_ONCE, windows.stop)).tolist(), [])
            counts["unknown_tokens"] = unknowns.count
        return Preview(self.shown(model, {name: rows[0] for name, rows in first.items()}), counts)

    def shown(self, model: Model, example: Arrays) -> str:
        """An example's text, with the trained tokens marked."""
        labels = example["labels"]
        return answered(model.tokenizer, example["input_ids"].tolist(), labels[labels >= 0].tolist())

    def read_held_out(self, sources: list[Path], reading: Reading) -> Examples | None:
        if self.holdout:
            return self.read(sources, _HELD_OUT, reading)
        return super().read_held_out(sources, reading)

    def evaluated(self, split: str) -> str:
        return _HELD_OUT if self.holdout and split == "val" else split

    def longest_example(self, config: Config) -> tuple[int, int]:
        return self.seq_length, max(self.seq_length // 4, 1)

    def score(self, model: Model, examples: Examples, batch_size: int) -> Scores:
        loss = mean_loss(model, examples, self.loss, batch_size)
        return Scores({"loss": loss, "perplexity": perplexity(loss)})

    def summary(self, result: dict[str, Any]) -> dict[str, Any]:
        loss = result.get("eval_loss", result.get("mean_loss"))
        return result if loss is None else result | {"perplexity": perplexity(loss)}

    @cached_property
    def _checked(self) -> CheckedTexts:
        return CheckedTexts()

    def _read_part(self, sources: list[Path], split: str, reading: Reading, begin: float, end: float) -> "Windows":
        """The windows of a part of the corpus, whose bounds are shares of its length."""
        model = reading.model
        size, overlap = self.windows(model)
        before, after = self.frame(model)
        framing = Framing(
            tokenizer=model.tokenizer, before=before, after=after, documents=self.documents, field=self.text_field
        )
        files = _files_of(sources, split)
        assert reading.cache is not None
        corpus = open_corpus(files, framing, reading.cache, reading.hosts, self._checked)
        start = round(begin * len(corpus))
        stop = round(end * len(corpus))
        if stop - start < 2:
            raise JaxmpError(f"holdout={self.holdout} of {len(corpus)} tokens leaves a part empty. Use more text.")
        reading.tell(f"{_HELD_OUT if begin else split}: {stop - start:,} tokens of {some(files)}.")
        corrected = model.tokenizer is not None and model.tokenizer.specials.corrected
        return Windows(self, model, corpus, range(start, stop - overlap, size - overlap), size, stop, corrected)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # more would overflow


def _files_of(sources: list[Path], split: str) -> list[Path]:
    """A folder whose files are not named for splits counts whole."""
    files = []
    for source in sources:
        files += files_of_split(source, split, CORPUS_KINDS) if has_splits(source) else [source]
    return files


@dataclass(frozen=True)
class Windows(Examples):
    task: Pretraining
    model: Model
    corpus: Corpus
    starts: range
    size: int
    stop: int  # the last window may be cut short here
    corrected: bool = False

    def __len__(self) -> int:
        return len(self.starts)

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> Arrays:
        examples = [self.task.example(self.model, self._window(int(indices[row]), int(row), draw)) for row in rows]
        return {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    def get_mask_representatives(self) -> np.ndarray:
        """The window with the most documents, and the last one, which may end in padding."""
        starts = np.arange(self.starts.start, self.starts.stop, self.starts.step)
        boundaries = np.unique(self.corpus.starts)  # an empty document is no segment
        stops = np.minimum(starts + self.size, self.stop)
        document_counts = np.searchsorted(boundaries, stops) - np.searchsorted(boundaries, starts, side="right")
        return np.array([document_counts.argmax(), len(self) - 1])

    def fingerprint(self) -> str:
        return digest(self.corpus.fingerprint(), self.task.identity())

    def further_facts(self) -> dict[str, object]:
        return {"tokens": self.stop}

    def _window(self, index: int, row: int, draw: Draw) -> Window:
        start = self.starts[index]
        stop = min(start + self.size, self.stop)
        documents = self.corpus.documents_of(start, stop)
        if draw is None:  # in an evaluation, an example must not depend on the batch size
            own_seed = [index]
            batch_seed = [index, 1]
        else:
            own_seed = [*draw, row, 2]
            batch_seed = [*draw, 3]
        return Window(
            ids=self.corpus.read(start, stop),
            documents=documents - documents[0],
            rng=np.random.default_rng(own_seed),
            batch_rng=np.random.default_rng(batch_seed),
        )
