"""What takes the place of cuDNN's attention in a program for GPUs that are not there: compiling it needs a driver.

It reads, keeps and writes arrays of the same shapes as cuDNN does, so memory and collectives are those of the real
step, but for cuDNN's own workspace. Its numbers mean nothing, and it is never run.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxmp.kernels.checkpoint_names import ATTENDED
from jaxmp.types import PyTree

STAND_IN_SCOPE = "cudnn_stand_in"  # the named scope of the instructions that replace cuDNN's call

_Inputs = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]  # queries, keys, values and bias
_Saved = tuple[_Inputs, jax.Array, jax.Array]  # the inputs, the result and each query's log-sum-exp


def stand_in(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    **_options: object,
) -> jax.Array:
    if mask is not None:  # JAX hands cuDNN a mask as a bias
        bias = jnp.where(mask, 0 if bias is None else bias, -jnp.inf).astype(queries.dtype)
    return _kernel((queries, keys, values, bias))


@jax.custom_vjp
def _kernel(inputs: _Inputs) -> jax.Array:
    result, _ = _forward(inputs)
    return result


def _forward(inputs: _Inputs) -> tuple[jax.Array, _Saved]:
    queries = inputs[0]
    outputs = _opaque(inputs, like=(queries, queries[..., 0].astype(jnp.float32)))
    result, log_sum_exp = (checkpoint_name(x, ATTENDED) for x in outputs)
    return result, (inputs, result, log_sum_exp)


def _backward(saved: _Saved, gradient: jax.Array) -> tuple[_Inputs]:
    inputs, _, _ = saved
    return (_opaque((gradient, saved), like=inputs),)


_kernel.defvjp(_forward, _backward)


@jax.named_scope(STAND_IN_SCOPE)
def _opaque(inputs: PyTree, like: PyTree) -> PyTree:
    """New arrays shaped `like` that need all of `inputs` in memory, as the results of a library's call do."""
    arrays = jax.tree.leaves(jax.lax.optimization_barrier(inputs))
    # XLA cannot know this index, so it can drop no part of any input.
    index = arrays[0].ravel()[0].astype(jnp.int32)
    sample = sum(x.ravel()[index].astype(jnp.float32) for x in arrays)
    return jax.lax.optimization_barrier(jax.tree.map(lambda x: (x + sample).astype(x.dtype), like))
