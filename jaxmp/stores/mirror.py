"""Mirrors: temporary folders that stand for a URL.

A mirror holds the small files that have been fetched, such as manifests, so code that reads those needs no second
version for stores. A jaxmp checkpoint's arrays are never in it.
"""

import functools
import os
import re
import tempfile
from pathlib import Path, PosixPath

from jaxmp.errors import JaxmpError
from jaxmp.paths import PathName, local_path

_STORE_URL = re.compile(r"(s3|gs)://(.*)", re.DOTALL)
# The stores' clients read other characters as patterns or as parts of a URL.
_PLAIN_NAME = re.compile(r"[\w.=+@,-]+")


class Mirror(PosixPath):
    """In an f-string, as in every message, it shows as its URL. `str` gives the local path."""

    def __format__(self, spec: str) -> str:
        return format(url_of(self) if is_mirror(self) else str(self), spec)


def is_store_url(name: object) -> bool:
    return isinstance(name, str | os.PathLike) and _STORE_URL.match(os.fspath(name)) is not None


def place(name: PathName) -> Path:
    """`local_path`, or for a store's URL a new, empty mirror. No two calls share one, so none goes stale."""
    if isinstance(name, Mirror):
        return name
    match = _STORE_URL.match(os.fspath(name))
    if match is None:
        return local_path(name)
    scheme, rest = match.groups()
    parts = rest.rstrip("/").split("/")
    if len(parts) < 2:
        raise JaxmpError(f"{name} is a whole bucket. Name a folder in it, as in {scheme}://bucket/run.")
    if any(part in (".", "..") or not _PLAIN_NAME.fullmatch(part) for part in parts):
        raise JaxmpError(f"{name} cannot be used. On a store, names may have only letters, digits and _.=+@,-")
    _root().mkdir(mode=0o700, exist_ok=True)  # a long run may outlive the cleaning of temporary files
    return Mirror(tempfile.mkdtemp(dir=_root()), scheme, *parts)


def is_mirror(path: Path) -> bool:
    return isinstance(path, Mirror) and len(path.parts) > len(_root().parts) + 2


def url_of(mirror: Path) -> str:
    _, scheme, *parts = mirror.parts[len(_root().parts) :]
    return f"{scheme}://{'/'.join(parts)}"


def identity_of_place(path: Path) -> Path:
    """Equal for any two names of one folder."""
    return Path(url_of(path)) if is_mirror(path) else path.resolve()


def _root() -> Path:
    return Path(os.path.realpath(_temporary_folder().name))


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It lives as long as the process, because tensors are read long after their checkpoint is opened."""
    return tempfile.TemporaryDirectory(prefix="jaxmp-mirrors-")
