"""The options of the seq2seq task."""

from dataclasses import dataclass

from jaxmp.errors import real_number, unknown, whole_number
from jaxmp.options.flag import Section
from jaxmp.tasks.options import chat_flag, mask_padding_flag, prompt_flag, source_length_flag, target_length_flag

SEQ2SEQ = Section("Task seq2seq")
SOURCE_LENGTH = 512  # the defaults, if the model's positions allow them
TARGET_LENGTH = 128
_SIDES = ("start", "end")


@dataclass(frozen=True, kw_only=True)
class Seq2SeqOptions:
    prompt: str | None = prompt_flag()
    source_field: str = SEQ2SEQ.flag("source", "Where the source is in JSON Lines.")
    target_field: str = SEQ2SEQ.flag("target", "Where the target is in JSON Lines.")
    source_length: int | None = source_length_flag()
    target_length: int | None = target_length_flag()
    truncate: str | None = SEQ2SEQ.flag(None, "Which part of a long source is dropped.", choices=_SIDES)
    chat: bool | None = chat_flag()
    mask_padding: bool = mask_padding_flag(False)
    ascii_quotes: bool = SEQ2SEQ.flag(False, "Replace curly quotes and en dashes.", negatable=True)
    label_smoothing: float = SEQ2SEQ.flag(0.0)
    num_beams: int = SEQ2SEQ.flag(1, "This and the next four are for the texts that an evaluation generates.")
    length_penalty: float | None = SEQ2SEQ.flag(None)
    no_repeat_ngram_size: int = SEQ2SEQ.flag(0)
    min_new_tokens: int = SEQ2SEQ.flag(0, aliases=["--min-tgt-length"])
    max_new_tokens: int | None = SEQ2SEQ.flag(None, aliases=["--out-seq-length"], shown_default="the target length")

    def __post_init__(self) -> None:
        for name in ("source_length", "target_length", "max_new_tokens", "num_beams"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        whole_number("no_repeat_ngram_size", self.no_repeat_ngram_size, least=0)
        whole_number("min_new_tokens", self.min_new_tokens, least=0)
        real_number("label_smoothing", self.label_smoothing, most=1)
        if self.truncate not in (None, *_SIDES):
            raise unknown("value of truncate", self.truncate, _SIDES)
