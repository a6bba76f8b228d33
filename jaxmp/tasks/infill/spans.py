"""Drawing the spans that each of GLM's three objectives hides. They come in the order in which they are generated."""

import functools
import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from jaxmp.data.tokenizers.base import Tokenizer

_MEAN_SHORT_SPAN = 3
_LONGEST_SHORT_SPAN = 39
_SENTENCE_END = re.compile("[.?!;:。？！；…\n]")


class Span(NamedTuple):
    start: int
    stop: int


def short_spans(maskable: np.ndarray, tokens_to_hide: int, max_spans: int, rng: np.random.Generator) -> list[Span]:
    """Spans of Poisson-distributed lengths, which never touch each other."""
    maskable = maskable.copy()
    spans: list[Span] = []
    while tokens_to_hide > 0 and len(spans) < max_spans and maskable.any():
        length = int(rng.poisson(_MEAN_SHORT_SPAN))
        if not 1 <= length <= min(_LONGEST_SHORT_SPAN, len(maskable)):
            continue
        starts_that_fit = np.flatnonzero(np.convolve(maskable, np.ones(length, int), "valid") == length)
        if starts_that_fit.size:
            start = int(rng.choice(starts_that_fit))
            spans.append(Span(start, start + length))
            maskable[start - 1 : start + length + 1] = False
            tokens_to_hide -= length
    return spans


def sentence_spans(
    tokenizer: Tokenizer,
    ids: np.ndarray,
    maskable: np.ndarray,
    tokens_to_hide: int,
    max_spans: int,
    rng: np.random.Generator,
) -> list[Span]:
    """Whole sentences. There are none to hide in a text of only one."""
    sentences = _sentences(tokenizer, ids, maskable)
    if len(sentences) < 2:
        return []
    spans = []
    for index in rng.permutation(len(sentences))[:max_spans]:
        if tokens_to_hide <= 0:
            break
        sentence = sentences[index]
        spans.append(sentence)
        tokens_to_hide -= sentence.stop - sentence.start
    return spans


def long_span(length: int, min_share: float, several_documents: bool, rng: np.random.Generator) -> Span:
    """One span of at least `min_share` of the text. In a single document, it ends the text only half the time."""
    longest = max(length - 2, 1)
    shortest = min(max(math.ceil(min_share * length), 1), longest)
    size = int(rng.integers(shortest, longest + 1))
    at_end = several_documents or length < 3 or rng.random() < 0.5
    start = length - size if at_end else int(rng.integers(1, length - size))
    return Span(start, start + size)


def _sentences(tokenizer: Tokenizer, ids: np.ndarray, maskable: np.ndarray) -> list[Span]:
    """A sentence ends with its punctuation, or before a token that may not be masked."""
    last_tokens = [
        index for index, token in enumerate(ids.tolist()) if not maskable[index] or _ends_sentence(tokenizer, token)
    ]
    sentences = []
    for previous, last in itertools.pairwise(last_tokens):
        sentence = Span(previous + 1, last + 1 if maskable[last] else last)
        if sentence.start < sentence.stop:
            sentences.append(sentence)
    return sentences


@functools.cache
def _ends_sentence(tokenizer: Tokenizer, token: int) -> bool:
    return tokenizer.id_to_token(token) is not None and bool(_SENTENCE_END.search(tokenizer.decode([token])))
