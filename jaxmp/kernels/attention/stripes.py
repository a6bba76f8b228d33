"""Sharing the queries between the `context` devices when the heads cannot be shared.

The queries are cut into blocks, which are dealt to the devices in turn. So each device gets a *stripe* of early and
late blocks, and under a causal mask they all have the same work. Each needs all of the layer's keys and values.
"""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import pad_to


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Stripes:
    """`count` stripes of `length` queries in all, in blocks of `rows`.

    numbers: those of the stripes at hand, whose queries lie end to end. Inside one stripe's work it is a scalar.
    """

    numbers: jax.Array
    count: int = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    length: int = field(metadata={"static": True})

    @property
    def blocks(self) -> int:
        """Of each stripe."""
        return math.ceil(self.length / (self.count * self.rows))

    def first_query(self, block: jax.Array | int) -> jax.Array:
        """The index in the whole sequence at which a block of the stripe starts."""
        return (block * self.count + self.numbers.reshape(())) * self.rows

    def count_below(self, lengths: jax.Array) -> jax.Array:
        """How many of the stripe's queries come before each of these indices of the whole sequence."""
        starts = self.first_query(jnp.arange(self.blocks))
        return (lengths[:, None] - starts).clip(0, self.rows).sum(1)

    def deal(self, x: jax.Array) -> jax.Array:
        """`x` [batch, seq, ...], padded and reordered so that each stripe's tokens are together."""
        x = pad_to(x, 1, self.blocks * self.count * self.rows)
        return _swap_blocks(x, self.blocks, self.count)

    def collect(self, x: jax.Array) -> jax.Array:
        """The opposite of `deal`."""
        return _swap_blocks(x, self.count, self.blocks)[:, : self.length]


def _swap_blocks(x: jax.Array, outer: int, inner: int) -> jax.Array:
    return jnp.swapaxes(x.reshape(len(x), outer, inner, -1, *x.shape[2:]), 1, 2).reshape(x.shape)
