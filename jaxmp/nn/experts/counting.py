"""A stand-in for the experts, for counting their FLOPs. Its results mean nothing.

The real products run in loops whose lengths depend on the data, and over tiles that are partly empty.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxmp.kernels.grouped_matmul.groups import Groups
from jaxmp.nn.experts.mlps import GatedMLPs, Product
from jaxmp.sharding.placement import Placement


class _FirstExpert(Product):
    def __call__(self, x: jax.Array, groups: Groups) -> jax.Array:
        y = x @ self.weight.values[0].T
        if self.update is None:
            return y
        return y + x @ self.update.a.values[0].T @ self.update.b.values[0].T


def with_the_same_flops(mlps: GatedMLPs, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Each token of `x` [batch, seq, size] through the first expert, once for each of its routing `weights`."""
    mlps = replace(mlps, gate=_FirstExpert(*mlps.gate), up=_FirstExpert(*mlps.up), down=_FirstExpert(*mlps.down))
    rows = jnp.repeat(x.reshape(-1, x.shape[-1]), weights.shape[-1], axis=0)
    one_group = Groups(jnp.array([len(rows)]), len(rows), Placement())
    return mlps(rows, weights.ravel(), one_group).reshape(*weights.shape, -1).sum(-2)
