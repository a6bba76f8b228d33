"""The length of each token's own sequence, on which dynamic rotary scaling depends."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import segment_starts, take_rows
from jaxmp.nn.arrangement import packing_of
from jaxmp.nn.inputs import Inputs


def sequence_lengths(inputs: Inputs) -> jax.Array:
    """[batch, seq]: the highest position in each token's row or document, plus one.

    Neither padding nor the other rows and documents count, so the way in which examples are batched does not either.
    """
    mask = inputs.mask
    packing = packing_of(mask)
    positions = jnp.asarray(inputs.positions)
    if packing is not None:
        positions = packing.unpack(positions)
    if mask.keys is not None:
        positions = jnp.where(mask.keys, positions, 0)

    if mask.segments is None:
        highest = jnp.broadcast_to(positions.max(1, keepdims=True), positions.shape)
    else:
        documents = jnp.cumsum(segment_starts(mask.segments), 1)  # numbered from 0 in each row
        by_document = jax.vmap(partial(jax.ops.segment_max, num_segments=positions.shape[1]))(positions, documents)
        highest = take_rows(by_document, documents)
    return highest + 1 if packing is None else packing.pack(highest + 1)
