"""Sorting texts into classes: by the odds of label words in a prompt (cloze), or by a pooled head."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import jax
import numpy as np
from flax import nnx

from jaxmp.data.template import Template
from jaxmp.errors import JaxmpError, some
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.models.text_format import has_mask
from jaxmp.nn.losses import cross_entropy
from jaxmp.nn.pooler import add_pooler
from jaxmp.tasks.base import Scores, Task
from jaxmp.tasks.classify.classes import class_of, classes_of, classes_of_words
from jaxmp.tasks.classify.data import Labelled, class_names, read_labelled
from jaxmp.tasks.classify.examples import Texts
from jaxmp.tasks.classify.options import SEQ_LENGTH, ClassifyOptions
from jaxmp.tasks.classify.scores import class_scores
from jaxmp.tasks.predictions import with_results
from jaxmp.tasks.preview import TRAINED_FROM, TRAINED_TO, Preview
from jaxmp.tasks.reading import ParsedFiles, Reading, need_tokenizer
from jaxmp.training.evaluation import map_batches
from jaxmp.training.loss import reads_arrangement
from jaxmp.training.trainable import names_in
from jaxmp.types import Batch


@dataclass(frozen=True, kw_only=True)
class Classify(ClassifyOptions, Task):
    """With `label_words` it classifies by cloze, and otherwise with a head, which training adds.

    prompt: a template of the file's columns, such as "{sentence} It was [MASK].". The label word stands at
        [MASK]; without one, and always for causal models, it follows the prompt.
    label_words: one for each of the labels 0, 1, ...; or pairs, such as "entailment=yes".
    label_field: by default "label", or GLUE's other names for it.
    seq_length: longer texts lose their end. The default is 256, or what the model's positions allow.
    """

    name = "classify"
    metrics = {"accuracy": max, "loss": min}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and not Template.of(self.prompt).fields:
            raise JaxmpError(f'The prompt must name a column, as in "Review: {{sentence}}", not {self.prompt!r}.')
        if has_mask(self.prompt or "") and not self.label_words:
            raise JaxmpError("A prompt with a mask token needs the words to put there. Give --label-words.")

    def check(self, splits: Mapping[str, list[Path]]) -> None:
        records = {split: self._files.peek(sources, split) for split, sources in splits.items()}
        if "train" not in records:  # the classes may then be the model's
            return
        names = classes_of_words(self, records["train"]) if self.label_words else class_names(records["train"])
        for split_records in records.values():
            for record in split_records:
                class_of(record, names)  # refuses a label that is no class
                if record.label is None:
                    raise JaxmpError(
                        f"{record.where} has no label, so training cannot be scored on it. Give labelled data, or "
                        "afterwards use `jaxmp eval --predictions`."
                    )

    def longest_example(self, config: Config) -> tuple[int, int]:
        return self.seq_length or SEQ_LENGTH, 8

    def adapt(self, model: Model, sources: list[Path], seed: int) -> None:
        records = self._files.peek(sources, "train")
        if self.label_words:
            if not model.config.num_classes:
                model.config = model.config.replace(class_names=classes_of(self, model, records))
            return
        names = class_names(records)
        # Many labels that hardly repeat are probably a column of ids or texts.
        if len(names) < 2 or (len(names) > 20 and len(names) > len(records) / 2):
            raise JaxmpError(
                f"The training data has {len(names)} different labels ({some(names)}). Check --label-field."
            )
        add_pooler(model, names, seed)

    def with_own_layers(self, trainable: object) -> object:
        if trainable is None or self.label_words:
            return trainable
        names = names_in(trainable)
        return (
            [*names, "pooler"] if names else nnx.Any(cast(nnx.filterlib.Filter, trainable), nnx.PathContains("pooler"))
        )

    def read(self, sources: list[Path], split: str, reading: Reading) -> Texts:
        records = self._files.take(sources, split)
        examples = Texts(self, reading, records)
        found = f"{len(records):,} examples"
        if records[0].label is not None:
            # The counts show a stray label, which would otherwise just be one more class.
            counts = Counter(record.label for record in records).most_common()
            found += " (" + some([f"{count:,} {label!r}" for label, count in counts], 12) + ")"
        reading.tell(f"{split}: {found}. Truncated: {examples.truncated:,}, to {examples.seq_length} tokens.")
        examples.unknowns().report(f"the {split} examples")
        return examples

    def preview(self, model: Model, sources: list[Path], reading: Reading) -> Preview:
        if not self.label_words:  # as if it had the head that training adds
            names = class_names(self._files.peek(sources, "train"))
            model.config = model.config.replace(num_classes=len(names), class_names=names)
        examples = self.read(sources, "train", reading)
        answer = (self.words or examples.names)[examples.classes[0]]
        text = f"{need_tokenizer(model).spell(examples.contexts[0])}\n{TRAINED_FROM}{answer}{TRAINED_TO}"
        unknown = examples.unknowns().count
        return Preview(text, {"examples": len(examples), "truncated": examples.truncated, "unknown_tokens": unknown})

    @reads_arrangement
    def loss(self, model: Model, batch: Batch) -> tuple[jax.Array, jax.Array]:
        return cross_entropy(class_scores(model, batch), batch["classes"])

    def score(self, model: Model, examples: Texts, batch_size: int) -> Scores:
        scores = np.concatenate(list(map_batches(model, class_scores, examples, batch_size))).astype(np.float64)
        if not np.isfinite(scores).all():
            raise JaxmpError('The class scores are not finite. If float16 overflowed, use dtype="bfloat16".')
        log_probs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        chosen = log_probs.argmax(1)
        predictions = [
            with_results(
                record.row,
                {
                    **record.texts,
                    "label": record.label,
                    "prediction": examples.names[index],
                    "probability": float(np.exp(row[index])),
                },
            )
            for record, index, row in zip(examples.records, chosen, log_probs, strict=True)
        ]
        if (examples.classes < 0).any():  # the file has no labels
            return Scores({}, predictions)
        correct = int((chosen == examples.classes).sum())
        loss = -float(log_probs[np.arange(len(examples)), examples.classes].mean())
        return Scores({"loss": loss, "accuracy": correct / len(examples), "correct": correct}, predictions)

    @cached_property
    def _files(self) -> ParsedFiles[list[Labelled]]:
        fields = Template.of(self.prompt or "").fields
        return ParsedFiles(partial(read_labelled, fields=fields, label_field=self.label_field))
