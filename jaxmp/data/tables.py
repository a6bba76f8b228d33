"""CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxmp.data.records import read_lines
from jaxmp.errors import JaxmpError, unknown

_DELIMITERS = "\t,;|"
_SAMPLE_LINES = 200
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"(?:[^"\t]|"")*+"(?![^\t\n])')


Row = tuple[int, list[str]]  # the number of the line on which it starts, and its cells


@dataclass(frozen=True)
class Table:
    """Every row has as many cells as the header, without the spaces around them."""

    path: Path
    delimiter: str
    header: list[str]
    rows: list[Row]

    def column(self, name: str, option: str) -> int:
        """The index of the column `name`, which the user chose with `option`."""
        index = self.find(name)
        if index is None:
            raise unknown(f"column of {self.path}:", name, self.header, f"Name it with {option}.")
        return index

    def find(self, name: str) -> int | None:
        """The index of the column with exactly this name, or else with this name in another case."""
        found = [index for index, title in enumerate(self.header) if title == name]
        if not found:
            found = [index for index, title in enumerate(self.header) if title.casefold() == name.casefold()]
        if len(found) > 1:
            raise JaxmpError(f"{self.path} has {len(found)} columns named {name!r}. Rename all but one.")
        return found[0] if found else None


def read_table(path: Path) -> Table:
    """The table in the file. Titles above its header, repeats of the header and empty rows are skipped."""
    lines = [line for _, line in read_lines(path)]
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        delimiter = hint[1]
        lines[0] = "\n"
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _regularity(path, lines[:_SAMPLE_LINES], candidate))
    rows = list(_parse(path, lines, delimiter))
    if len(rows) < 2:
        raise JaxmpError(f"{path} needs a header and at least one row.")

    start = _header_index(rows)
    _, header = rows[start]
    while not header[-1]:
        header.pop()
    body = [_fitted(row, len(header), path, delimiter) for row in rows[start + 1 :]]
    return Table(path, delimiter, header, [(line, cells) for line, cells in body if cells != header])


def _parse(path: Path, lines: list[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not empty. Unlike pandas and PyArrow, the csv module tells each one's line, for messages."""
    # GLUE's TSV files have no quoting, and their text is full of quotation marks. Spreadsheets quote whole cells.
    is_unquoted = delimiter == "\t" and '"' in _QUOTED_TSV_CELL.sub("", "".join(lines))
    quoting: Literal[0, 3] = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise JaxmpError(f"{path}, line {line}, is not valid CSV ({error}). Check its quotation marks.") from None


def _regularity(path: Path, lines: list[str], delimiter: str) -> tuple[int, bool, int]:
    """A score for a delimiter: how many rows it splits to one width.

    In a tie the comma loses, since it is also a decimal mark, and then the wider table wins.
    """
    # The sniffers of csv, CleverCSV and DuckDB split some tables of prose or of decimal commas at their commas.
    widths: Counter[int] = Counter()
    with suppress(JaxmpError):  # the sample may end inside quotation marks
        for _, cells in _parse(path, lines, delimiter):
            if len(cells) > 1:
                widths[len(cells)] += 1
    width, count = widths.most_common(1)[0] if widths else (1, 0)
    return count, delimiter != ",", width


def _header_index(rows: list[Row]) -> int:
    """The first row that fills as many cells as most rows do, or all but one of three or more."""
    usual = statistics.mode(_count_filled(cells) for _, cells in rows[:_SAMPLE_LINES])
    least = usual - 1 if usual > 2 else usual

    def may_be_header(cells: list[str]) -> bool:
        has_unnamed_index = usual == 2 and not cells[0]  # as pandas writes one series
        return has_unnamed_index or _count_filled(cells) >= least

    return next(index for index, (_, cells) in enumerate(rows) if may_be_header(cells))


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _fitted(row: Row, width: int, path: Path, delimiter: str) -> Row:
    """The row with empty cells added or removed at its end, so that it has `width` cells."""
    line, cells = row
    if any(cells[width:]):
        remedy = "Remove the tab from its text." if delimiter == "\t" else f"Quote any text that holds {delimiter!r}."
        raise JaxmpError(
            f"{path}, line {line}, has {len(cells)} cells, but the header has {width}. {remedy} "
            "The header must be one row, with a name for every column."
        )
    if len(cells) == width:
        return row
    return line, (cells + [""] * width)[:width]
