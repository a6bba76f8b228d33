"""Attention layers that have weights of the same shapes, but see less far or have no rotary positions.

Such layers share one stacked module and one trace, and each looks up its own variant as it runs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp.kernels.attention.window import Reach
from jaxmp.sharding.tracing import is_traced

_SHARE = re.compile(r"in_(\d+)_of_(\d+)_layers")


@dataclass(frozen=True)
class Variant:
    reach: Reach | None = None
    rotates: bool = True


@dataclass(frozen=True)
class Variants:
    """Those of the layers that one module stands for. If they differ, `row` is the layer that is running."""

    of_rows: Sequence[Variant]
    row: nnx.Variable | None = None

    @property
    def reaches(self) -> list[Reach | None]:
        """The distinct ones."""
        return list(dict.fromkeys(variant.reach for variant in self.of_rows))

    @property
    def shortest_reach(self) -> Reach | None:
        return min(filter(None, self.reaches), key=lambda reach: reach.size, default=None)

    def select(self, rotated: jax.Array, unrotated: jax.Array) -> jax.Array:
        """The one that the running layer uses."""
        rotates = [variant.rotates for variant in self.of_rows]
        if all(rotates):
            return rotated
        if not any(rotates):
            return unrotated
        return jnp.where(self._own(rotates), rotated, unrotated)

    def switch(self, attend: Callable[[Reach | None], jax.Array]) -> jax.Array:
        """`attend(reach)` for the running layer. Each distinct reach is compiled once, and only one of them runs."""
        reaches = self.reaches
        if len(reaches) == 1:
            return attend(reaches[0])
        branches = [reaches.index(variant.reach) for variant in self.of_rows]
        own = self._own(branches)
        if not is_traced(own):
            return attend(reaches[int(own)])

        def branch(index: int) -> jax.Array:
            with jax.named_scope(f"in_{branches.count(index)}_of_{len(branches)}_layers"):
                return attend(reaches[index])

        return jax.lax.switch(own, [partial(branch, index) for index in range(len(reaches))])

    def _own(self, of_rows: Sequence[int]) -> jax.Array:
        assert self.row is not None
        return jnp.asarray(np.array(of_rows))[self.row.get_value()]


def share_of_layers(scopes: str) -> Fraction:
    """The share of a stack's layers that run an operation with these named scopes."""
    found = _SHARE.search(scopes)
    return Fraction(int(found[1]), int(found[2])) if found else Fraction(1)
