"""The two forms of a quantised weight, and their arithmetic on the host. `jaxmp.nn.quantized` has that on the devices.

A weight [*outputs, *inputs] becomes codes and float32 scales, and a scale is the largest magnitude among its values.

- int8: int8 codes of the same shape, which stand for code / 127 of their output's scale, [*outputs, 1, ...].
- nf4: QLoRA's. The flattened matrix is cut into blocks of 64 with a scale each, and a code is an index into `NF4`. Two
  codes share a uint8, the first in its high half. Blocks may run on into the next row, so the scales are stored for
  runs of gcd(64, the last dimension) values: [..., last / run].
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from jaxmp.errors import unknown
from jaxmp.tensor import Tensor

KINDS = ("int8", "nf4")
NOT_QUANTIZED = "none"  # for a checkpoint that would otherwise be quantised as it was in training
CODES = {"int8": np.dtype(np.int8), "nf4": np.dtype(np.uint8)}
LARGEST_INT8 = 127
BLOCK = 64
# From Dettmers et al., "QLoRA" (2023), appendix E.
NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_BETWEEN_NF4 = (NF4[:-1] + NF4[1:]) / 2
_LEAST_SCALE = np.float32(1e-38)  # to divide by
_VALUES_AT_ONCE = 2**16  # so that they stay in a core's cache


def check_kind(kind: str | None) -> str | None:
    """The value of the option `quantize`."""
    if kind not in (None, NOT_QUANTIZED, *KINDS):
        raise unknown("value of quantize", kind, (*KINDS, NOT_QUANTIZED))
    return kind


@dataclass(frozen=True)
class Form:
    """How one layer's weight is quantised. Its last `inputs` dimensions are summed over.

    With `experts`, its first dimension counts matrices, which share no block.
    """

    kind: str
    shape: tuple[int, ...]
    inputs: int
    experts: bool = False

    @property
    def codes_shape(self) -> tuple[int, ...]:
        return self.shape if self.kind == "int8" else (*self.shape[:-1], self.shape[-1] // 2)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        if self.kind == "int8":
            return self.shape[: -self.inputs] + (1,) * self.inputs
        return (*self.shape[:-1], self.shape[-1] // self._run)

    def quantized(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The lazy codes and scales. They are made from whole blocks, and so are the same for any way of sharding."""
        codes = self._lazy(weight, self._codes, self.codes_shape, CODES[self.kind])
        return codes, self._lazy(weight, self._scales, self.scales_shape, np.dtype(np.float32))

    @property
    def _run(self) -> int:
        return math.gcd(BLOCK, self.shape[-1])

    @property
    def _rows_together(self) -> int:
        """How many entries of the first dimension make up a whole number of blocks."""
        if self.kind == "int8" or self.experts:
            return 1
        return BLOCK // math.gcd(BLOCK, math.prod(self.shape[1:]))

    def _lazy(
        self, weight: Tensor, convert: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], dtype: np.dtype
    ) -> Tensor:
        together = self._rows_together
        step = 1 if self.experts else together * math.ceil(_VALUES_AT_ONCE / together / math.prod(self.shape[1:]))

        def converted(rows: np.ndarray) -> np.ndarray:
            parts = (rows[start : start + step] for start in range(0, len(rows), step))
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                return np.concatenate(list(threads.map(convert, parts))).reshape(-1, *shape[1:])

        def read_rows(start: int, stop: int) -> np.ndarray:
            first = start - start % together
            last = min(stop + -stop % together, shape[0])
            rows = weight if (first, last) == (0, shape[0]) else weight.rows(first, last)
            slabs = rows.slabs() if together == 1 else [rows]
            return np.concatenate([converted(slab.read()) for slab in slabs])[start - first : stop - first]

        return Tensor(shape, dtype, lambda: read_rows(0, shape[0]), read_rows if weight.read_rows else None)

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        """[blocks, values] in float32. The last may end in zeros."""
        values = rows.astype(np.float32).ravel()
        size = math.prod(self.shape[-self.inputs :]) if self.kind == "int8" else BLOCK
        return np.pad(values, (0, -len(values) % size)).reshape(-1, size)

    def _scales(self, rows: np.ndarray) -> np.ndarray:
        scales = np.abs(self._blocks(rows)).max(1)
        return scales if self.kind == "int8" else scales.repeat(BLOCK // self._run)[: rows.size // self._run]

    def _codes(self, rows: np.ndarray) -> np.ndarray:
        blocks = self._blocks(rows)
        # A weight that is no number gets any code. Its scale is none either, so it is not hidden.
        with np.errstate(invalid="ignore"):
            blocks *= 1 / np.maximum(np.abs(blocks).max(1, keepdims=True), _LEAST_SCALE)
            scaled = blocks.ravel()[: rows.size]
            if self.kind == "int8":
                return np.rint(scaled * LARGEST_INT8).astype(np.int8)
        codes = np.zeros(rows.size, np.uint8)
        for bound in _BETWEEN_NF4:
            codes += (scaled > bound).view(np.uint8)
        return codes[::2] << 4 | codes[1::2]


def dequantized(codes: Tensor, scales: Tensor, dtype: np.dtype) -> Tensor:
    """The lazy weight that they stand for. In float32, quantising it again gives the same codes and scales."""
    is_int8 = codes.dtype == CODES["int8"]
    shape = codes.shape if is_int8 else (*codes.shape[:-1], 2 * codes.shape[-1])

    def values(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
        if is_int8:
            return (codes / np.float32(LARGEST_INT8) * scales).astype(dtype)
        runs = NF4[nibbles(codes)].reshape(*scales.shape, -1) * scales[..., None]
        return runs.reshape(-1, *shape[1:]).astype(dtype)

    def read_rows(start: int, stop: int) -> np.ndarray:
        return values(codes.rows(start, stop).read(), scales.rows(start, stop).read())

    return Tensor(shape, dtype, lambda: values(codes.read(), scales.read()), read_rows)


def nibbles(packed: np.ndarray) -> np.ndarray:
    """Each byte's high half and then its low half, along the last dimension. They are signed if the bytes are."""
    return np.stack([packed >> 4, packed << 4 >> 4], -1).reshape(*packed.shape[:-1], -1)
