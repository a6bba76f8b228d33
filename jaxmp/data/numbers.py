"""The numbers in a table's cells, with a decimal point or a decimal comma, and with any thousands separator."""

import math
import re
from collections.abc import Sequence

import numpy as np

from jaxmp.data.tables import Table
from jaxmp.errors import JaxmpError

_FIRST_GROUP = r"[-+−]?[1-9]\d{0,2}"
# In 1,234 and 1.234, the mark may be a decimal mark or a thousands separator.
_AMBIGUOUS = re.compile(_FIRST_GROUP + r"[.,]\d{3}")


def read_numbers(table: Table, columns: Sequence[int]) -> np.ndarray:
    """The values [rows, columns] of the columns with these indices."""
    mark = _decimal_mark(table, columns)
    return np.stack([_read_column(table, index, mark) for index in columns], axis=1)


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """The finite number that `cell` spells, or None."""
    # Given a thousands separator, pandas drops it wherever it stands, and reads 1,5 as 15.
    other_mark = "," if decimal_mark == "." else "."
    separator = f"[{other_mark} \xa0\u202f']"
    if re.fullmatch(rf"{_FIRST_GROUP}({separator}\d{{3}})+([{decimal_mark}]\d*)?", cell):
        cell = re.sub(separator, "", cell)
    if other_mark in cell or "_" in cell:  # `float` would read 1_0 as 10
        return None
    try:
        value = float(cell.replace("−", "-").replace(decimal_mark, "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """The mark of the first number that can be read only one way."""
    ambiguous: tuple[int, str] | None = None
    has_hundreds = False
    for line, cells in table.rows:
        for index in columns:
            cell = cells[index]
            if _AMBIGUOUS.fullmatch(cell):
                ambiguous = ambiguous or (line, cell)
                continue
            marks = [mark for mark in ".," if parse_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
            has_hundreds |= len(cell) == 3
    if ambiguous is not None:
        line, cell = ambiguous
        # Beside 987, in a file with semicolons, 1.034 may be a thousand.
        if "," in cell or (has_hundreds and table.delimiter == ";"):
            raise JaxmpError(
                f"{table.path}, line {line}, has {cell!r}, which may have a decimal mark or a thousands "
                "separator. Save it with commas between cells, decimal points, and no separators."
            )
    return "."


def _read_column(table: Table, index: int, decimal_mark: str) -> np.ndarray:
    values = []
    for line, cells in table.rows:
        cell = cells[index]
        value = parse_number(cell, decimal_mark)
        if value is None:
            raise JaxmpError(
                f"{table.path}, line {line}, has {repr(cell) if cell else 'nothing'} in the column "
                f"{table.header[index]!r}, which needs a number. "
                "Fill in missing values, or choose others with --columns."
            )
        values.append(value)
    return np.array(values)
