"""Attention when `context` splits the sequence. A query needs every key, so the devices must trade something.

Where the heads divide, an all-to-all trades the split of the sequence for one of the heads, as in DeepSpeed-Ulysses.
Each device then runs ordinary attention on its own heads. Otherwise, they share the queries in `Stripes`.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from jaxmp.kernels.attention.stripes import Stripes
from jaxmp.kernels.attention.tiling import block_of_stripes
from jaxmp.nn.setup import Setup
from jaxmp.sharding.mesh import CONTEXT
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.tracing import staging

HEADS = ("batch", "seq", "heads", "head_dim")


@dataclass(frozen=True)
class Layouts:
    """The shardings of an array [batch, seq, heads, head_dim] on its way to attention."""

    outside: Placement
    whole_rows: Placement  # no device lacks a token, so tokens can be moved about
    attending: Setup
    stripe_count: int = 1

    @classmethod
    def of(cls, setup: Setup, heads: int) -> "Layouts":
        outside = setup.placement
        shards = outside.sequence_shards
        if shards == 1 or not staging():
            return cls(outside, outside, setup)
        unsplit = outside.with_rules({"seq": None})
        by_heads = _also_over_context(unsplit, "heads")
        if heads % by_heads.ways("heads") == 0:
            return cls(outside, by_heads, replace(setup, placement=by_heads))
        return cls(outside, _also_over_context(unsplit, "head_dim"), setup, stripe_count=shards)

    @property
    def head_ways(self) -> int:
        return self.attending.placement.ways("heads")

    def enter(self, x: jax.Array) -> jax.Array:
        if self.whole_rows is self.outside:
            return x
        return self.whole_rows.constrain(self.outside.constrain(x, HEADS), HEADS)

    def leave(self, x: jax.Array) -> jax.Array:
        return self.outside.constrain(self.whole_rows.constrain(x, HEADS), HEADS)

    def stripes(self, length: int) -> Stripes | None:
        if self.stripe_count == 1:
            return None
        rows = block_of_stripes(self.outside, length, self.stripe_count)
        return Stripes(numbers=jnp.arange(self.stripe_count), count=self.stripe_count, rows=rows, length=length)

    def deal(self, queries: jax.Array, stripes: Stripes) -> jax.Array:
        """From whole rows to a stripe on each device."""
        return self.outside.constrain(self.whole_rows.constrain(stripes.deal(queries), HEADS), HEADS)

    def collect(self, output: jax.Array, stripes: Stripes) -> jax.Array:
        """The opposite of `deal`."""
        return stripes.collect(self.enter(output))


def _also_over_context(placement: Placement, name: str) -> Placement:
    return placement.with_rules({name: list(dict.fromkeys((*placement.rules[name], CONTEXT)))})
