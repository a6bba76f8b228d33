"""Users' data files, read a line at a time: text and JSON Lines, plain or gzipped. Parquet and Arrow work too."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxmp.data.columnar import COLUMNAR, read_rows
from jaxmp.data.files import check_file, encoding_of
from jaxmp.errors import JaxmpError, some

if TYPE_CHECKING:  # that module imports JAX, which the commands must configure first
    from jaxmp.types import Json

JSON_LINES = (".jsonl", ".json", ".ndjson")
RECORD_KINDS = (*JSON_LINES, *COLUMNAR)
LONGEST_PIECE = 2**20  # characters
LONGEST_LINE = 2**24  # characters of one example: about 4 million tokens, or 30 novels

_GZIP_MAGIC = b"\x1f\x8b"
# Bytes that cannot be decoded are read as surrogates, so that the message can name their line.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def kind_of(path: Path) -> str:
    """The file's suffix, in lower case, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and text, with its newline."""
    for number, line in read_pieces(path, LONGEST_LINE + 1):
        _check_length(line.removesuffix("\n"), f"{path}, line {number},")
        yield number, line


def read_pieces(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """As `read_lines`, for running text: a line over `longest` characters comes in pieces."""
    check_file(path)
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
        try:
            text = io.TextIOWrapper(file, encoding_of(file.peek(3)), errors="surrogateescape")
            number = 1
            while piece := text.readline(longest):
                if _NOT_TEXT.search(piece):
                    raise JaxmpError(
                        f"{path}, line {number}, is not UTF-8 text, or holds a NUL. Save it as UTF-8, without NULs."
                    )
                yield number, piece
                if piece.endswith("\n"):
                    number += 1
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
            raise JaxmpError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Json]]]:
    """Each record of a file of one of the `RECORD_KINDS`, after its place in the file for messages."""
    if kind_of(path) not in COLUMNAR:
        yield from read_json_lines(path)
        return
    for number, row in enumerate(read_rows(path), 1):
        where = f"{path}, row {number},"
        for value in row.values():
            if isinstance(value, str):
                _check_length(value, where)
        yield where, row


def read_json_lines(path: Path) -> Iterator[tuple[str, dict[str, Json]]]:
    """Each object, after its place in the file for messages. A file that is one JSON list of objects works too."""
    pieces = read_pieces(path, LONGEST_LINE + 1)
    is_first = True
    for number, line in pieces:
        if not line.strip():
            continue
        where = f"{path}, line {number},"
        if is_first and line.lstrip().startswith("["):
            # A whole data set is often on one line, so here the limit applies to each item.
            text = line + "".join(rest for _, rest in pieces)
            yield from _items_of_list(text, path, number)
        else:
            _check_length(line.removesuffix("\n"), where)
            yield where, _as_record(_parse(line, where), where)
        is_first = False


def _items_of_list(text: str, path: Path, first_line: int) -> Iterator[tuple[str, dict[str, Json]]]:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise JaxmpError(
            f"{path}, line {line}, is not valid JSON ({getattr(error, 'msg', error)}). "
            "Give one list of objects, or one whole object on each line."
        ) from None
    for index, item in enumerate(items, 1):
        where = f"{path}, item {index},"
        if len(text) > LONGEST_LINE:
            _check_length(json.dumps(item, ensure_ascii=False), where)
        yield where, _as_record(item, where)


def _parse(text: str, where: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise JaxmpError(
            f"{where} is not valid JSON ({getattr(error, 'msg', error)}). JSON Lines has one whole object on each line."
        ) from None


def _as_record(value: object, where: str) -> dict[str, Json]:
    if not isinstance(value, dict):
        raise JaxmpError(f'{where} must be a JSON object, such as {{"text": "..."}}.')
    return value


def _check_length(example: str, where: str) -> None:
    if len(example) > LONGEST_LINE:
        raise JaxmpError(
            f"{where} is longer than the limit for one example, {LONGEST_LINE:,} characters. Split it into several, "
            "or check the file's line breaks. Running text in a .txt file has no such limit."
        )


def text_field(record: Mapping[str, Json], name: str, where: str, option: str) -> str:
    """The text in the field `name`, which the user can choose with `option`."""
    if name not in record:
        raise JaxmpError(
            f"{where} has no {name!r}, only {some(list(record), 8) or 'nothing'}. Name the field with {option}."
        )
    value = record[name]
    if not isinstance(value, str):
        raise JaxmpError(f"{where} has {json.dumps(value, default=str):.60} as its {name!r}, which must be text.")
    if re.search("[\ud800-\udfff]", value):
        raise JaxmpError(f"{where} has half of a surrogate pair in its {name!r}. Correct the text.")
    return value
