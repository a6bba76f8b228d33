"""What this process writes of each tensor: the shards of which its devices hold the first replica."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxmp.checkpoint.weights import Slot, layer_of, slots
from jaxmp.sharding.hosts import Hosts
from jaxmp.tensor import Index, Tensor
from jaxmp.types import Array, PyTree


class Piece(NamedTuple):
    """One block of a tensor."""

    where: Index
    read: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Share:
    """This process's part of a tensor that is cut into blocks of the shape `block`, or less at its ends."""

    shape: tuple[int, ...]
    dtype: np.dtype
    block: tuple[int, ...]
    pieces: list[Piece]
    holds_experts: bool = False  # along its first axis
    source: Tensor | None = None  # the whole tensor, if that is its one piece

    @classmethod
    def whole(cls, tensor: Tensor, *, holds_experts: bool = False) -> "Share":
        if not (holds_experts and tensor.moves_in_slabs):
            return cls(tensor.shape, tensor.dtype, tensor.shape, [Piece((), tensor.read)], holds_experts, tensor)
        slabs = tensor.slabs()
        block = slabs[0].shape
        pieces = [Piece((slice(n * block[0], (n + 1) * block[0]),), slab.read) for n, slab in enumerate(slabs)]
        return cls(tensor.shape, tensor.dtype, block, pieces, holds_experts)

    @property
    def nbytes(self) -> int:
        """Of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block) * self.dtype.itemsize

    @property
    def is_whole(self) -> bool:
        """Whether this process has all of the blocks."""
        grid = [math.ceil(size / side) for size, side in zip(self.shape, self.block, strict=True)]
        return len(self.pieces) == math.prod(grid)

    def pieces_to_write(self, chunk: Sequence[int]) -> list[Piece]:
        """For an array with chunks of this shape.

        Those of a whole tensor are its rows in order, as its checksum needs. Other blocks are joined for that.
        """
        if not self.is_whole:
            return self.pieces
        if self.source is not None and (strips := self.source.strip_bounds(chunk)):
            return [Piece((slice(start, stop),), self.source.rows(start, stop).read) for start, stop in strips]
        if self.holds_experts and len(self.pieces) > 1 and self.block[1:] == self.shape[1:]:
            return sorted(self.pieces, key=lambda piece: piece.where[0].start)
        return [Piece((), self._read_whole)]

    def _read_whole(self) -> np.ndarray:
        if len(self.pieces) == 1:
            return self.pieces[0].read()
        whole = np.empty(self.shape, self.dtype)
        for index, read in self.pieces:
            whole[index] = read()
        return whole


class _Shards(NamedTuple):
    """The shards of one array that this process writes."""

    shape: tuple[int, ...]  # of each
    indices: list[Index]
    data: list[Array]


def shares_of(
    source: PyTree, hosts: Hosts, group: str | None = None, *, copy: bool, wait: bool = True
) -> dict[str, Share]:
    """The arrays of a model or tree, by checkpoint path.

    With `copy` they are copied to the host now, so training may overwrite them before they are written.
    Without `wait` the copies are only started, and the arrays must stay as they are until they have been read.
    """
    found = [(slot, _own_shards(slot, hosts)) for slot in slots(source, group) if slot.value.size]
    if copy:
        for _, shards in found:
            _start_copying(shards)
    read = _read_on_host if copy else _read
    shares = {}
    for slot, shards in found:
        data = [_host_copy(array) for array in shards.data] if copy and wait else shards.data
        stored = slot.stored
        block = tuple(map(min, slot.per_layer(shards.shape), stored.shape))
        for row, path in zip(slot.rows, slot.paths, strict=True):
            found_pieces = (
                _piece(slot, row, index, array, read) for index, array in zip(shards.indices, data, strict=True)
            )
            pieces = [piece for piece in found_pieces if piece is not None]
            shares[path] = Share(stored.shape, np.dtype(stored.dtype), block, pieces, slot.holds_experts)
    return shares


def _piece(
    slot: Slot, row: int, index: Index, shard: Array, read: Callable[[Array, int | None], np.ndarray]
) -> Piece | None:
    """What the shard at `index` holds of the tensor in `row`, without padding. It may hold nothing."""
    own_row = None
    if slot.stacked:
        held_rows = range(slot.value.shape[0])[index[0] if index else slice(None)]
        if row not in held_rows:
            return None
        own_row = row - held_rows.start
    if slot.padded is None:
        return Piece(slot.per_layer(index), partial(read, shard, own_row))

    shape = slot.stored.shape
    held = [
        range(size)[part] for size, part in zip(shape, slot.per_layer(index) or [slice(None)] * len(shape), strict=True)
    ]
    if not all(held):
        return None
    corner = tuple(slice(len(part)) for part in held)
    return Piece(tuple(slice(part.start, part.stop) for part in held), lambda: read(shard, own_row)[corner])


def _own_shards(slot: Slot, hosts: Hosts) -> _Shards:
    value = slot.data
    if not isinstance(value, jax.Array) or (len(hosts) > 1 and value.is_fully_addressable):
        # Every process has all of it, and the first one writes it.
        return _Shards(value.shape, [()], [value]) if hosts.first else _Shards(value.shape, [], [])
    shape = value.sharding.shard_shape(value.shape)
    shards = [shard for shard in value.addressable_shards if shard.replica_id == 0]
    return _Shards(shape, [shard.index for shard in shards], [shard.data for shard in shards])


def _start_copying(shards: _Shards) -> None:
    for array in shards.data:
        if isinstance(array, jax.Array):
            array.copy_to_host_async()


def _host_copy(data: Array) -> Array:
    """On a CPU, `np.asarray` may give a view of the device's buffer, which the next step overwrites."""
    array = np.asarray(data)
    is_copy = array.flags.owndata and array is not data
    return array if is_copy else array.copy()


def _is_in_accelerator_memory(array: jax.Array) -> bool:
    return array.sharding.memory_kind == "device" and all(device.platform != "cpu" for device in array.devices())


def _read(data: Array, layer: int | None) -> np.ndarray:
    if isinstance(data, jax.Array) and _is_in_accelerator_memory(data):
        # Through a new array, because JAX would cache the host's copy for as long as the weight lives.
        return np.asarray(data.copy() if layer is None else layer_of(data, layer))
    return _read_on_host(data, layer)


def _read_on_host(data: Array, layer: int | None) -> np.ndarray:
    return np.asarray(data) if layer is None else np.asarray(data)[layer]
