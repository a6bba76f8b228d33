"""Normalisation over the last dimension, in float32."""

import jax
import jax.numpy as jnp


def normalize(x: jax.Array, weight: jax.Array | None, bias: jax.Array | None, eps: float) -> jax.Array:
    """RMSNorm of `x`, or with a `bias`, LayerNorm."""
    x = x.astype(jnp.float32)
    if bias is not None:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    if weight is not None:
        x = x * weight
    return x if bias is None else x + bias
