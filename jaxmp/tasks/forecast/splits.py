"""Splitting a series by time into training, validation and test rows."""

import re

from jaxmp.data.series import Series
from jaxmp.data.splits import VALIDATION
from jaxmp.errors import JaxmpError, unknown

_SPLITS = ("train", "val", "test")
# The usual splits of the ETT benchmark. ETTh has a row an hour, and ETTm four.
_ETT_MONTHS = (12, 4, 4)
_ETT_ROWS_A_MONTH = {"h": 30 * 24, "m": 30 * 24 * 4}


def split_rows(series: Series, split: str) -> range:
    """The rows whose values a split forecasts."""
    if split in VALIDATION:
        split = "val"
    if split not in _SPLITS:
        raise unknown("split", split, _SPLITS)
    sizes = _split_sizes(series)
    index = _SPLITS.index(split)
    start = sum(sizes[:index])
    return range(start, start + sizes[index])


def window_starts(series: Series, split: str, input_length: int, horizon: int) -> range:
    """The first row of each of a split's windows. A window may take its input from before the split."""
    rows = split_rows(series, split)
    starts = range(max(rows.start - input_length, 0), rows.stop - input_length - horizon + 1)
    if not starts:
        needed = input_length + horizon if split == "train" else horizon
        raise JaxmpError(
            f"{series.path} is too short: its {split} part has {len(rows)} of the {len(series.values)} rows, "
            f"but one window needs {needed}. Give more rows, or lower --input-length and --horizon."
        )
    return starts


def _split_sizes(series: Series) -> list[int]:
    """ETT's usual months, or else 70%, 10% and 20% of the rows."""
    count = len(series.values)
    if ett := re.match(r"ETT([hm])\d\.", series.path.name):
        sizes = [months * _ETT_ROWS_A_MONTH[ett[1]] for months in _ETT_MONTHS]
        if sum(sizes) <= count:
            return sizes
    train = count * 7 // 10
    test = count // 5
    return [train, count - train - test, test]
