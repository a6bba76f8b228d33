"""The checksums of a checkpoint's tensors and small files. They are XXH3, which runs at the speed of memory."""

from pathlib import Path

import numpy as np
import xxhash

from jaxmp.errors import DamagedCheckpoint, warn


def tensor_checksum(values: np.ndarray) -> str:
    """Of the whole tensor's bytes in row-major order, so it does not depend on the sharding."""
    checksum = RunningChecksum()
    checksum.add(values)
    return checksum.result()


class RunningChecksum:
    """`tensor_checksum`, from a tensor's rows in their order."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_64()

    def add(self, rows: np.ndarray) -> None:
        self._hash.update(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)

    def result(self) -> str:
        return self._hash.hexdigest()


def file_checksum(data: bytes) -> str:
    """The size and the hash, at a fixed width."""
    return f"{len(data):08x}-{xxhash.xxh3_64_hexdigest(data)}"


def verify_file(folder: Path, name: str, data: bytes, recorded: str) -> None:
    """Warn of a file that was edited, and refuse one that is damaged.

    People edit configs and templates. Failing hardware keeps a file's size, and an edit seldom does.
    """
    size, _, digest = file_checksum(data).partition("-")
    recorded_size, _, recorded_digest = recorded.partition("-")
    if size != recorded_size:
        warn(f"{folder / name} has changed since it was saved. It is used as it is now.")
    elif digest != recorded_digest:
        raise DamagedCheckpoint(
            folder, f"{name} fails its checksum. If you edited it, add an empty line at its end to have it accepted"
        )
