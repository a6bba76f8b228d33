"""Writing files that `torch.load` opens, with `weights_only=True` too."""

import math
import pickle
import struct
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from jaxmp.converters.files.views import STORED_TYPES, dense_strides, read_raw
from jaxmp.tensor import Tensor, read_in_turn

_STORAGE_NAMES = {stored.dtype: stored.storage for stored in STORED_TYPES if stored.storage}
_ALIGNMENT = 64  # what torch.load(mmap=True) gets from torch.save
# The parts of a zip entry's local header, in bytes.
_FIXED_HEADER = 30
_EXTRA_FIELD_HEADER = 4
_ZIP64_FIELD = 20


def write_torch(files: Mapping[Path, Mapping[str, object]]) -> None:
    """Write each file's nested dict of tensors and integers.

    The files are shards with the same entries. They are filled side by side, so each tensor is read once.
    """
    with ExitStack() as stack:
        archives = []
        storages = []  # each file's tensors, in the order of their keys
        for path, contents in files.items():
            archive = stack.enter_context(zipfile.ZipFile(path, "w"))
            tensors: list[Tensor] = []
            _add(archive, "data.pkl", pickle.PROTO + b"\2" + _pickled(contents, tensors) + pickle.STOP)
            _add(archive, "byteorder", b"little")
            _add(archive, "version", b"3\n")
            archives.append(archive)
            storages.append(tensors)
        by_key = list(zip(*storages, strict=True))
        data = read_in_turn([piece for pieces in by_key for piece in pieces], read_raw)
        # A zip entry's CRC takes as long as writing it, so each file has a thread.
        writers = stack.enter_context(ThreadPoolExecutor(len(archives)))
        for key in range(len(by_key)):
            writes = [writers.submit(_add, archive, f"data/{key}", next(data)) for archive in archives]
            for write in writes:
                write.result()


def _add(archive: zipfile.ZipFile, name: str, data: bytes | memoryview) -> None:
    """Write an entry whose data is aligned. As in torch.save, the padding is an extra field named "FB"."""
    info = zipfile.ZipInfo(f"archive/{name}")
    large = len(data) > zipfile.ZIP64_LIMIT // 2
    unpadded_start = archive.start_dir + _FIXED_HEADER + len(info.filename) + _EXTRA_FIELD_HEADER
    if large:
        unpadded_start += _ZIP64_FIELD
    padding = -unpadded_start % _ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=large) as entry:
        entry.write(data)


def _pickled(value: object, tensors: list[Tensor]) -> bytes:
    """Protocol 2, by hand: `pickle` would insist on importing torch's functions in order to name them.

    Each tensor is appended to `tensors`, and its index there is the key of its storage.
    """
    if isinstance(value, Mapping):
        items = b"".join(_pickled(key, tensors) + _pickled(item, tensors) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, Tensor):
        tensors.append(value)
        return _tensor(value, key=len(tensors) - 1)
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, int):
        return _integer(value)
    raise TypeError(f"A {type(value).__name__} cannot be written to a PyTorch file.")


def _tensor(tensor: Tensor, key: int) -> bytes:
    """The call `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)`."""
    storage_class = _global("torch", _STORAGE_NAMES[tensor.dtype])
    count = _integer(math.prod(tensor.shape))
    storage = _tuple(_string("storage"), storage_class, _string(str(key)), _string("cpu"), count) + pickle.BINPERSID
    shape = _tuple(*map(_integer, tensor.shape))
    strides = _tuple(*map(_integer, dense_strides(tensor.shape)))
    hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, _integer(0), shape, strides, pickle.NEWFALSE, hooks)
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*pickled: bytes) -> bytes:
    return pickle.MARK + b"".join(pickled) + pickle.TUPLE


def _string(value: str) -> bytes:
    data = value.encode()
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _integer(value: int) -> bytes:
    return pickle.LONG1 + b"\x08" + struct.pack("<q", value)
