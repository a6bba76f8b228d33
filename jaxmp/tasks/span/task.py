"""T5's pre-training: span corruption."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxmp.data.padding import IGNORED, Arrays, padded, padding_mask
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.nn.resize import resize_embeddings
from jaxmp.tasks.base import check_length, need_tokenizer
from jaxmp.tasks.pretraining import Pretraining, Window
from jaxmp.tasks.span.options import SpanOptions

_SENTINELS = [f"<extra_id_{index}>" for index in range(100)]
_END = "[EOS]"


@dataclass(frozen=True, kw_only=True)
class Span(SpanOptions, Pretraining):
    """Hides `mask_ratio` of the text, in spans of `mean_span` tokens on average. `seq_length` is the encoder's.

    A tokenizer that lacks the sentinels or an end token, as BERT's does, gets them when training starts.
    """

    name = "span"

    def adapt(self, model: Model, sources: list[Path], seed: int) -> None:
        if Span.name not in model.text_format.objectives:
            return  # `windows` refuses it
        if not _sentinels(need_tokenizer(model)):
            model.tokenizer = model.tokenizer.with_tokens(_SENTINELS)
        if not model.tokenizer.specials.stop:
            model.tokenizer = model.tokenizer.with_tokens([_END])
            model.config = model.config.replace(eos_token_id=model.tokenizer.token_to_id(_END))
        if len(model.tokenizer) > model.embedding.rows:
            resize_embeddings(model, len(model.tokenizer))

    def windows(self, model: Model) -> tuple[int, int]:
        if Span.name not in model.text_format.objectives:
            raise JaxmpError(f"span trains a T5, not a {type(model).__name__}. Use --task lm, or for GLM infill.")
        sentinels = _sentinels(need_tokenizer(model))
        if not sentinels:
            raise JaxmpError("This tokenizer has no sentinels, such as <extra_id_0>. Give the model's own.")
        check_length(model, self.seq_length, least=4)
        return _window_length(self, len(sentinels)), 0

    def example(self, model: Model, window: Window) -> Arrays:
        sentinels = _sentinels(model.tokenizer)
        hidden, spans = _hidden_and_spans(self, len(window.ids), len(sentinels))
        shown_sizes = _partition(len(window.ids) - hidden, spans, window.rng)
        hidden_sizes = _partition(hidden, spans, window.rng)

        source = []
        target = []
        start = 0
        for sentinel, shown_size, hidden_size in zip(sentinels, shown_sizes, hidden_sizes, strict=False):
            middle = start + shown_size
            stop = middle + hidden_size
            source += [*window.ids[start:middle], sentinel]
            target += [sentinel, *window.ids[middle:stop]]
            start = stop
        source.append(model.config.eos_token_id[0])
        target.append(model.config.eos_token_id[0])
        return {
            "input_ids": padded([source], self.seq_length)[0],
            "attention_mask": padding_mask([source], self.seq_length)[0],
            "labels": padded([target], _target_length(self, len(sentinels)), IGNORED)[0],
        }


def _hidden_and_spans(options: SpanOptions, length: int, sentinels: int) -> tuple[int, int]:
    """How many of `length` tokens are hidden, and in how many spans."""
    hidden = max(min(round(length * options.mask_ratio), length - 1), 1)
    spans = max(min(round(hidden / options.mean_span), sentinels, length - hidden), 1)
    return hidden, spans


@functools.cache
def _window_length(options: SpanOptions, sentinels: int) -> int:
    """The longest text whose corrupted form fits the encoder."""

    def corrupted_length(length: int) -> int:
        hidden, spans = _hidden_and_spans(options, length, sentinels)
        return length - hidden + spans + 1

    length = 2
    while corrupted_length(length + 1) <= options.seq_length:
        length += 1
    return length


def _target_length(options: SpanOptions, sentinels: int) -> int:
    """That of a full window: its hidden tokens, their sentinels and the end token."""
    hidden, spans = _hidden_and_spans(options, _window_length(options, sentinels), sentinels)
    return hidden + spans + 1


def _partition(total: int, parts: int, rng: np.random.Generator) -> np.ndarray:
    """`total` cut at random into parts that are not empty."""
    cuts = np.sort(rng.permutation(np.arange(1, total))[: parts - 1])
    return np.diff([0, *cuts, total])


@functools.cache
def _sentinels(tokenizer: Tokenizer) -> list[int]:
    # mT5 spells them with a leading space.
    found = [tokenizer.token_to_id(token) or tokenizer.token_to_id(f"▁{token}") for token in _SENTINELS]
    return [index for index in found if index is not None]
