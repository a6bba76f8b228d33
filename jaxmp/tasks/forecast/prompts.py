"""The prompt that describes each window to the backbone."""

import math

import numpy as np

from jaxmp.data.padding import padded, padding_mask
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.models.forecaster import EPSILON, forecaster_of
from jaxmp.nn.ids import check_ids
from jaxmp.tasks.forecast.options import PROMPT_LAGS
from jaxmp.types import Array

_WIDTH_STEP = 16  # prompts are padded in steps, because each new width costs a compilation


def forecast_inputs(model: Model, windows: np.ndarray, width: int = 0) -> dict[str, Array]:
    """The forecaster's arguments for `windows`. The prompts are padded to `width`, or further if one is longer."""
    forecaster = forecaster_of(model)
    config = forecaster.config
    prompts = [model.tokenizer.encode(text) for text in prompt_texts(windows, config.horizon, config.description)]
    longest = max(map(len, prompts))
    if model.position_limit and longest + forecaster.num_patches > model.position_limit:
        raise JaxmpError(
            f"A prompt of {longest} tokens and {forecaster.num_patches} patches need more than the backbone's "
            f"{model.position_limit} positions. Shorten the description or the input, or lengthen the stride."
        )
    if longest > width:
        width += math.ceil((longest - width) / _WIDTH_STEP) * _WIDTH_STEP

    ids = check_ids(padded(prompts, width, _padding_id(model)), model.embedding.rows, "The prompt", model.tokenizer)
    mask = padding_mask(prompts, width)
    if not config.mask_padding:
        mask[:, :longest] = True  # Time-LLM's own code pads to the batch's longest prompt, and attends to all of it
    return {"series": windows, "prompt_ids": ids, "prompt_mask": mask}


def prompt_texts(windows: np.ndarray, horizon: int, description: str) -> list[str]:
    """A prompt for each row of `windows`, in Time-LLM's own wording, on which its trained checkpoints depend."""
    length = windows.shape[1]
    scale = np.sqrt(windows.var(1, keepdims=True) + np.float32(EPSILON))
    windows = (windows - windows.mean(1, keepdims=True)) / scale
    texts = []
    for window, ordered, lags in zip(windows, np.sort(windows), _top_lags(windows), strict=True):
        median = ordered[(length - 1) // 2]
        trend = "upward" if window[-1] > window[0] else "downward"
        texts.append(
            f"<|start_prompt|>Dataset description: {description}"
            f"Task description: forecast the next {horizon} steps given the previous {length} steps information; "
            f"Input statistics: min value {float(ordered[0])}, max value {float(ordered[-1])}, "
            f"median value {float(median)}, the trend of input is {trend}, "
            f"top {PROMPT_LAGS} lags are : {lags.tolist()}<|<end_prompt>|>"
        )
    return texts


def _top_lags(windows: np.ndarray) -> np.ndarray:
    """For each window, the lags at which its circular autocorrelation is highest."""
    length = windows.shape[1]
    spectrum = np.fft.rfft(windows.astype(np.float64))
    correlation = np.fft.irfft(spectrum * spectrum.conj(), length)
    # Lags k and length - k tie but for rounding. Made exactly equal, the smaller always comes first.
    lags = np.arange(length)
    correlation = correlation[:, np.minimum(lags, -lags % length)]
    return np.argsort(-correlation, axis=1, kind="stable")[:, :PROMPT_LAGS]


def _padding_id(model: Model) -> int:
    """An id that has a row in the embedding table, which an added [PAD] may lack."""
    for index in (model.tokenizer.specials.roles.get("eos"), model.config.pad_token_id):
        if index is not None and index < model.embedding.rows:
            return index
    return 0
