"""A forecast as a table and as a plot."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmp.data.hub import Source
from jaxmp.data.series import Series
from jaxmp.paths import check_apart, local_path
from jaxmp.tasks.forecast.plot import draw, save_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_HORIZONS_OF_HISTORY = 4  # in a plot


@dataclass(frozen=True)
class Prediction:
    """`values` [horizon, columns] follow the file's last row."""

    values: np.ndarray
    _history: Series
    _input_length: int

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each step: its date, or its number if the dates could not be read, and each column's value.

        A name that is taken already gets ".1", as in pandas. The data's columns keep their names before the time does.
        """
        horizon = len(self.values)
        times = self._history.next_times(horizon)
        steps: Sequence[str | int] = [str(time) for time in times] if times else range(1, horizon + 1)
        *names, time_name = _distinct([*self._history.names, "date" if times else "step"])
        return [
            {time_name: step, **dict(zip(names, row.tolist(), strict=True))}
            for step, row in zip(steps, self.values, strict=True)
        ]

    def to_csv(self) -> str:
        """The text of `rows`, with a header."""
        rows = self.rows()
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_escape_formula(name) for name in rows[0])
        for row in rows:
            time, *values = row.values()
            writer.writerow([time, *(f"{value:.8g}" for value in values)])
        return text.getvalue()

    def plot(self, path: Source | None = None) -> "Figure":
        """A Matplotlib figure of the first 12 columns, saved to `path` if it is given. It needs the extra `plot`."""
        past_steps = min(self._input_length, _MOST_HORIZONS_OF_HISTORY * len(self.values))
        figure = draw(self._history, self.values, past_steps)
        if path is not None:
            file = local_path(path)
            check_apart(file, [self._history.path], "the history")
            save_figure(figure, file)
        return figure


def _distinct(names: list[str]) -> list[str]:
    """`names`, with each repeat renamed to the first of NAME.1, NAME.2, ... that is free."""
    distinct: list[str] = []
    for name in names:
        if name in distinct:
            number = 1
            while f"{name}.{number}" in (*names, *distinct):
                number += 1
            name = f"{name}.{number}"
        distinct.append(name)
    return distinct


def _escape_formula(name: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"[-+]\d+", name)
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) and not is_number else name
