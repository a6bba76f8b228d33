"""Prompts with {fields}. A prompt that is too long loses text from its fields, and never its own words."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxmp.data.tokenising import encode_after, encode_texts
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError

Keep = Literal["start", "end"]  # the part of a long field that stays


class Part(NamedTuple):
    words: str
    field: str | None  # the one that follows the words


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool


@dataclass(frozen=True)
class Template:
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, text: str) -> "Template":
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise JaxmpError(f"The prompt {text!r} is no template: {error}. Write a plain brace twice.") from None
        if any(spec or conversion for _, _, spec, conversion in parsed):
            raise JaxmpError(f"The prompt {text!r} formats a field. Write only its name between the braces.")
        return cls(tuple(Part(words, field) for words, field, _, _ in parsed))

    @property
    def fields(self) -> list[str]:
        return [part.field for part in self.parts if part.field is not None]

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(self._pieces(values))

    def encode(
        self, tokenizer: Tokenizer, rows: Sequence[Mapping[str, str]], room: int, keep: Keep = "start"
    ) -> list[Encoded]:
        """The prompt filled with each row of values, in at most `room` ids. The longest field is truncated first."""
        encoded = [Encoded(ids, False) for ids in encode_texts(tokenizer, map(self.fill, rows))]
        too_long = [index for index, prompt in enumerate(encoded) if len(prompt.ids) > room]
        in_pieces = self._encode_pieces(tokenizer, [rows[index] for index in too_long])
        for index, pieces in zip(too_long, in_pieces, strict=True):
            encoded[index] = Encoded(self._truncated(pieces, room, keep), True)
        return encoded

    def _pieces(self, values: Mapping[str, str]) -> list[str]:
        """The prompt's own words and the fields' texts, in turn."""
        pieces = []
        for words, field in self.parts:
            if field is None:
                pieces += [words, ""]
            else:
                own = words.rstrip(" ")  # a space belongs to the word after it
                pieces += [own, words[len(own) :] + values[field]]
        return pieces

    def _encode_pieces(self, tokenizer: Tokenizer, rows: Sequence[Mapping[str, str]]) -> list[list[list[int]]]:
        """For each row, the ids of each of its `_pieces`."""
        preceding: list[str] = []
        texts: list[str] = []
        for values in rows:
            pieces = self._pieces(values)
            preceding += ["".join(pieces[:index]) for index in range(len(pieces))]
            texts += pieces
        ids = encode_after(tokenizer, preceding, texts)
        per_row = 2 * len(self.parts)
        return [ids[start : start + per_row] for start in range(0, len(ids), per_row)]

    def _truncated(self, pieces: list[list[int]], room: int, keep: Keep) -> list[int]:
        own_words = pieces[0::2]
        fields = pieces[1::2]
        room_for_fields = room - sum(map(len, own_words))
        if room_for_fields < len(self.fields):
            raise JaxmpError(
                "The prompt's own words fill the whole length, and leave no room for the text. Raise the length."
            )
        sizes = _fair_shares([len(field) for field in fields], room_for_fields)
        ids = []
        for words, field, size in zip(own_words, fields, sizes, strict=True):
            ids += words
            ids += field[:size] if keep == "start" else field[len(field) - size :]
        return ids


def _fair_shares(wanted: list[int], total: int) -> list[int]:
    """Divide `total` equally. What one does not need goes to those that want more."""
    shares = [0] * len(wanted)
    smallest_first = sorted(range(len(wanted)), key=wanted.__getitem__)
    for served, index in enumerate(smallest_first):
        shares[index] = min(wanted[index], total // (len(wanted) - served))
        total -= shares[index]
    return shares
