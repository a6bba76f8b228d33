"""Long sums and maxima, in the form that XLA's CPU backend runs fastest.

For a long reduction it writes all the terms to memory, and then takes them one by one. A short one is vectorised, and
fused with whatever computes its terms. So a CPU gets many short reductions, and then a long one over their results.
"""

from collections.abc import Callable

import jax

from jaxmp.sharding.placement import Placement

Reduction = Callable[[jax.Array, int | tuple[int, ...]], jax.Array]  # such as `jnp.sum`

_SHORT = 16  # terms. With 32, a sum takes five times as long.
_LANES = 16  # the neighbours in memory that are reduced side by side


def reduce_along(placement: Placement, reduction: Reduction, x: jax.Array, dim: int) -> jax.Array:
    """`reduction(x, dim)`."""
    dim %= x.ndim
    if not can_shorten(placement, x, dim):
        return reduction(x, dim)
    cut = x.reshape(*x.shape[:dim], -1, _SHORT, _lanes(x, dim), *x.shape[dim + 1 :])
    shortened = jax.lax.optimization_barrier(reduction(cut, dim + 1))  # or XLA would merge the two
    return reduction(shortened, (dim, dim + 1))


def can_shorten(placement: Placement, x: jax.Array, dim: int) -> bool:
    """Whether it is a CPU's array, and no short reduction along `dim` would cross devices, however it is sharded."""
    if not placement.is_on_cpu or placement.mesh is None or x.size == 0:
        return False
    return x.shape[dim] % (_SHORT * _lanes(x, dim) * placement.mesh.size) == 0


def _lanes(x: jax.Array, dim: int) -> int:
    return _LANES if dim == x.ndim - 1 else 1  # elsewhere the later dimensions serve
