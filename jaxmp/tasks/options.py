"""The options that several tasks share. Like each task's own `options.py`, it must not import JAX or NumPy."""

from dataclasses import dataclass

from jaxmp.errors import real_number, whole_number
from jaxmp.options.flag import Section

SEVERAL_TASKS = Section("Several tasks")
RUNNING_TEXT = Section("Tasks lm, infill and span")


def prompt_flag() -> str | None:
    return SEVERAL_TASKS.flag(
        None,
        'Such as "summarize: {source}" or "{sentence} It was [MASK].".',
        aliases=["--pattern"],
        metavar="TEMPLATE",
        free_text=True,
    )


def seq_length_flag[T](default: T) -> T:
    return SEVERAL_TASKS.flag(
        default,
        "The tokens of an example; for seq2seq and dpo, see --source-length.",
        shown_default="512; for classify, 256",
    )


def mask_padding_flag[T](default: T) -> T:
    return SEVERAL_TASKS.flag(
        default,
        "Hide the padding of GLM's context, or of a forecast's prompts.",
        aliases=["--mask-pad-token"],
        shown_default="for forecast",
        negatable=True,
    )


def source_length_flag() -> int | None:
    return SEVERAL_TASKS.flag(
        None, "The most tokens of a source or a prompt.", aliases=["--src-seq-length"], shown_default="512"
    )


def target_length_flag() -> int | None:
    return SEVERAL_TASKS.flag(
        None,
        "The most tokens of a target or an answer.",
        aliases=["--tgt-seq-length"],
        shown_default="128; for dpo, 512",
    )


def chat_flag() -> bool | None:
    return SEVERAL_TASKS.flag(
        None, "Put plain texts in the chat format.", negatable=True, shown_default="for chat models, in seq2seq"
    )


def mask_ratio_flag() -> float:
    return RUNNING_TEXT.flag(0.15, "The share of the text to hide.")


@dataclass(frozen=True, kw_only=True)
class CorpusOptions:
    """The options of every task on running text."""

    seq_length: int = seq_length_flag(512)
    documents: str = RUNNING_TEXT.flag(
        "file", "What a document is in a text file.", choices=("file", "paragraph", "line")
    )
    text_field: str = RUNNING_TEXT.flag("text", "Where the text is in JSON Lines.")
    holdout: float = RUNNING_TEXT.flag(0.0, "Evaluate on this share of the corpus, from its end.")

    def __post_init__(self) -> None:
        whole_number("seq_length", self.seq_length, least=2)
        real_number("holdout", self.holdout, most=0.9)
