"""Reading what `torch.save` wrote, in the zip form or the legacy one."""

import errno
import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxmp.converters.files import TensorFile, pickles
from jaxmp.converters.files.pickles import Call, Global, Persistent
from jaxmp.converters.files.views import MAX_DIMS, STORED_TYPES, View, are_sizes, damaged
from jaxmp.data.files import check_file
from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor
from jaxmp.types import Json

MAX_PICKLE_BYTES = 256 * 2**20
_ZIP_HEADER_BYTES = 30  # of an entry, before its name and its extra field
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {stored.storage: stored.dtype for stored in STORED_TYPES if stored.storage} | {
    "UntypedStorage": np.dtype(np.uint8),
    "QInt8Storage": np.dtype(np.int8),
    "QUInt8Storage": np.dtype(np.uint8),
}
_TORCH_DTYPES = {f"torch.{stored.dtype.name}": stored.dtype for stored in STORED_TYPES}
# Where trainers put the weights, when the file holds more than them.
_WRAPPERS = ("module", "state_dict", "model")

Extents = Callable[[str], tuple[int, int]]  # a storage's key to its first byte and the byte after its last


@dataclass(frozen=True)
class TorchFile:
    """The dict that a file holds, as `pickles` parses it."""

    path: Path
    top: dict[str, Json]
    extents: Extents

    def tensor(self, name: str, value: Json) -> Tensor:
        """The tensor that `value`, from anywhere in `top`, stands for."""
        return _tensor(self.path, name, value, self.extents)


def read_torch(path: Path) -> TensorFile:
    file = open_torch(path)
    tensors = {}
    for name, value in _state_dict(path, file.top).items():
        if not name.endswith("_extra_state"):  # Transformer Engine's bookkeeping, which is not a weight
            tensors[name] = file.tensor(name, value)
    facts = {key: value for key, value in file.top.items() if type(value) is int}
    return TensorFile(path, tensors, facts)


def open_torch(path: Path) -> TorchFile:
    size = check_file(path)
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"GGUF":
        raise JaxmpError(f"{path} is a GGUF file, a format for quantised weights. Use the original checkpoint.")
    if not start.startswith((b"PK", b"\x80")):
        raise damaged(path, "it is empty" if not size else "it does not start like a file from torch.save")
    try:
        root, extents = _open_zip(path, size) if start.startswith(b"PK") else _open_legacy(path, size)
    except JaxmpError:
        raise
    except (ValueError, zipfile.BadZipFile, struct.error, NotImplementedError, OverflowError) as error:
        reason = "its zip directory, which comes last, is missing" if "not a zip" in str(error) else str(error)
        raise damaged(path, reason[:200]) from error

    top = pickles.entries(root)
    if top is None:
        raise JaxmpError(f"{path} holds no state dict. Save the weights with torch.save(model.state_dict(), ...).")
    return TorchFile(path, top, extents)


def _state_dict(path: Path, top: dict[str, Json]) -> dict[str, Json]:
    for key in _WRAPPERS:
        wrapped = pickles.entries(top.get(key))
        if wrapped is not None:
            return wrapped
    if "module" in top:
        raise JaxmpError(f"{path} has no weights under 'module'. Give a file from a run without ZeRO-3 or pipelines.")
    return top


def _big_endian(path: Path) -> JaxmpError:
    return JaxmpError(f"{path} was saved on a big-endian machine. Load and save it again with PyTorch.")


def _open_zip(path: Path, size: int) -> tuple[object, Extents]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except OSError as error:
        if error.errno != errno.EINVAL:  # a damaged directory led to a seek before the start
            raise
        raise ValueError("its zip directory is wrong") from error

    def extent(name: str) -> tuple[int, int]:
        info = members.get(name)
        if info is None:
            raise damaged(path, f"it has no entry {name!r:.80}")
        if info.compress_type != zipfile.ZIP_STORED:
            raise JaxmpError(f"{path} is compressed, which torch.save never does. Unpack it, or save it again.")
        header_end = info.header_offset + _ZIP_HEADER_BYTES
        header = _read(path, info.header_offset, header_end) if 0 <= info.header_offset < size else b""
        if len(header) < _ZIP_HEADER_BYTES or header[:4] != b"PK\3\4":
            raise damaged(path, f"the entry {name!r:.80} is not where its directory says")
        name_bytes, extra_bytes = struct.unpack("<HH", header[-4:])
        start = header_end + name_bytes + extra_bytes
        if start + info.file_size > size:
            raise damaged(path, f"the entry {name!r:.80} reaches past its end")
        return start, start + info.file_size

    if "byteorder" in members:
        start, _ = extent("byteorder")
        if _read(path, start, start + 3) == b"big":
            raise _big_endian(path)
    start, end = extent("data.pkl")
    if end - start > MAX_PICKLE_BYTES:
        raise ValueError(f"its pickle has over {MAX_PICKLE_BYTES:,} bytes")
    data = _read(path, start, end)
    if members["data.pkl"].CRC not in (0, zlib.crc32(data)):  # torch can be told to write no checksums
        raise ValueError("its table of tensors fails its checksum")
    return pickles.parse(io.BytesIO(data)), lambda key: extent(f"data/{key}")


def _open_legacy(path: Path, size: int) -> tuple[object, Extents]:
    """Five pickles, then each storage as an element count and its data."""
    references: list[Persistent] = []
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), min(size, MAX_PICKLE_BYTES), access=mmap.ACCESS_READ) as head,
    ):
        if pickles.parse(head) != _LEGACY_MAGIC:
            raise ValueError("it is a pickle, but not one from torch.save")
        _protocol, system, root, keys = (pickles.parse(head, references) for _ in range(4))
        position = head.tell()
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(path)
    dtypes = dict(_storage(path, reference) for reference in references)
    extents: dict[str, tuple[int, int]] = {}
    if not isinstance(keys, list):
        raise ValueError("its list of storages is wrong")
    for key in keys:
        if not isinstance(key, str) or key not in dtypes or key in extents:
            raise ValueError("its list of storages is wrong")
        start = position + 8
        count = int.from_bytes(_read(path, position, start), "little")
        position = start + count * dtypes[key].itemsize
        if position > size:
            raise ValueError(f"its data needs at least {position:,} bytes, but it has {size:,}")
        extents[key] = start, position
    if len(extents) != len(dtypes):
        raise ValueError("its list of storages is incomplete")
    return root, extents.__getitem__


def _storage(path: Path, reference: object) -> tuple[str, np.dtype]:
    """A storage is named by ("storage", class, key, device, count), and in the legacy form a None."""
    match reference:
        case Persistent(
            key=("storage", Global(name=name), str(key), _, _) | ("storage", Global(name=name), str(key), _, _, None)
        ):
            storage_class = name.rpartition(".")[2]
            if storage_class in _STORAGES:
                return key, _STORAGES[storage_class]
    raise damaged(path, "it refers to a kind of storage that is not known")


def _unwrapped(value: Json) -> Json:
    """Parameters and tensor subclasses wrap a plain tensor. The depth is limited, since a pickle can hold a cycle."""
    for _ in range(3):
        match value:
            case Call(
                name="torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state", args=(inner, *_)
            ):
                value = inner
            case Call(name="torch._tensor._rebuild_from_type_v2", args=(function, _, arguments, *_)):
                value = Call(function, arguments)
    return value


def _tensor(path: Path, name: str, pickled: Json, extents: Extents) -> Tensor:
    value = _unwrapped(pickled)
    match value:
        case Call(
            name="torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2",
            args=(storage, offset, shape, strides, *_),
        ):
            key, dtype = _storage(path, storage)
        case Call(
            name="torch._utils._rebuild_tensor_v3", args=(storage, offset, shape, strides, _, _, Global(name=kind), *_)
        ) if kind in _TORCH_DTYPES:
            key, _ = _storage(path, storage)
            dtype = _TORCH_DTYPES[kind]
        case Call(name="torch._utils._rebuild_qtensor"):
            raise JaxmpError(f"{name} in {path} is quantised. Use the original float checkpoint.")
        case _:
            kind = value.name if isinstance(value, Call) else type(value).__name__
            raise JaxmpError(
                f"{name!r:.200} in {path} is not a plain tensor (it is a {kind:.100}), and no code from the file "
                "is run to build it. Save the model's state_dict() with ordinary CPU or GPU tensors."
            )
    if not (are_sizes([offset]) and are_sizes(shape) and are_sizes(strides) and len(shape) == len(strides) <= MAX_DIMS):
        raise damaged(path, f"{name} has an impossible shape or offset")
    start, end = extents(key)
    return View(path, start + offset * dtype.itemsize, dtype, tuple(shape), tuple(strides)).tensor(name, end)


def _read(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)
