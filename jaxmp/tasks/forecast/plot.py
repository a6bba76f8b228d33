"""Drawing a forecast. Matplotlib is optional, so it is imported only when something is drawn."""

import datetime
import importlib.util
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxmp.data.files import replace_file
from jaxmp.data.series import Series
from jaxmp.errors import JaxmpError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NEEDS_MATPLOTLIB = (
    'Drawing a forecast needs Matplotlib. Install it with `pip install ".[plot]"` in jaxmp\'s folder, '
    "or with `pip install matplotlib`."
)
_MOST_PANELS = 12
_MOST_PANELS_IN_ONE_COLUMN = 4


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(history: Series, forecast: np.ndarray, past_steps: int) -> "Figure":
    """A panel for each of the first columns, with the last `past_steps` of `history` and then the `forecast`."""
    if not can_plot():
        raise ModuleNotFoundError(NEEDS_MATPLOTLIB, name="matplotlib")
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure

    later_times = history.next_times(len(forecast))
    times: Sequence[datetime.datetime | int]
    if history.times and later_times:
        times = [*history.times[-past_steps:], *later_times]
        caption = f"{times[0]} to {times[-1]}"
    else:
        times = range(1 - past_steps, len(forecast) + 1)
        caption = "steps after the last row"
    x = np.array(times)

    names = history.names[:_MOST_PANELS]
    columns = 1 if len(names) <= _MOST_PANELS_IN_ONE_COLUMN else 2
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(5.5 * columns + 2, 0.8 + 1.7 * rows), layout="constrained")
    for index, name in enumerate(names):
        past = history.values[-past_steps:, index]
        future = [past[-1], *forecast[:, index]]  # it starts where the history ends, so that the lines join
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.plot(x[:past_steps], past, color="0.35", linewidth=1, label="history")
        axes.plot(x[past_steps - 1 :], future, color="tab:red", linewidth=1.3, label="forecast")
        axes.set_title(name, loc="left", fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        if later_times:
            axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator(), show_offset=False))
    figure.supxlabel(caption, fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=picture_format(path), dpi=120)
    replace_file(path, picture.getvalue())


def picture_format(path: Path) -> str:
    """The format that the file's suffix names, if Matplotlib can write it."""
    from matplotlib.backend_bases import FigureCanvasBase

    suffix = path.suffix.removeprefix(".").lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise JaxmpError(f"{path} does not end as a picture does. Use .png, .svg or .pdf.")
    return suffix
