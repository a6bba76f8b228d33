"""Users' paths: what one means, and the rule that no output may land on an input."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxmp.errors import JaxmpError

PathName = str | os.PathLike[str]

# `Path` turns the two slashes after a scheme into one, which only a known scheme tells from a folder's name.
_URL = re.compile(r"([a-z][a-z0-9+.-]+(?=://)|(?:s3a?|gs|gcs|az|abfss?|hdfs|oss|hf|https?)(?=:/))", re.IGNORECASE)


def local_path(name: PathName) -> Path:
    """The absolute path that `name` means now, without `~` or `..`. No character of it is a pattern.

    Links stay, unless a `..` follows them: a file of the Hub's cache is known by its link's name and folder.
    """
    if scheme := _URL.match(os.fspath(name)):
        raise JaxmpError(
            f"{name} is a URL ({scheme[1]}), where a local path is needed. Only models and runs can be on a store, "
            "as text that starts with s3:// or gs://. Otherwise mount the store as a folder, or use a local copy."
        )
    parts = Path(os.path.expanduser(name)).absolute().parts
    if ".." not in parts:
        return Path(*parts)
    end = len(parts) - parts[::-1].index("..")
    return Path(os.path.realpath(Path(*parts[:end])), *parts[end:])


def as_typed(path: Path) -> Path:
    """For a message: relative to the current folder, if it is inside it."""
    is_inside = type(path) is type(Path.cwd()) and Path.cwd() in path.parents  # a store's mirror has another type
    return path.relative_to(Path.cwd()) if is_inside else path


def check_apart(output: Path, inputs: Iterable[Path], what: str) -> None:
    """Raise if `output` is one of `inputs`, under any name, or a folder that holds one. `what` says what they are."""
    if not output.exists():
        return
    written = output.stat()
    for path in filter(Path.exists, inputs):
        real = path.resolve()
        if any(os.path.samestat(written, place.stat()) for place in {real, *real.parents, *path.parents}):
            raise JaxmpError(f"Writing {output} would replace {what}, {path}. Choose another place for the output.")
