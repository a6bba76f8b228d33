"""Stop strings. Only the tokenizer knows what tokens spell, so the host looks for them after each step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxmp.decoding.loop import Progress
from jaxmp.decoding.protocol import Generator, Vocabulary
from jaxmp.errors import JaxmpError
from jaxmp.options.decoding import DecodingOptions
from jaxmp.types import Array

UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer gives for the first bytes of a character


@dataclass(frozen=True)
class StopStrings:
    tokenizer: Vocabulary
    strings: tuple[str, ...]

    @classmethod
    def of(cls, model: Generator, options: DecodingOptions) -> "StopStrings | None":
        strings = as_strings(options.stop_strings)
        if not strings:
            return None
        if model.tokenizer is None:
            raise JaxmpError("stop_strings needs model.tokenizer, which is None. Set it, or use eos_token_id.")
        if options.num_beams > 1:
            raise JaxmpError("Beam search takes no stop_strings. Use eos_token_id, or num_beams=1.")
        return cls(model.tokenizer, strings)

    def applied(self, progress: Progress, history: Array) -> Progress:
        """`progress` with the lanes stopped whose newest token completes a string. It may begin in the prompt."""
        stopped = np.array(progress.stopped)
        # A token has at least one byte. SentencePiece drops the space that a text starts with, so take one more.
        tail = max(len(string.encode()) for string in self.strings) + 1
        live = progress.search.live
        for row, lane in np.argwhere(~stopped & ~progress.search.done):
            new = live.tokens[row, lane, : live.lengths[row, lane]]
            ids = [int(token) for token in (*history[row, -tail:], *new[-tail:]) if token >= 0]
            stopped[row, lane] = self._is_completed(ids[-tail:])
        return progress._replace(stopped=stopped)

    def _is_completed(self, ids: list[int]) -> bool:
        """Whether a string ends in what the last of `ids` adds to the text."""
        text = self.tokenizer.decode(ids)
        old = len(self.tokenizer.decode(ids[:-1]).rstrip(UNFINISHED))
        return any(string in text[max(old - len(string) + 1, 0) :] for string in self.strings)


def before_stop(text: str, strings: Sequence[str]) -> str:
    """`text` up to the first of the stop strings in it."""
    return text[: min((text.index(string) for string in strings if string in text), default=None)]


def as_strings(stop_strings: object) -> tuple[str, ...]:
    """The option `stop_strings`, which may be None, one string or several."""
    if stop_strings is None:
        return ()
    strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise JaxmpError(f"stop_strings must be a string or a list of strings, none empty, not {stop_strings!r}.")
    return tuple(strings)
