"""Starting the disk's writes while a checkpoint is still being written.

The kernel would keep gigabytes in its page cache, and the final sync would then wait for all of them.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.2


@contextmanager
def start_writeback(directory: Path) -> Iterator[None]:
    """Ask the kernel to write out each file that appears under `directory`. It is advice, and replaces no `fsync`."""
    if not hasattr(os, "posix_fadvise"):
        yield
        return
    finished = threading.Event()

    def poll() -> None:
        advised: set[Path] = set()
        while not finished.wait(_POLL_SECONDS):
            with suppress(OSError):  # a temporary file has been renamed; the next poll finds it
                for path in set(directory.rglob("*")) - advised:
                    _advise_writeback(path)
                    advised.add(path)

    thread = threading.Thread(target=poll, name="jaxmp-writeback")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _advise_writeback(path: Path) -> None:
    """Linux starts writing the dirty pages without waiting. Unlike `fsync`, this consumes no report of an error."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)
