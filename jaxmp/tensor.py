"""Arrays that are read only when needed, so that a checkpoint of any size moves one tensor at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

_READ_AHEAD_BYTES = 160 * 2**20
# A stack of matrices that is larger than the first, such as a layer's experts, moves in slabs of up to the second.
_MOST_WHOLE_BYTES = 512 * 2**20
_SLAB_BYTES = 32 * 2**20
# Under 32 MiB, glibc reuses a freed array's memory, so the kernel need not clear new pages for each strip.
_STRIP_BYTES = 24 * 2**20

Index = tuple[slice, ...]
_Bounds = tuple[tuple[int, int], ...]  # the start and stop of a block in each dimension


@dataclass(frozen=True)
class Tensor:
    """A shape and a dtype, and functions that read the values. Its methods give lazy tensors too."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    # Reads the rows [start, stop) alone, where the source allows it.
    read_rows: Callable[[int, int], np.ndarray] | None = None
    # The same for any block.
    read_block: Callable[[Index], np.ndarray] | None = None
    checksum: str | None = None  # where the source has recorded one, which reading verifies
    # Smaller tensors whose values, one after another, are this one's in row-major order. Read them in that order.
    strips: tuple["Tensor", ...] = ()

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def moves_in_slabs(self) -> bool:
        return len(self.shape) > 2 and self.read_rows is not None and self.nbytes > _MOST_WHOLE_BYTES

    def slab_rows(self, dividing: int) -> int:
        """The number of rows in a slab. It is at least one, however large that is."""
        most = max(_SLAB_BYTES * self.shape[0] // self.nbytes, 1)
        return max(rows for rows in range(1, most + 1) if dividing % rows == 0)

    def slabs(self) -> list["Tensor"]:
        """Its rows in equal groups, or itself alone unless it `moves_in_slabs`."""
        if not self.moves_in_slabs:
            return [self]
        step = self.slab_rows(dividing=self.shape[0])
        return [self.rows(start, start + step) for start in range(0, self.shape[0], step)]

    def strip_bounds(self, chunk: Sequence[int]) -> list[tuple[int, int]]:
        """The first row and the end of each strip, such that no `chunk` lies in two. Empty if it is best read whole."""
        if self.read_rows is None or not self.shape or not self.nbytes:
            return []
        count, row_bytes = self.shape[0], self.nbytes // self.shape[0]
        step = chunk[0] * max(_STRIP_BYTES // (chunk[0] * row_bytes), 1)
        if step >= count:
            return []
        return [(start, min(start + step, count)) for start in range(0, count, step)]

    def map(self, fn: Callable[[np.ndarray], np.ndarray], shape: Sequence[int]) -> "Tensor":
        """`fn` of this tensor, which has the given shape and the same dtype."""
        return Tensor(tuple(shape), self.dtype, _then(self.read, fn))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        if tuple(shape) == self.shape:
            return self
        reshaped = self.map(lambda array: array.reshape(shape), shape)
        read_old_rows = self.read_rows
        if read_old_rows is None or not self.shape[0] or self.shape[0] % shape[0]:
            return reshaped
        # Each new row is a whole number of old ones, so rows can still be read alone.
        old_rows = self.shape[0] // shape[0]

        def read_rows(start: int, stop: int) -> np.ndarray:
            return read_old_rows(start * old_rows, stop * old_rows).reshape(-1, *shape[1:])

        return Tensor(reshaped.shape, self.dtype, reshaped.read, read_rows)

    def convert(self, fn: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> "Tensor":
        """The element-wise function `fn` of this tensor, which has the given dtype."""
        read_rows = None if self.read_rows is None else _then(self.read_rows, fn)
        read_block = None if self.read_block is None else _then(self.read_block, fn)
        strips = tuple(strip.convert(fn, dtype) for strip in self.strips)
        return Tensor(self.shape, dtype, _then(self.read, fn), read_rows, read_block, strips=strips)

    def astype(self, dtype: np.dtype) -> "Tensor":
        if dtype == self.dtype:
            return self
        return self.convert(lambda array: array.astype(dtype), dtype)

    def rows(self, start: int, stop: int) -> "Tensor":
        def read_rows(first: int, last: int) -> np.ndarray:
            if self.read_rows is None:
                return self.read()[start + first : start + last]
            return self.read_rows(start + first, start + last)

        count = stop - start
        shape = (count, *self.shape[1:])
        return Tensor(shape, self.dtype, lambda: read_rows(0, count), None if self.read_rows is None else read_rows)

    def row(self, index: int) -> "Tensor":
        return self.rows(index, index + 1).map(lambda array: array[0], self.shape[1:])

    def blocks(self, indices: Sequence[Index]) -> list[np.ndarray]:
        """The blocks at `indices`, reading as little else as the source allows."""
        if not self.shape:
            return [self.read()] * len(indices)
        wanted = [_bounds(index, self.shape) for index in indices]
        distinct = list(dict.fromkeys(wanted))
        box = _bounding_box(distinct)
        if self.read_block is None:
            box = (box[0], *((0, size) for size in self.shape[1:]))  # only whole rows can be read
            every_row = box[0] == (0, self.shape[0])
            array = self.read() if every_row else self.rows(*box[0]).read()
        elif sum(map(_volume, distinct)) < _volume(box):
            # The blocks leave gaps, so each is read by itself.
            found = {bounds: self.read_block(_index(bounds)) for bounds in distinct}
            return [found[bounds] for bounds in wanted]
        else:
            array = self.read_block(_index(box))
        return [array[_index_within(bounds, box)] for bounds in wanted]


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Reading the result holds one part at a time beside it. Parts of different dtypes are joined as float32."""
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    dtype = common_dtype(parts)

    def read() -> np.ndarray:
        whole = np.empty(shape, dtype)
        start = 0
        for part in parts:
            stop = start + part.shape[axis]
            whole.swapaxes(0, axis)[start:stop] = part.read().swapaxes(0, axis)
            start = stop
        return whole

    def read_rows(start: int, stop: int) -> np.ndarray:
        if axis != 0:
            return concatenate([part.rows(start, stop) for part in parts], axis).read()
        overlaps = []
        offset = 0
        for part in parts:
            first = max(start - offset, 0)
            last = min(stop - offset, part.shape[0])
            if first < last:
                overlaps.append(part.rows(first, last).astype(dtype))
            offset += part.shape[0]
        return concatenate(overlaps).read()

    has_rows = all(part.read_rows for part in parts)
    return Tensor(tuple(shape), dtype, read, read_rows if has_rows else None)


def stack(shape: tuple[int, ...], dtype: np.dtype, read_row: Callable[[int], np.ndarray]) -> Tensor:
    """The tensor whose rows `read_row` gives. Reading it holds one of them at a time beside the result."""

    def read_rows(start: int, stop: int) -> np.ndarray:
        if stop == start + 1:
            return read_row(start).astype(dtype, copy=False)[None]
        rows = np.empty((stop - start, *shape[1:]), dtype)
        for index in range(start, stop):
            rows[index - start] = read_row(index)
        return rows

    return Tensor(shape, dtype, lambda: read_rows(0, shape[0]), read_rows)


def common_dtype(parts: Sequence[Tensor]) -> np.dtype:
    """The dtype that the parts share, or else float32, which holds every supported one."""
    dtypes = {part.dtype for part in parts}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


def read_in_turn[T](tensors: Sequence[Tensor], read: Callable[[Tensor], T]) -> Iterator[T]:
    """`read` of each tensor. While the caller uses one, the next is read, if the two are small."""
    with ThreadPoolExecutor(1) as reader:
        pending: deque[Future[T]] = deque()
        for tensor, following in zip(tensors, [*tensors[1:], None], strict=False):
            if not pending:
                pending.append(reader.submit(read, tensor))
            if following is not None and tensor.nbytes + following.nbytes <= _READ_AHEAD_BYTES:
                pending.append(reader.submit(read, following))
            yield pending.popleft().result()


def _then[**P](read: Callable[P, np.ndarray], fn: Callable[[np.ndarray], np.ndarray]) -> Callable[P, np.ndarray]:
    def read_and_apply(*args: P.args, **kwargs: P.kwargs) -> np.ndarray:
        return fn(read(*args, **kwargs))

    return read_and_apply


def _bounds(index: Index, shape: Sequence[int]) -> _Bounds:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _bounding_box(blocks: Sequence[_Bounds]) -> _Bounds:
    box = []
    for dimension in zip(*blocks, strict=True):
        starts, stops = zip(*dimension, strict=True)
        box.append((min(starts), max(stops)))
    return tuple(box)


def _volume(bounds: _Bounds) -> int:
    return math.prod(stop - start for start, stop in bounds)


def _index(bounds: _Bounds) -> Index:
    return tuple(slice(start, stop) for start, stop in bounds)


def _index_within(bounds: _Bounds, box: _Bounds) -> Index:
    """Where a block lies in an array that holds only `box`."""
    corner = [start for start, _ in box]
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(bounds, corner, strict=True))
