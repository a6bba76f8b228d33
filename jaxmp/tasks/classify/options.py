"""The options of the classify task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.options.flag import Section
from jaxmp.tasks.options import prompt_flag, seq_length_flag

CLASSIFY = Section("Task classify")
SEQ_LENGTH = 256  # the default, if the model's positions allow it


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions:
    prompt: str | None = prompt_flag()
    label_words: Sequence[str] = CLASSIFY.flag(
        (),
        "Words for the labels 0, 1, ..., or LABEL=WORD pairs. Without them, a head is trained.",
        metavar="A,B",
        kind=str,
        free_text=True,
    )
    label_field: str | None = CLASSIFY.flag(None, "The column or field of the labels.", shown_default="label")
    seq_length: int | None = seq_length_flag(None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "label_words", _as_entries(self.label_words))
        words = self.words
        if words and (len(words) < 2 or len(set(words)) < len(words) or "" in words):
            raise JaxmpError(
                f"Give two or more different label words, such as negative,positive; not {self.label_words}."
            )
        if self.seq_length is not None:
            whole_number("seq_length", self.seq_length)

    @property
    def words(self) -> tuple[str, ...]:
        """The label words, without the labels that they are paired with."""
        return tuple(entry.rpartition("=")[2].strip() for entry in self.label_words)

    @property
    def paired_labels(self) -> tuple[str, ...]:
        """The label of each word, if every word is paired with one."""
        if not all("=" in entry for entry in self.label_words):
            return ()
        return tuple(entry.rpartition("=")[0].strip() for entry in self.label_words)


def _as_entries(label_words: Sequence[str] | Mapping[object, str]) -> tuple[str, ...]:
    """Each entry is WORD or LABEL=WORD, whether they came as a list, a dict, or one string with commas."""
    if isinstance(label_words, str):
        label_words = label_words.split(",")
    elif isinstance(label_words, Mapping):
        label_words = [f"{label}={word}" for label, word in label_words.items()]
    return tuple(entry.strip() for entry in label_words)
