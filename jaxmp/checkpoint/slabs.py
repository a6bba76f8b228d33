"""Loading a weight one device's shard at a time, since an update of the global array would gather what it slices.

That serves layers that lie on different stages, padded weights, and experts too large for the host to hold one layer.
Small arrays go this way too, since it needs no program.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxmp.tensor import Tensor
from jaxmp.types import Device

Block = tuple[tuple[int, ...], np.ndarray]  # its place in a device's shard, and its values


def upload_by_device(
    tensors: Sequence[Tensor], target: jax.ShapeDtypeStruct, rows: Sequence[int] | None, *, in_slabs: bool
) -> jax.Array:
    """The array `target`, from its one tensor, or from one for each of `rows`. All else in it is zero."""
    sharding = target.sharding
    shard_shape = sharding.shard_shape(target.shape)
    shards = {device: jnp.zeros(shard_shape, target.dtype, device=device) for device in sharding.addressable_devices}
    for number, tensor in enumerate(tensors):
        row = None if rows is None else rows[number]
        slabs = [slice(None)]
        if in_slabs:
            step = tensor.slab_rows(dividing=shard_shape[row is not None])
            slabs = [slice(start, start + step) for start in range(0, tensor.shape[0], step)]
        for slab in slabs:
            for device, (offsets, block) in own_blocks(tensor, target.shape, sharding, row, slab).items():
                shards[device] = _set_block(shards[device], jax.device_put(block, device), offsets)
            jax.block_until_ready(list(shards.values()))
    return jax.make_array_from_single_device_arrays(target.shape, sharding, list(shards.values()))


def upload_at_once(tensors: Sequence[Tensor], target: jax.ShapeDtypeStruct, rows: Sequence[int] | None) -> jax.Array:
    """As `upload_by_device`, but the shards are put together on the host, so nothing is compiled."""
    sharding = target.sharding
    shard_shape = sharding.shard_shape(target.shape)
    shards = {device: np.zeros(shard_shape, target.dtype) for device in sharding.addressable_devices}
    for number, tensor in enumerate(tensors):
        row = None if rows is None else rows[number]
        for device, (offsets, block) in own_blocks(tensor, target.shape, sharding, row).items():
            sizes = block.shape if row is None else (1, *block.shape)
            place = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
            shards[device][place] = block
    uploaded = jax.device_put(list(shards.values()), list(shards))
    return jax.make_array_from_single_device_arrays(target.shape, sharding, uploaded)


def own_blocks(
    tensor: Tensor, shape: tuple[int, ...], sharding: Sharding, row: int | None, slab: slice = slice(None)
) -> dict[Device, Block]:
    """Read the parts of `tensor[slab]` that this process's devices hold, if it is the `row` of an array of `shape`."""
    present = [range(size) for size in tensor.shape]
    present[:1] = [indices[slab] for indices in present[:1]]
    if row is not None:
        present.insert(0, range(row, row + 1))

    offsets = {}
    wanted = []
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        held = [range(size)[part] for size, part in zip(shape, index or (), strict=True)]
        overlap = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, present, strict=False)]
        if all(part.start < part.stop for part in overlap):
            offsets[device] = tuple(part.start - own.start for part, own in zip(overlap, held, strict=True))
            whole = [slice(None)] * (len(present) - len(overlap))  # the words of a random key
            wanted.append((*overlap[row is not None :], *whole))
    blocks = tensor.blocks(wanted) if wanted else []
    return {device: (offsets[device], block) for device, block in zip(offsets, blocks, strict=True)}


@partial(jax.jit, donate_argnums=0)
def _set_block(shard: jax.Array, block: jax.Array, offsets: tuple[int, ...]) -> jax.Array:
    block = jnp.expand_dims(block.astype(shard.dtype), range(shard.ndim - block.ndim))
    return jax.lax.dynamic_update_slice(shard, block, offsets)
