"""Small text and JSON files, as people and their editors save them."""

from __future__ import annotations

import json
import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from jaxmp.errors import JaxmpError

if TYPE_CHECKING:  # that module imports JAX, which the commands must configure first
    from jaxmp.types import Json

MAX_TEXT_BYTES = 256 * 2**20
_LFS_POINTER = b"version https://git-lfs"
_LONGEST_NAME = 200


def check_file(path: Path) -> int:
    """The size of the file, which must exist and must not be a Git LFS pointer."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, or is not a file. Download or copy it again.")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise JaxmpError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return path.stat().st_size


def read_bytes(path: Path) -> bytes:
    size = check_file(path)
    if size > MAX_TEXT_BYTES:
        raise JaxmpError(f"{path} has {size:,} bytes, but such a file may have at most {MAX_TEXT_BYTES:,}.")
    return path.read_bytes()


def encoding_of(data: bytes) -> str:
    """UTF-8, unless `data` starts with the byte-order mark of UTF-16, as PowerShell's files do."""
    # Given two bytes or four, it would also guess from zeros, and take a binary file for text.
    return json.detect_encoding(data[:3].ljust(3))


def decode_text(data: bytes, name: object) -> str:
    """The text of `data`, with every line ending as a newline. `name` stands for it in messages."""
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JaxmpError(f"{name}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None


def parse_json(data: bytes, name: object) -> dict[str, Json]:
    text = decode_text(data, name)
    try:
        value = json.loads(text.strip())
    except (ValueError, RecursionError) as error:
        raise JaxmpError(f"{name} is not valid JSON ({error}). Correct it, or download it again.") from None
    if not isinstance(value, dict):
        raise JaxmpError(f"{name} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def read_json(path: Path) -> dict[str, Json]:
    return parse_json(read_bytes(path), path)


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    path.write_bytes(json_bytes(value))


def inside(folder: Path, name: object, named_by: object) -> Path:
    """`folder / name`, for a name that a file gave and that must not lead out of the folder."""
    if not isinstance(name, str) or not _stays_inside(name):
        raise JaxmpError(
            f"{named_by} names {name!r:.200}, which is not a name inside the checkpoint's folder. "
            "A checkpoint may not point outside it: correct that entry."
        )
    return folder / name


def _stays_inside(name: str) -> bool:
    if not name.isprintable() or len(name) > _LONGEST_NAME:
        return False
    paths = PurePosixPath(name), PureWindowsPath(name)
    return all(path.parts and not path.anchor and ".." not in path.parts for path in paths)


def replace_file(path: Path, data: bytes) -> None:
    """Write atomically: whatever happens, `path` holds its old contents or its new ones. A link is followed."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
