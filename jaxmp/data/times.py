"""The time column of a series: reading it, checking that its steps are even, and continuing it."""

import datetime
import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from dateutil import parser
from dateutil.relativedelta import relativedelta

from jaxmp.data.tables import Table
from jaxmp.errors import JaxmpError, warn

# A date, or a count of steps, seconds, years or a spreadsheet's days.
Time = datetime.datetime | float
# One way to read a column: each cell's time, or None where it has none.
Reading = Sequence[Time | None]

_MINUTE = datetime.timedelta(minutes=1)
_HOUR = datetime.timedelta(hours=1)
_DAY = datetime.timedelta(days=1)
_DAYS_A_MONTH = 30.44
_RECENT_STEPS = 25  # these decide the interval at which a series goes on

_DATE_COLUMNS = ("date", "datetime", "ds")
# A spreadsheet stores a date as the days since this one. The range is that of the years 1970 to 2039.
_SERIAL_ORIGIN = datetime.datetime(1899, 12, 30)
_SERIAL_DAYS = range(25_569, 51_136)
_SERIAL_ROUNDING = datetime.timedelta(seconds=5)  # of a day with four decimals
_LEAST_DATE_LIKE_COUNT = 10_000  # smaller counts are steps or years

_COUNT = re.compile(r"-?\d+([.,]\d+)?")
_DECIMAL = re.compile(r"\d+\.\d+")
# dateutil would read 202401 as a day of 2020, and 2024-25 as a day of 2024.
_YEAR_MONTH = re.compile(r"^((?:19|20)\d\d)[/.年-]?(\d\d?)月?$")
_ONE_DIGIT_HOUR = re.compile(r" (\d):")
# Three numbers, or a month's name. dateutil would also complete labels such as "10:00" and "3rd" to dates.
_SPELLED_DATE = re.compile(r"\d[/.年-]\d+[/.月-]\d|[a-z]{3}.*\d", re.IGNORECASE)
_SEPARATORS = str.maketrans("年月日_", "--  ")  # those that dateutil does not know
_MISSING_PARTS = datetime.datetime(2000, 1, 1)  # a leap year, so that "Feb 29" is a date


class Times(NamedTuple):
    dates: list[datetime.datetime] | None  # the oldest first; None unless they are dates that have one meaning
    newest_first: bool  # in the file


class _Faults(NamedTuple):
    """The indices of the rows that keep a series from being even."""

    out_of_order: list[int]
    uneven: list[int]

    def sizes(self) -> tuple[int, int]:
        return len(self.out_of_order), len(self.uneven)


def read_times(table: Table, column: int, allow_gaps: bool) -> Times:
    """The times in a column. They must be in order and, unless `allow_gaps`, evenly spaced."""
    lines = [line for line, _ in table.rows]
    cells = [row_cells[column] for _, row_cells in table.rows]

    def place(row: int) -> str:
        return f"{table.path}, line {lines[row]},"

    readings = _readings(cells)
    if not readings:  # labels, such as "week 3"
        return Times(None, newest_first=False)
    complete = [reading for reading in readings if None not in reading]
    if not complete:
        row = max(reading.index(None) for reading in readings)
        raise JaxmpError(
            f"{place(row)} has {cells[row]!r} in the column {table.header[column]!r}, which is not a time. Correct it."
        )

    # 01/02/2024 has two readings. Nearly always, only one of them makes the steps even.
    judged = [(reading, _faults(reading)) for reading in complete]
    best, faults = min(judged, key=lambda pair: pair[1].sizes())
    if faults.out_of_order:
        raise JaxmpError(f"{place(faults.out_of_order[0])} is out of order in time. Sort the rows by date.")
    if faults.uneven and not allow_gaps:
        row = faults.uneven[0]
        raise JaxmpError(
            f"{place(row)} has {cells[row]!r} after {cells[row - 1]!r}: a gap or a repeat in the series. "
            "Make the steps even, or take the rows as they stand with --allow-gaps."
        )

    newest_first = _is_newest_first(np.array(best))
    rivals = [reading for reading, its_faults in judged if reading != best and its_faults == faults]
    if rivals:
        row = next(row for row, time in enumerate(best) if time != rivals[0][row])
        _warn_of_no_dates(place(row), cells[row], "whose day and month could be in either order")
        return Times(None, newest_first)

    dates = [time for time in best if isinstance(time, datetime.datetime)]
    counts = [time for time in best if isinstance(time, float)]
    # In a column of another name, such as "time", 45292 may as well be seconds.
    if counts and table.header[column].casefold() in _DATE_COLUMNS:
        dates = _serial_dates(counts)
    if dates:
        return Times(dates[::-1] if newest_first else dates, newest_first)
    if min(counts) >= _LEAST_DATE_LIKE_COUNT:
        _warn_of_no_dates(place(0), cells[0], "which may be a count, a spreadsheet's date or a Unix time")
    return Times(None, newest_first)


def is_date(cell: str) -> bool:
    return _date(cell, day_first=False) is not None


def _warn_of_no_dates(place: str, cell: str, cause: str) -> None:
    warn(
        f"{place} has the time {cell!r}, {cause}. A forecast will have step numbers in place of dates. "
        "To get dates, write them as in 2024-01-31 or 2024-01-31 13:00."
    )


def _serial_dates(counts: list[float]) -> list[datetime.datetime]:
    """The dates for which a spreadsheet stores these numbers. Empty unless each is a whole minute of a likely year."""
    dates = []
    for days in counts:
        if not _SERIAL_DAYS.start <= days < _SERIAL_DAYS.stop:
            return []
        exact = days * _DAY
        rounded = round(exact / _MINUTE) * _MINUTE
        if abs(exact - rounded) > _SERIAL_ROUNDING:
            return []
        dates.append(_SERIAL_ORIGIN + rounded)
    return dates if len(set(dates)) == len(set(counts)) else []


def next_times(times: Sequence[datetime.datetime], count: int) -> list[datetime.datetime]:
    """The `count` times that follow, at the usual interval: a fixed one, or whole months."""
    recent = times[-_RECENT_STEPS:]
    last = times[-1]
    interval = statistics.median_low(later - earlier for earlier, later in itertools.pairwise(recent))
    steps = range(1, count + 1)
    months = _whole_months(interval)
    if not months:
        return [last + interval * step for step in steps]
    at_month_end = all((time + _DAY).day == 1 for time in recent)
    day = 31 if at_month_end else last.day
    return [last + relativedelta(months=months * step, day=day) for step in steps]  # or on a shorter month's last day


def _whole_months(interval: datetime.timedelta) -> int:
    """The number of months that the interval is, to within three days, or else 0."""
    months = round(interval.days / _DAYS_A_MONTH)
    return months if abs(interval.days - months * _DAYS_A_MONTH) <= 3 else 0


def _readings(cells: list[str]) -> list[Reading]:
    """The ways to read the column that fit at least its first or its last cell."""
    dates = [_iso_date(cell) for cell in cells]
    if None not in dates and not any(map(_DECIMAL.fullmatch, cells)):  # 1990.5 is no month
        return [dates]
    counts = [_count(cell) for cell in cells]
    if None not in counts:
        return [counts]
    parsers: list[Callable[[str], Time | None]] = [_count, partial(_date, day_first=False)]
    if not all(map(_starts_with_year, cells)):
        parsers.append(partial(_date, day_first=True))
    fitting = [parse for parse in parsers if parse(cells[0]) is not None or parse(cells[-1]) is not None]
    return [[parse(cell) for cell in cells] for parse in fitting]


def _count(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _COUNT.fullmatch(cell) else None


def _iso_date(cell: str) -> datetime.datetime | None:
    cell = _YEAR_MONTH.sub(_first_day, cell)
    cell = _ONE_DIGIT_HOUR.sub(r" 0\1:", cell)
    try:
        return _in_utc(datetime.datetime.fromisoformat(cell))
    except (ValueError, OverflowError):
        return None


def _first_day(year_month: re.Match[str]) -> str:
    year, month = year_month.groups()
    return f"{year}-{month:0>2}-01"


def _date(cell: str, day_first: bool) -> datetime.datetime | None:
    # `pandas.to_datetime` wraps this parser, but refuses zones such as EST and dates such as "Feb 29".
    if not _SPELLED_DATE.search(cell):
        return _iso_date(cell)
    if _starts_with_year(cell):
        cell = cell.translate(_SEPARATORS)
        day_first = False
    try:
        return _in_utc(parser.parse(cell, dayfirst=day_first, default=_MISSING_PARTS))
    except (ValueError, OverflowError):
        return None


def _starts_with_year(cell: str) -> bool:
    return cell[:4].isdecimal()


def _in_utc(time: datetime.datetime) -> datetime.datetime:
    """A time with a zone, converted to UTC and without the zone. Any other stays as it is."""
    return time if time.tzinfo is None else time.astimezone(datetime.UTC).replace(tzinfo=None)


def _is_newest_first(times: np.ndarray) -> bool:
    return bool(times[0] > times[-1])


def _faults(reading: Reading) -> _Faults:
    times = np.array(reading)
    if len(times) < 2:
        return _Faults([], [])
    intervals = -np.diff(times) if _is_newest_first(times) else np.diff(times)
    usual = statistics.median_low(intervals.tolist())
    if isinstance(usual, datetime.timedelta):
        # Local time moves by an hour twice a year, and months differ by three days.
        goes_back = intervals < np.array(-_HOUR)
        tolerance = 3 * _DAY + _HOUR if _whole_months(usual) else usual / 4
    else:
        goes_back = intervals < 0
        tolerance = abs(usual) / 4
    is_repeat = times[1:] == times[:-1]
    is_uneven = (abs(intervals - usual) > tolerance) | is_repeat
    return _Faults(out_of_order=_later_rows(goes_back), uneven=_later_rows(is_uneven))


def _later_rows(chosen_intervals: np.ndarray) -> list[int]:
    """The rows at which the chosen intervals end."""
    return (np.flatnonzero(chosen_intervals) + 1).tolist()
