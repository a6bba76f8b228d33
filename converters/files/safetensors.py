"""The safetensors format. Its library maps whole files and writes from memory, so neither end would stream."""

import json
from collections.abc import Mapping
from pathlib import Path

from jaxmp.converters.files import TensorFile
from jaxmp.converters.files.views import MAX_DIMS, STORED_TYPES, View, are_sizes, damaged, dense_strides, read_raw
from jaxmp.data.files import check_file, parse_json
from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor, read_in_turn

MAX_HEADER_BYTES = 100_000_000
_BY_CODE = {stored.code: stored.dtype for stored in STORED_TYPES}
_CODES = {stored.dtype: stored.code for stored in STORED_TYPES}


def read_safetensors(path: Path) -> TensorFile:
    size = check_file(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= min(size - 8, MAX_HEADER_BYTES):
            raise damaged(path, "it does not start with a safetensors header that fits in it")
        try:
            header = parse_json(file.read(length), path)
        except JaxmpError:
            raise damaged(path, "its header is not JSON") from None
    header.pop("__metadata__", None)
    tensors = {}
    extents = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [start, end]} if (
                are_sizes(shape) and len(shape) <= MAX_DIMS and are_sizes([start, end])
            ):
                if code not in _BY_CODE:
                    raise JaxmpError(
                        f"{name} in {path} has the dtype {code:.20}, which is not supported. Is it quantised?"
                    )
                view = View(path, 8 + length + start, _BY_CODE[code], tuple(shape), dense_strides(tuple(shape)))
                tensors[name] = view.tensor(name, size)
                extents.append((start, end, name))
            case _:
                raise damaged(path, f"the header's entry for {name!r:.200} is wrong")
    position = 0  # the tensors must follow each other without gaps or overlaps
    for start, end, name in sorted(extents):
        if start != position or end - start != tensors[name].nbytes:
            raise damaged(path, f"the offsets of {name} do not fit its shape and its neighbours")
        position = end
    return TensorFile(path, tensors)


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # Wider types first keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, tensor in ordered:
        offsets = [position, position + tensor.nbytes]
        position += tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        pieces = [piece for _, tensor in ordered for piece in tensor.strips or tensor.slabs()]
        data = read_in_turn(pieces, read_raw)
        for _ in pieces:  # a loop variable would keep each array alive while the next is read
            file.write(next(data))
