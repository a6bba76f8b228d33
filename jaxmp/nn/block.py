"""The pre-norm transformer block."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxmp.kernels.attention.mask import Mask
from jaxmp.nn.attention.layer import Attention
from jaxmp.nn.experts.layer import MixtureOfExperts
from jaxmp.nn.mlp import MLP
from jaxmp.nn.norm import LayerNorm, RMSNorm, start_branch

FeedForward = MLP | MixtureOfExperts


class Block(nnx.Module):
    """Attention and an MLP, each behind a norm made by `norm()` and inside a residual connection."""

    def __init__(self, attention: Attention, mlp: FeedForward, norm: Callable[[], LayerNorm | RMSNorm]) -> None:
        self.attention_norm = norm()
        self.attention = attention
        self.mlp_norm = norm()
        self.mlp = mlp

    def __call__(self, x: jax.Array, **context: Any) -> jax.Array:
        """`context` goes to the attention: its mask, rotation, bias and cache."""
        x, normalized = start_branch(self.attention_norm, x)
        x, normalized = start_branch(self.mlp_norm, x + self.attention(normalized, **context))
        return x + self._feed_forward(normalized, context.get("mask"))

    def _feed_forward(self, x: jax.Array, mask: Mask | None) -> jax.Array:
        return self.mlp(x, mask) if isinstance(self.mlp, MixtureOfExperts) else self.mlp(x)
