"""`top_k` over a sharded axis, without an all-gather of it."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxmp.sharding.placement import Placement


def top_k(placement: Placement, x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The `k` largest entries of `x` [batch, lanes, vocab] and their ids, the lowest id first among equals.

    `lax.top_k` would all-gather whole rows, so each device offers the best of its own shard.
    """
    if placement.single_device:
        values, ids = jax.lax.top_k(x, k)
        return values, ids

    placement = placement.apart_from_batch("vocab")
    batch_axes = placement.mesh_axes("batch") or None
    vocab_axes = placement.mesh_axes("vocab") or None
    rows, _, vocab = x.shape
    shard_width = math.ceil(vocab / placement.ways("vocab"))
    # XLA stores an uneven sharding with this same padding, so nothing moves.
    padding = [(0, -rows % placement.ways("batch")), (0, 0), (0, -vocab % placement.ways("vocab"))]
    x = jnp.pad(x, padding, constant_values=-jnp.inf)

    def best_of_all(shard: jax.Array) -> tuple[jax.Array, jax.Array]:
        values, ids = jax.lax.top_k(shard, min(k, shard_width))
        if vocab_axes is not None:
            ids += jax.lax.axis_index(vocab_axes) * shard_width
            values, ids = jax.lax.all_gather((values, ids), vocab_axes, axis=2, tiled=True)
        values, best = jax.lax.top_k(values, k)
        return values, jnp.take_along_axis(ids, best, axis=-1)

    values, ids = jax.shard_map(
        best_of_all,
        mesh=placement.mesh,
        in_specs=PartitionSpec(batch_axes, None, vocab_axes),
        out_specs=PartitionSpec(batch_axes),
        check_vma=False,
    )(x)
    return values[:rows], ids[:rows]
