"""The errors of a model's forecasts, beside those of two baselines."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from jaxmp.tasks.forecast.examples import Windows


def mean_errors(batches: Iterable[np.ndarray], windows: Windows) -> dict[str, float]:
    """The mean squared and absolute errors, given `batches` of forecasts of the `windows` in their order."""
    sums: dict[str, float] = defaultdict(float)
    count = 0
    for forecast in batches:
        past, future = windows.cut(np.arange(count, count + len(forecast)))
        count += len(forecast)
        mean = past.mean(1, keepdims=True)
        guesses = {"": forecast, "repeat_last_": past[:, -1:], "linear_": (past - mean) @ windows.linear_map + mean}
        for prefix, guess in guesses.items():
            error = guess.astype(np.float64) - future
            sums[f"{prefix}mse"] += float(np.square(error).mean(1).sum())
            sums[f"{prefix}mae"] += float(np.abs(error).mean(1).sum())
    return {name: total / count for name, total in sums.items()}
