"""Paths for TensorStore and Orbax, which do not accept every name."""

import functools
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

from jaxmp.stores.mirror import is_mirror
from jaxmp.stores.objects import tensorstore_spec


def plain_path(folder: Path) -> Path:
    """`folder`, or a link to it whose name is plain.

    Orbax pastes a path into URLs and glob patterns, and TensorStore refuses a backslash or a `..`.
    """
    real = Path(folder).resolve()
    if re.fullmatch(r"[\w./-]+", real.as_posix().removeprefix(real.drive)):
        return real
    link = Path(_link_folder().name, xxhash.xxh3_128_hexdigest(os.fsencode(real)))
    link.parent.mkdir(mode=0o700, exist_ok=True)  # a long run may outlive the cleaning of temporary files
    with suppress(FileExistsError):
        link.symlink_to(real, target_is_directory=True)
    return link


def file_store(folder: Path) -> dict[str, object]:
    """TensorStore's spec for the files in `folder`."""
    if is_mirror(folder):
        return tensorstore_spec(folder)
    return {"driver": "file", "path": f"{plain_path(folder)}/"}


@functools.cache
def _link_folder() -> tempfile.TemporaryDirectory[str]:
    """It lives as long as the process, because tensors are read long after their checkpoint is opened."""
    return tempfile.TemporaryDirectory(prefix="jaxmp-links-")
