"""The options of the span task."""

from dataclasses import dataclass

from jaxmp.errors import real_number
from jaxmp.tasks.options import RUNNING_TEXT, CorpusOptions, mask_ratio_flag


@dataclass(frozen=True, kw_only=True)
class SpanOptions(CorpusOptions):
    mask_ratio: float = mask_ratio_flag()
    mean_span: float = RUNNING_TEXT.flag(3.0, "span: the mean length of a span.")

    def __post_init__(self) -> None:
        super().__post_init__()
        real_number("mask_ratio", self.mask_ratio, 0.01, 0.9)
        real_number("mean_span", self.mean_span, 1)
