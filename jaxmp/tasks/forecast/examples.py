"""The examples of the forecast task: windows of a standardised series."""

import functools
from typing import NamedTuple

import numpy as np

from jaxmp.data.examples import Draw, Examples, digest
from jaxmp.data.series import Series
from jaxmp.models.base import Model
from jaxmp.models.forecaster import forecaster_of
from jaxmp.tasks.forecast.prompts import forecast_inputs
from jaxmp.tasks.forecast.splits import split_rows, window_starts
from jaxmp.types import Batch

_PROMPTS_MEASURED = 256  # to choose the width that prompts are padded to
_MOST_WINDOWS_FITTED = 200_000
_WINDOWS_A_CHUNK = 4096


class Scaling(NamedTuple):
    """Each column's mean and standard deviation. A constant column has the deviation 1."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Scaling":
        varies = np.ptp(values, axis=0) > 0
        return cls(values.mean(0), np.where(varies, values.std(0), 1))

    def standardise(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / self.deviation).astype(np.float32)


class Windows(Examples):
    """An example is one column of one window. They are in a fixed random order, so the first few are a fair sample."""

    def __init__(self, model: Model, series: Series, split: str) -> None:
        config = forecaster_of(model).config
        self._model = model
        self._input_length = config.input_length
        self._horizon = config.horizon
        self._training_starts = window_starts(series, "train", config.input_length, config.horizon)
        self._starts = window_starts(series, split, config.input_length, config.horizon)

        training_rows = series.values[: split_rows(series, "train").stop]
        self._values = Scaling.of(training_rows).standardise(series.values)
        self._order = self._shuffled(self._starts)
        sample, _ = self.cut(np.arange(min(len(self), _PROMPTS_MEASURED)))
        self._prompt_width = forecast_inputs(model, sample)["prompt_ids"].shape[1]

    def __len__(self) -> int:
        return len(self._order)

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> Batch:
        past, future = self.cut(indices)
        whole = forecast_inputs(self._model, past, self._prompt_width) | {"future": future}
        return {name: array[rows] for name, array in whole.items()}

    def fingerprint(self) -> str:
        return digest(self._values, self._starts.start, self._starts.stop)

    def cut(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The examples' inputs, and the values that follow them."""
        return self._cut(self._starts, self._order[indices])

    @functools.cached_property
    def linear_map(self) -> np.ndarray:
        """The linear baseline: from a window to its future, both less the window's mean.

        It is fitted to the training windows by least squares.
        """
        samples = self._shuffled(self._training_starts)[:_MOST_WINDOWS_FITTED]
        gram = np.zeros((self._input_length, self._input_length))
        cross = np.zeros((self._input_length, self._horizon))
        for chunk in np.array_split(samples, len(samples) // _WINDOWS_A_CHUNK + 1):
            past, future = self._cut(self._training_starts, chunk)
            past = past.astype(np.float64)
            mean = past.mean(1, keepdims=True)
            past = past - mean
            gram += past.T @ past
            cross += past.T @ (future - mean)
        return np.linalg.lstsq(gram, cross, rcond=1e-10)[0]

    def _shuffled(self, starts: range) -> np.ndarray:
        """A number for each pair of a window and a column, in a fixed random order."""
        return np.random.default_rng(0).permutation(len(starts) * self._values.shape[1])

    def _cut(self, starts: range, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        window, column = np.divmod(samples, self._values.shape[1])
        steps = starts.start + window[:, None] + np.arange(self._input_length + self._horizon)
        values = self._values[steps, column[:, None]]
        return values[:, : self._input_length], values[:, self._input_length :]
