"""Padding, gathering and segment boundaries, as attention, packing, the experts and the loss need them."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.sharding.tracing import is_traced
from jaxmp.types import Array, PyTree


def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def pad_to(x: jax.Array, axis: int, size: int, before: int = 0, fill: int = 0) -> jax.Array:
    """`x` padded with `fill` to `size` entries along `axis`, of which `before` go in front."""
    after = size - before - x.shape[axis]
    if not before and not after:
        return x
    padding = [(0, 0)] * x.ndim
    padding[axis] = before, after
    return jnp.pad(x, padding, constant_values=fill)


def namespace(*arrays: PyTree) -> ModuleType:
    """`jax.numpy` if one of the arrays is traced, and otherwise NumPy."""
    return jnp if is_traced(arrays) else np


def running_maximum(x: Array) -> Array:
    """Along each row. On a device, `maximum.accumulate` would be a loop with a kernel launch for every token."""
    if is_traced(x):
        return jax.lax.cummax(jnp.asarray(x), axis=1)
    return np.maximum.accumulate(x, axis=1)


def segment_starts(segments: Array) -> Array:
    """[batch, seq] booleans: where a segment follows another."""
    previous = namespace(segments).concatenate([segments[:, :1], segments[:, :-1]], axis=1)
    return segments != previous


def make_one_hot(indices: Array, size: int) -> jax.Array:
    """Booleans [*indices.shape, size], True at each index. An index outside `range(size)` gives a row of False.

    XLA's GPU compiler turns a sum under the mask `indices == arange(size)` into a gather without batch dimensions.
    That all-gathers sharded indices, and aborts the compiler of JAX 0.12.1. It does not match this form of the mask.
    """
    return (jnp.arange(size) ^ indices[..., None]) == 0


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """`x[b, indices[b]]` for each b. Where the batch is sharded, each device reads only its own rows."""
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(x, indices)


@jax.custom_vjp
def move_rows(x: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    """Each row's tokens at `sources`, and zeros for -1.

    The gradient is the opposite move, by `destinations`, where JAX would use a scatter.
    """
    found = jnp.expand_dims(sources >= 0, range(2, x.ndim))
    return jnp.where(found, take_rows(x, sources), jnp.zeros((), x.dtype))


def _move_forward(
    x: jax.Array, sources: jax.Array, destinations: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return move_rows(x, sources, destinations), (destinations, sources)


def _move_backward(residuals: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, None, None]:
    destinations, sources = residuals
    return move_rows(gradient, destinations, sources), None, None


move_rows.defvjp(_move_forward, _move_backward)
