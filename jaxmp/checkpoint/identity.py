"""Recognising each weight of an adapter's base: by its checksum, or by a few of its values if the dtype has changed."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np

from jaxmp.checkpoint.checksums import RunningChecksum
from jaxmp.tensor import Tensor

_SAMPLE_SIZE = 8


class Identity(TypedDict):
    """Stored in `jaxmp.json`, so the names are permanent."""

    checksums: dict[str, str]  # by dtype
    dtype: str  # of the sample
    values: list[float]


def identity_of(tensor: Tensor) -> Identity:
    places = np.linspace(0, math.prod(tensor.shape) - 1, _SAMPLE_SIZE).astype(np.int64)
    checksum = RunningChecksum()
    sample: list[float] = []
    for slab in tensor.slabs():
        values = slab.read()
        checksum.add(values)
        sample += np.nan_to_num(values.flat[places[places < values.size]].astype(np.float64)).tolist()
        places = places[places >= values.size] - values.size
    name = tensor.dtype.name
    return {"checksums": {name: checksum.result()}, "dtype": name, "values": sample}


def is_same(known: Identity, found: Identity) -> bool:
    for dtype, checksum in found["checksums"].items():
        if dtype in known["checksums"]:
            return checksum == known["checksums"][dtype]
    same_dtype = found["dtype"] == known["dtype"]
    return is_close(np.array(found["values"]), np.array(known["values"]), same_dtype)


def is_close(values: np.ndarray, wanted: np.ndarray, same_dtype: bool) -> bool:
    # Even in one dtype, a random initial weight may differ in its last bits between machines.
    tolerance = 1e-5 if same_dtype else 2**-7
    return values.shape == wanted.shape and np.allclose(values, wanted, rtol=tolerance, atol=1e-7)


def watched(
    tensors: Mapping[str, Tensor], known: Mapping[str, Identity], complain: Callable[[str], None]
) -> dict[str, Tensor]:
    """`tensors`, calling `complain(path)` for each that is not as `known`.

    A tensor with a recorded checksum is compared now. Any other is compared when it is read, to spare a second pass.
    """

    def watch(path: str, tensor: Tensor) -> Tensor:
        def compare(found: Tensor) -> None:
            if not is_same(known[path], identity_of(found)):
                complain(path)

        def read() -> np.ndarray:
            values = tensor.read()
            compare(Tensor.of(values))
            return values

        # Experts are read a few at a time, so they need a pass of their own.
        compare_once = functools.cache(lambda: compare(tensor))

        def read_rows(start: int, stop: int) -> np.ndarray:
            compare_once()
            return tensor.rows(start, stop).read()

        keeps_rows = len(tensor.shape) > 2 and tensor.read_rows is not None
        return Tensor(tensor.shape, tensor.dtype, read, read_rows if keeps_rows else None, checksum=tensor.checksum)

    found = dict(tensors)
    for path, identity in known.items():
        tensor = tensors.get(path)
        if tensor is None:
            complain(path)
        elif tensor.checksum is None or tensor.dtype.name not in identity["checksums"]:
            found[path] = watch(path, tensor)
        elif tensor.checksum != identity["checksums"][tensor.dtype.name]:
            complain(path)
    return found
