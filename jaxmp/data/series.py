"""A table of time series, with a row for each step and a column for each channel."""

import datetime
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxmp.data.numbers import parse_number, read_numbers
from jaxmp.data.tables import Table, read_table
from jaxmp.data.times import is_date, next_times, read_times
from jaxmp.errors import JaxmpError, some, warn

_TIME_COLUMNS = ("date", "datetime", "timestamp", "time", "ds")
# As in 2024-01, 1/31, 10:00, 31.01.24 and Jan 31.
_LIKE_A_TIME = re.compile(r"\d[/:-]\d|\d\.\d+\.\d|[a-zA-Z]{3}.*\d")


@dataclass(frozen=True)
class Series:
    path: Path
    names: list[str]
    values: np.ndarray  # [steps, channels], the oldest first
    times: list[datetime.datetime] | None

    def next_times(self, count: int) -> list[datetime.datetime] | None:
        """The times of the `count` steps after the last, if the series has dates."""
        if self.times is None or len(self.times) < 2:
            return None
        return next_times(self.times, count)


def read_series(path: Path, columns: Sequence[str] = (), allow_gaps: bool = False) -> Series:
    """The named columns, or all that hold numbers but the time and an unnamed index."""
    table = read_table(path)
    if not table.rows or any(map(_is_decimal, table.header)):
        raise JaxmpError(f"{path} needs a header that names its columns, and then rows of numbers.")
    _check_not_split_at_decimal_commas(table)
    time_column = _time_column(table)
    if columns:
        chosen = [table.column(name, "--columns") for name in columns]
    else:
        named = [index for index, title in enumerate(table.header) if index != time_column and _is_name(title)]
        chosen = _without_text(table, named)
    if not chosen:
        raise JaxmpError(f"{path} has no column of numbers. Check its delimiter.")

    values = read_numbers(table, chosen)
    times = None
    if time_column is not None:
        times, newest_first = read_times(table, time_column, allow_gaps)
        if newest_first:
            values = values[::-1]
    if len(table.header) == 1 and not allow_gaps:
        _check_no_empty_line(table)
    return Series(path, [table.header[index] for index in chosen], values, times)


def _is_decimal(title: str) -> bool:
    """Such a title shows that the header is missing. A whole number may be a name: Traffic's columns are 0, 1, ..."""
    return "." in title and parse_number(title, ".") is not None


def _is_name(title: str) -> bool:
    """pandas leaves an index's title empty, and reads that back as "Unnamed: 0"."""
    return bool(title) and not title.startswith("Unnamed: ")


def _without_text(table: Table, columns: list[int]) -> list[int]:
    """Leaves out notes and ids. If no column has a number, all stay, so that the error can show a cell."""
    numeric = [index for index in columns if _has_number(table, index)]
    if not numeric:
        return columns
    left_out = [repr(table.header[index]) for index in columns if index not in numeric]
    if left_out:
        warn(
            f"{table.path} has no number in {some(left_out, 8)}, so the forecast leaves that out. "
            "Write plain numbers there, or choose the columns with --columns."
        )
    return numeric


def _has_number(table: Table, column: int) -> bool:
    return any(parse_number(cells[column], mark) is not None for _, cells in table.rows for mark in ".,")


def _time_column(table: Table) -> int | None:
    """The column with one of the usual names, or else the first whose first cell is a date, or looks like a time."""
    for name in _TIME_COLUMNS:
        if (index := table.find(name)) is not None:
            return index
    _, first_cells = table.rows[0]
    like_times = [index for index, cell in enumerate(first_cells) if _LIKE_A_TIME.search(cell)]
    dates = [index for index in like_times if is_date(first_cells[index])]  # an id such as "shop-7" is none
    labels = (index for index in like_times if not _has_number(table, index))  # nor is a channel's "#DIV/0!"
    return dates[0] if dates else next(labels, None)


def _check_not_split_at_decimal_commas(table: Table) -> None:
    """One column of numbers such as 12,5 looks like two, with its name as a title and its first value as a header."""
    first_line, _ = table.rows[0]
    has_title = first_line > 2
    header = table.delimiter.join(table.header)
    if has_title and "," in header and parse_number(header, ",") is not None:
        raise JaxmpError(
            f"{table.path} has {header!r}, which may be a header or a number with a decimal comma. "
            "Save it with decimal points, or name its columns with words."
        )


def _check_no_empty_line(table: Table) -> None:
    """In a file of one column, a missing value is an empty line."""
    for line, next_line in itertools.pairwise(line for line, _ in table.rows):
        if next_line > line + 1:
            raise JaxmpError(
                f"{table.path}, line {line + 1}, is empty, and may be a missing value. Fill it in, or use --allow-gaps."
            )
