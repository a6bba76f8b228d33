"""What a run would train on, for `jaxmp train --dry-run`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.models.base import Model
from jaxmp.models.text_format import Pair

TRAINED_FROM = "⟦"
TRAINED_TO = "⟧"


@dataclass(frozen=True)
class Preview:
    first_example: str  # with the trained tokens between TRAINED_FROM and TRAINED_TO
    counts: Mapping[str, int]


def marked(tokenizer: Tokenizer | None, ids: Sequence[int], trained: Sequence[bool]) -> str:
    """The text of `ids`, with marks around each run of trained tokens. Without a tokenizer, the numbers."""
    pieces = []
    before = ""
    stop = 0
    for is_trained, run in itertools.groupby(trained):
        start = stop
        stop += len(list(run))
        # Each run is spelt after those before it, since SentencePiece drops the space that a text starts with.
        whole = _spelt(tokenizer, ids[:stop])
        text = whole.removeprefix(before) if whole.startswith(before) else _spelt(tokenizer, ids[start:stop])
        pieces.append(f"{TRAINED_FROM}{text}{TRAINED_TO}" if is_trained else text)
        before = whole
    return "".join(pieces)


def answered(tokenizer: Tokenizer | None, context: Sequence[int], answer: Sequence[int]) -> str:
    """For an answer that is a text of its own, and is trained on whole."""
    return f"{_spelt(tokenizer, context)}\n{TRAINED_FROM}{_spelt(tokenizer, answer)}{TRAINED_TO}"


def shown_pair(model: Model, pair: Pair) -> str:
    if model.text_format.encoder_decoder or model.text_format.answers_in_blank:
        return answered(model.tokenizer, pair.context, pair.answer)
    trained = [False] * len(pair.context) + list(pair.learned or [True] * len(pair.answer))
    return marked(model.tokenizer, [*pair.context, *pair.answer], trained)


def _spelt(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    if tokenizer is None or any(tokenizer.id_to_token(index) is None for index in ids):
        return "".join(f"{index} " for index in ids)
    pieces = []
    for is_end, group in itertools.groupby(ids, lambda index: index in tokenizer.specials.stop):
        run = list(group)
        # SentencePiece spells its own end token as nothing.
        pieces += [str(tokenizer.id_to_token(index)) for index in run] if is_end else [tokenizer.spell(run)]
    return "".join(pieces)
