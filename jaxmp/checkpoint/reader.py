"""An Orbax checkpoint as lazy tensors, which are verified as they are read."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import tensorstore as ts

from jaxmp.checkpoint.checksums import RunningChecksum, tensor_checksum
from jaxmp.checkpoint.manifest import read_manifest
from jaxmp.checkpoint.store import file_store, plain_path
from jaxmp.errors import DamagedCheckpoint, JaxmpError, some
from jaxmp.stores.mirror import is_mirror
from jaxmp.tensor import Index, Tensor

# TensorStore's words for bytes that are wrong or missing. Any other failure, such as a refused read, proves nothing.
_PROOF_OF_DAMAGE = (
    "DATA_LOSS",
    "NOT_FOUND",
    "OUT_OF_RANGE",
    "Requested byte range",
    "Not enough data",
    "Error decoding",
)
# TensorStore appends such as [source locations='...'] to a message, which itself may hold a range such as [0, 671).
_ERROR_PAYLOAD = re.compile(r" \[[\w ]+(\[\d+\])?='")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The tensors of a checkpoint."""
    checksums = read_manifest(folder).get("tensor_checksums", {})
    tensors = read_store(folder, checksums)
    lost = [path for path in checksums if path not in tensors]
    if lost:
        raise DamagedCheckpoint(folder, f"it lacks {some(lost)}")
    return tensors


def read_store(folder: Path, checksums: Mapping[str, str]) -> dict[str, Tensor]:
    """The tensors of an Orbax checkpoint, through TensorStore, which unlike Orbax can read them one at a time.

    A tensor that is read whole, or row after row, is checked against `checksums`. Any other part has its chunks' CRCs.
    """
    with _reading(folder, "its index"):
        store = ts.KvStore.open({"driver": "ocdbt", "base": file_store(folder)}).result()
        keys = [key.decode() for key in store.list().result()]
        paths = [key.removesuffix("/zarr.json") for key in keys if key.endswith("/zarr.json")]
        spec = {"driver": "zarr3", "fill_missing_data_reads": False}
        opening = {path: ts.open(spec, kvstore=store / f"{path}/", read=True) for path in paths}
        arrays = {path: future.result() for path, future in opening.items()}
    if not arrays:
        raise DamagedCheckpoint(folder, "it holds no arrays")
    return {path: _StoredArray(folder, path, array, checksums.get(path)).tensor() for path, array in arrays.items()}


@dataclass(frozen=True)
class _StoredArray:
    folder: Path
    path: str
    array: ts.TensorStore
    checksum: str | None
    # For each pass that has read the first rows in order: their checksum, by the row that comes next.
    _passes: dict[int, RunningChecksum] = field(default_factory=dict)

    def tensor(self) -> Tensor:
        shape, dtype = self.array.shape, self.array.dtype.numpy_dtype
        whole = Tensor(shape, dtype, self._read, self._read_rows, self._read, self.checksum)
        # An object store is slow unless it gets many requests at once.
        if is_mirror(self.folder):
            return whole
        strips = whole.strip_bounds(self.array.chunk_layout.read_chunk_template.shape)
        return replace(whole, strips=tuple(whole.rows(start, stop) for start, stop in strips))

    def _read(self, index: Index = ()) -> np.ndarray:
        values = self._unverified(index)
        if self.checksum is not None and values.shape == self.array.shape:
            self._verify(tensor_checksum(values))
        return values

    def _read_rows(self, start: int, stop: int) -> np.ndarray:
        values = self._unverified((slice(start, stop),))
        running = RunningChecksum() if start == 0 else self._passes.pop(start, None)
        if self.checksum is None or running is None:
            return values
        running.add(values)
        if stop == self.array.shape[0]:
            self._verify(running.result())
        else:
            self._passes[stop] = running
        return values

    def _unverified(self, index: Index) -> np.ndarray:
        part = self.array[index].translate_to[0] if index else self.array
        # Read into NumPy's memory, which gets huge pages: `array.read()` takes three times as long.
        values = np.empty(part.shape, part.dtype.numpy_dtype)
        with _reading(self.folder, self.path):
            ts.array(values, copy=False, write=True).write(part).result()
        return values

    def _verify(self, checksum: str) -> None:
        if checksum != self.checksum:
            raise DamagedCheckpoint(self.folder, f"{self.path} fails its checksum")


@contextmanager
def _reading(folder: Path, what: str) -> Iterator[None]:
    """Turn TensorStore's errors into ours, and tell damage from a read that failed."""
    try:
        yield
    except ValueError as error:
        text = _ERROR_PAYLOAD.split(str(error))[0]
        detail = text.replace(str(plain_path(folder)), str(folder))
        if any(sign in text for sign in _PROOF_OF_DAMAGE):
            raise DamagedCheckpoint(folder, f"{what} cannot be read ({detail})") from error
        raise JaxmpError(
            f"Cannot read {what} in {folder} ({detail}). Check the permissions and the disk, and try again."
        ) from error
