"""The options of the forecast task. `Forecast`'s docstring describes them."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxmp.errors import real_number, whole_number
from jaxmp.options.flag import Section

_FORECAST = Section("Task forecast")
_SEVERAL_TASKS = Section("Several tasks")

# The prompt names this many lags of the input, so the input must have as many steps.
PROMPT_LAGS = 5

_SIZES = (
    "horizon",
    "patch_length",
    "stride",
    "patch_width",
    "reprogramming_heads",
    "reprogramming_width",
    "prototypes",
    "backbone_layers",
)


@dataclass(frozen=True, kw_only=True)
class ForecastOptions:
    """A setting that is None takes the value that the model was trained with, or else the default."""

    input_length: int | None = _FORECAST.flag(None, "The steps read.", aliases=["--seq-len"], shown_default="96")
    horizon: int | None = _FORECAST.flag(None, "The steps forecast.", aliases=["--pred-len"], shown_default="96")
    backbone_layers: int | None = _FORECAST.flag(
        None, "The backbone's layers to keep.", aliases=["--llm-layers"], shown_default="6"
    )
    description: str | None = _FORECAST.flag(None, "A sentence about the data, for the prompt.", free_text=True)
    columns: Sequence[str] = _FORECAST.flag(
        (), kind=str, metavar="A,B", shown_default="all but the time", free_text=True
    )
    allow_gaps: bool = _FORECAST.flag(False, "Take rows at uneven times as even steps.")
    patch_length: int | None = _FORECAST.flag(None, aliases=["--patch-len"], shown_default="16")
    stride: int | None = _FORECAST.flag(None, shown_default="8")
    patch_width: int | None = _FORECAST.flag(
        None, "The width of a patch's embedding.", aliases=["--d-model"], shown_default="16"
    )
    reprogramming_heads: int | None = _FORECAST.flag(None, aliases=["--n-heads"], shown_default="8")
    reprogramming_width: int | None = _FORECAST.flag(
        None, "The width of a head.", aliases=["--d-ff"], shown_default="32"
    )
    prototypes: int | None = _FORECAST.flag(None, shown_default="1000")
    forecast_dropout: float | None = _FORECAST.flag(None, shown_default="0.1")
    mask_padding: bool | None = _SEVERAL_TASKS.flag(
        None,
        "Hide the padding of GLM's context, or of a forecast's prompts.",
        aliases=["--mask-pad-token"],
        negatable=True,
        shown_default="for forecast",
    )
    time_llm_weights: str | None = _FORECAST.flag(None, "A checkpoint of Time-LLM's own code.", metavar="FILE")

    def __post_init__(self) -> None:
        columns = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        object.__setattr__(self, "columns", tuple(name.strip() for name in columns))
        if self.input_length is not None:
            whole_number("input_length", self.input_length, least=PROMPT_LAGS)
        for name in _SIZES:
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        real_number("forecast_dropout", self.forecast_dropout or 0, most=0.99)
