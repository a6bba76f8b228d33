"""Compiled Triton kernels and passed validations, stored beside JAX's compilation cache for later processes."""

import contextlib
import functools
import hashlib
import uuid
from pathlib import Path

import jax

from jaxmp.sharding.compilation_cache import get_cache_directory


def read_entry(key: object) -> bytes | None:
    """The entry for `key`, whose `repr` must be the same in every process; or None if it is missing or corrupt."""
    path = _get_path(key)
    try:
        content = b"" if path is None else path.read_bytes()
    except OSError:
        return None
    checksum, value = content[:32], content[32:]
    return value if checksum == hashlib.sha256(value).digest() else None


def write_entry(key: object, value: bytes) -> None:
    """Store `value` atomically, unless the cache is off or cannot be written."""
    if (path := _get_path(key)) is None:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{uuid.uuid4().hex}")
        temporary.write_bytes(hashlib.sha256(value).digest() + value)
        temporary.replace(path)


def _get_path(key: object) -> Path | None:
    directory = get_cache_directory()
    name = hashlib.sha256(repr((key, jax.__version__, _hash_sources())).encode()).hexdigest()
    return None if directory is None else directory / "kernels" / name


@functools.cache
def _hash_sources() -> str:
    """A change to any kernel invalidates every entry."""
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
