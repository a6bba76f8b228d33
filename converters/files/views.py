"""A tensor as a view of bytes in a file: its dtypes, its bounds, and reading it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor

MAX_DIMS = 8
_BLOCK = 32 * 2**20  # bytes


class StoredType(NamedTuple):
    dtype: np.dtype
    storage: str | None  # PyTorch's storage class
    code: str  # in a safetensors header


STORED_TYPES = [
    StoredType(np.dtype(np.float32), "FloatStorage", "F32"),
    StoredType(np.dtype(np.float16), "HalfStorage", "F16"),
    StoredType(np.dtype(ml_dtypes.bfloat16), "BFloat16Storage", "BF16"),
    StoredType(np.dtype(np.float64), "DoubleStorage", "F64"),
    StoredType(np.dtype(np.int64), "LongStorage", "I64"),
    StoredType(np.dtype(np.int32), "IntStorage", "I32"),
    StoredType(np.dtype(np.int16), "ShortStorage", "I16"),
    StoredType(np.dtype(np.int8), "CharStorage", "I8"),
    StoredType(np.dtype(np.uint8), "ByteStorage", "U8"),
    StoredType(np.dtype(np.bool_), "BoolStorage", "BOOL"),
    StoredType(np.dtype(np.complex64), "ComplexFloatStorage", "C64"),
    StoredType(np.dtype(np.uint16), None, "U16"),
    StoredType(np.dtype(np.uint32), None, "U32"),
    StoredType(np.dtype(np.uint64), None, "U64"),
    StoredType(np.dtype(ml_dtypes.float8_e4m3fn), None, "F8_E4M3"),
    StoredType(np.dtype(ml_dtypes.float8_e5m2), None, "F8_E5M2"),
]


def damaged(path: Path, reason: str) -> JaxmpError:
    return JaxmpError(f"{path} is cut short or damaged: {reason}. Download or copy it again.")


def are_sizes(values: object) -> bool:
    """Whether a file's `values` are a sequence of whole numbers that could be sizes or offsets."""
    return isinstance(values, list | tuple) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class View:
    """`strides` count elements, and `start` bytes."""

    path: Path
    start: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The number of elements from its first to its last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether it lies in C order, without gaps. The stride of a dimension of size 1 means nothing."""
        dims = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    def tensor(self, name: str, end: int) -> Tensor:
        """A lazy tensor, if the view ends by the byte `end` and does not repeat its values into a large array."""
        if self.start + self.span * self.dtype.itemsize > end or max(self.shape, default=0) > end:
            raise damaged(self.path, f"{name} reaches past the end of its data")
        if math.prod(self.shape) > max(self.span, _BLOCK // self.dtype.itemsize):
            raise damaged(self.path, f"{name} has the shape {self.shape} but only {self.span} values")
        # A few rows of a transposed view span nearly all of it.
        rows_lie_apart = not self.shape or self._cut(0, 0, 1).span <= self.strides[0] or self.is_dense
        return Tensor(self.shape, self.dtype, self.read, self._read_rows if rows_lie_apart else None)

    def read(self) -> np.ndarray:
        if not self.span or self.is_dense:
            return self._read_span().reshape(self.shape)
        # Under ZeRO a storage is nearly the whole file, so a view with gaps is read a block at a time.
        itemsize = self.dtype.itemsize
        dims = zip(self.shape, self.strides, strict=True)
        byte_strides = [stride * itemsize if size > 1 else 0 for size, stride in dims]
        outermost = byte_strides.index(max(byte_strides))
        step = max(_BLOCK // (max(self.strides[outermost], 1) * itemsize), 1)
        whole = np.empty(self.shape, self.dtype)
        for first in range(0, self.shape[outermost], step):
            last = min(first + step, self.shape[outermost])
            block = self._cut(outermost, first, last)
            values = np.ndarray(block.shape, self.dtype, block._read_span().view(np.uint8).data, 0, byte_strides)
            whole.swapaxes(0, outermost)[first:last] = values.swapaxes(0, outermost)
        return whole

    def _read_rows(self, first: int, last: int) -> np.ndarray:
        return self._cut(0, first, last).read()

    def _cut(self, dim: int, first: int, last: int) -> "View":
        shape = (*self.shape[:dim], last - first, *self.shape[dim + 1 :])
        start = self.start + first * self.strides[dim] * self.dtype.itemsize
        return View(self.path, start, self.dtype, shape, self.strides)

    def _read_span(self) -> np.ndarray:
        # Read, not mapped: mapped pages would count against the process's memory until it ends.
        data = np.empty(self.span * self.dtype.itemsize, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(data.data) != len(data):
                raise damaged(self.path, "it became shorter while it was being read")
        return data.view(self.dtype)


def read_raw(tensor: Tensor) -> memoryview:
    """The tensor's bytes, in row-major order."""
    return np.asarray(tensor.read(), order="C").reshape(-1).view(np.uint8).data
