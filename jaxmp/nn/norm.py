"""Normalisation over the last dimension, always in float32."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.kernels.norm.api import try_fused_norm
from jaxmp.kernels.norm.reference import normalize
from jaxmp.nn.params import param, read
from jaxmp.nn.setup import execution_of, placement_of


class RMSNorm(nnx.Module):
    """x / sqrt(mean(x^2) + eps) * weight."""

    def __init__(self, size: int, *, eps: float = 1e-6, rngs: nnx.Rngs) -> None:
        self.weight = param({"embed": size}, nnx.initializers.ones, rngs=rngs)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, *_read_parameters(self), self.eps).astype(execution_of(self).dtype)


class HeadNorm(RMSNorm):
    """An `RMSNorm` over each head's channels, with one weight for all heads."""

    def __init__(self, head_dim: int, *, eps: float, rngs: nnx.Rngs) -> None:
        self.weight = param({"head_dim": head_dim}, nnx.initializers.ones, rngs=rngs)
        self.eps = eps


class LayerNorm(nnx.Module):
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""

    def __init__(self, size: int, *, eps: float = 1e-5, rngs: nnx.Rngs) -> None:
        self.weight = param({"embed": size}, nnx.initializers.ones, rngs=rngs)
        self.bias = param({"embed": size}, nnx.initializers.zeros, rngs=rngs)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(x, *_read_parameters(self), self.eps).astype(execution_of(self).dtype)


def weightless_norm(x: jax.Array, eps: float) -> jax.Array:
    """x / sqrt(mean(x^2) + eps), in the dtype of `x`."""
    return normalize(x, None, None, eps).astype(x.dtype)


def start_branch(norm: RMSNorm | LayerNorm, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` and `norm(x)`. If the residual connection takes this `x`, one GPU kernel computes the gradient of both."""
    if type(norm) not in (RMSNorm, LayerNorm):  # a user's own may compute anything
        return x, norm(x)
    execution = execution_of(norm)
    is_16_bit = x.dtype == execution.dtype and x.dtype.itemsize == 2
    results = None
    if execution.unrolled and is_16_bit:
        results = try_fused_norm(placement_of(norm), x, *_read_parameters(norm), norm.eps)
    return results or (x, norm(x))


def _read_parameters(norm: RMSNorm | LayerNorm) -> tuple[jax.Array, jax.Array | None]:
    bias = read(norm, norm.bias, jnp.float32) if isinstance(norm, LayerNorm) else None
    return read(norm, norm.weight, jnp.float32), bias
