"""The global norm of the gradients, and clipping by it. XLA computes it once for both."""

import jax
import jax.numpy as jnp
import optax

from jaxmp.kernels.reductions import can_shorten, reduce_along
from jaxmp.sharding.placement import Placement
from jaxmp.types import PyTree

_LEAST_SHORTENED = 2**14  # elements. A smaller array is summed in microseconds, and keeps Optax's rounding.


def global_norm(gradients: PyTree, placement: Placement) -> jax.Array:
    return jnp.sqrt(sum(_sum_of_squares(g.astype(jnp.float32), placement) for g in jax.tree.leaves(gradients)))


def clip_by_global_norm(limit: float, placement: Placement) -> optax.GradientTransformation:
    """Optax's, with the same empty state, but by `global_norm`."""

    def clip(gradients: PyTree, _: PyTree) -> PyTree:
        norm = global_norm(gradients, placement)
        return jax.tree.map(lambda g: jnp.where(norm < limit, g, g / norm.astype(g.dtype) * limit), gradients)

    return optax.stateless(clip) if placement.is_on_cpu else optax.clip_by_global_norm(limit)


def _sum_of_squares(x: jax.Array, placement: Placement) -> jax.Array:
    squares = jnp.square(x)
    if x.size < _LEAST_SHORTENED:
        return squares.sum()
    for dim in range(x.ndim):
        if can_shorten(placement, x, dim):
            return reduce_along(placement, jnp.sum, squares, dim).sum()
    return squares.sum()
