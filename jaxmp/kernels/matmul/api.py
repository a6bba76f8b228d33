"""Matmuls at the precision that their dtype names."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def matmul_precision(dtype: DTypeLike) -> jax.lax.Precision | None:
    """float32 means float32, as in PyTorch. JAX would use TF32 on a GPU; a user's own setting still wins."""
    if dtype == jnp.float32 and jax.config.values["jax_default_matmul_precision"] is None:
        return jax.lax.Precision.HIGHEST
    return None


def matmul(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`x @ weight.T`, as `dtype` if given."""
    return jnp.tensordot(x, weight, (1, 1), precision=matmul_precision(x.dtype), preferred_element_type=dtype)


def sum_over_tokens(gradient: jax.Array, x: jax.Array) -> jax.Array:
    """A weight's gradient for each shard or expert, in float32, from two arrays [those, tokens, features]."""
    precision = matmul_precision(x.dtype)
    return jnp.einsum("sto,sti->soi", gradient, x, precision=precision, preferred_element_type=jnp.float32)
