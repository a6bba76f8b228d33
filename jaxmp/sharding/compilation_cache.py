"""JAX's persistent compilation cache, which the entry points that compile a program enable by default."""

import os
from contextlib import suppress
from pathlib import Path

import jax

# Each option's default in JAX, and the value that replaces it. Even a trivial GPU program takes 50 ms to compile.
_OPTIONS = {
    "jax_compilation_cache_max_size": (-1, 2 * 2**30),
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.0),
}
_MAX_ENTRIES = 1000  # JAX reads the access time of every entry whenever it adds one


def enable_compilation_cache() -> None:
    """Cache compiled programs in the user's cache directory. Call it after `jax.distributed.initialize`, if any.

    It does nothing if the user has set a directory or disabled the cache, or if the directory is not writable.
    """
    is_distributed = jax.distributed.is_initialized()
    if is_distributed and jax.default_backend() == "cpu":
        # Only the first process would find its programs there, and then it hangs in a collective with the others.
        jax.config.update("jax_enable_compilation_cache", False)
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    if is_distributed:  # hosts whose caches differ could deadlock on each other's autotuning results
        return
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxmp", "compiled")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, because its programs are executed
    except (OSError, RuntimeError):
        return
    if not os.access(directory, os.W_OK):
        return
    _evict_excess_entries(directory)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    for name, (jax_default, value) in _OPTIONS.items():
        if name.upper() not in os.environ and settings[name] == jax_default:
            jax.config.update(name, value)


def get_cache_directory() -> Path | None:
    """The directory of JAX's compilation cache, or None if caching is off or the cache is on an object store."""
    settings = jax.config.values
    directory = settings["jax_compilation_cache_dir"]
    if not directory or not settings["jax_enable_compilation_cache"] or "://" in str(directory):
        return None
    return Path(directory)


def _evict_excess_entries(directory: Path) -> None:
    """Delete all but the `_MAX_ENTRIES` most recently used programs. JAX limits only their total size."""
    with suppress(OSError):  # another process may be evicting them too
        access_files = sorted(directory.glob("*-atime"), key=os.path.getmtime)
        for access_file in access_files[:-_MAX_ENTRIES]:
            access_file.with_name(access_file.name.removesuffix("atime") + "cache").unlink(missing_ok=True)
            access_file.unlink()
