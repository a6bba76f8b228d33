"""The options of the infill task."""

from dataclasses import dataclass

from jaxmp.errors import real_number
from jaxmp.tasks.options import RUNNING_TEXT, CorpusOptions, mask_ratio_flag


@dataclass(frozen=True, kw_only=True)
class InfillOptions(CorpusOptions):
    short_share: float = RUNNING_TEXT.flag(
        0.5, "infill: the share of batches that hide short spans.", aliases=["--bert-prob"]
    )
    sentence_share: float = RUNNING_TEXT.flag(
        0.3, "infill: the share of batches that hide sentences.", aliases=["--gap-sentence-prob"]
    )
    min_long_span: float = RUNNING_TEXT.flag(
        0.25, "infill: the least share of the text in a long span.", aliases=["--gpt-min-ratio"]
    )
    mask_ratio: float = mask_ratio_flag()

    def __post_init__(self) -> None:
        super().__post_init__()
        both = real_number("short_share", self.short_share) + real_number("sentence_share", self.sentence_share)
        real_number("short_share + sentence_share", both, most=1 + 1e-9)
        real_number("min_long_span", self.min_long_span, most=1)
        real_number("mask_ratio", self.mask_ratio, 0.01, 0.5)
