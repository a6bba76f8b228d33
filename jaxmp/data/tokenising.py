"""Tokenising many texts at once. The tokenizers' libraries spread a batch of texts over the CPU's cores."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxmp.data.records import LONGEST_PIECE
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.vocabularies import Pipeline, SentencePiece, Vocabulary

_CONTEXT = 40  # characters of the preceding text that may affect how a text is tokenised


def in_batches[T](items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Consecutive items, in batches of little enough text: a tokenizer takes a hundred times its text's memory."""
    batch: list[T] = []
    size = 0
    for item in items:
        if batch and size + characters(item) > LONGEST_PIECE:
            yield batch
            batch = []
            size = 0
        batch.append(item)
        size += characters(item) + 1  # an empty text takes memory too
    if batch:
        yield batch


def plain_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The ids of `text`, without the special tokens that the tokenizer puts around a text."""
    return tokenizer.encode(text, add_special_tokens=False)


def encode_texts(tokenizer: Tokenizer, texts: Iterable[str]) -> list[list[int]]:
    """The `plain_ids` of each text."""
    # A text goes to the library whole only if the tokenizer would not first split it at a special token, or refuse it.
    needs_tokenizer = re.compile("|".join(["[\ud800-\udfff]", *map(re.escape, tokenizer.specials.spelled)]))
    rows = []
    for batch in in_batches(texts, len):
        whole = list({text for text in batch if text and not needs_tokenizer.search(text)})
        ids_of = dict(zip(whole, _encode_batch(tokenizer.vocabulary, whole), strict=True))
        rows += [list(ids_of[text]) if text in ids_of else plain_ids(tokenizer, text) for text in batch]
    return rows


def _encode_batch(vocabulary: Vocabulary, texts: list[str]) -> list[list[int]]:
    if len(texts) > 1 and isinstance(vocabulary, Pipeline):
        return [encoding.ids for encoding in vocabulary.model.encode_batch_fast(texts, add_special_tokens=False)]
    if len(texts) > 1 and type(vocabulary) is SentencePiece:  # its subclass rewrites the text first
        return [[index + vocabulary.offset for index in ids] for ids in vocabulary.model.encode(texts)]
    return [vocabulary.encode(text) for text in texts]


def encode_after(tokenizer: Tokenizer, preceding: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
    """The ids of each text as it follows another. On its own, it would get a leading space from SentencePiece."""
    endings = [text[-_CONTEXT:] for text in preceding]
    joined = [ending + text for ending, text in zip(endings, texts, strict=True)]
    rows = []
    for text, start, both in zip(texts, encode_texts(tokenizer, endings), encode_texts(tokenizer, joined), strict=True):
        if both[: len(start)] == start:
            rows.append(both[len(start) :])
        else:  # a token spans the boundary
            rows.append(plain_ids(tokenizer, text))
    return rows


def encode_continuations(tokenizer: Tokenizer, prompts: Sequence[str], texts: Sequence[str]) -> list[list[int]]:
    """The ids of each text as it continues its prompt: after a space, unless the prompt ends in white space."""
    spaced = [text if prompt[-1:].isspace() else f" {text}" for prompt, text in zip(prompts, texts, strict=True)]
    return encode_after(tokenizer, prompts, spaced)
