"""AdamW as transformers are usually trained with it."""

import math
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.tree_util import KeyPath

from jaxmp.errors import JaxmpError, real_number, unknown
from jaxmp.kernels.global_norm import clip_by_global_norm
from jaxmp.options.training import DECAYS, OptimizerOptions
from jaxmp.sharding.axes import axes_of, layer_axes
from jaxmp.sharding.placement import Placement
from jaxmp.types import Array, PyTree


@dataclass(frozen=True)
class AdamW(OptimizerOptions):
    """AdamW with global-norm clipping, a schedule, and no weight decay on norms and biases.

    The rate rises from 0 over `warmup`, a number of steps or, below 1, a share of them. It then stays
    "constant", or falls by a "linear" or "cosine" `decay` to `final_ratio` of its peak. A `clip` of 0 is none.
    """

    def __post_init__(self) -> None:
        for name in ("learning_rate", "warmup", "weight_decay", "clip", "eps"):
            real_number(name, getattr(self, name))
        real_number("final_ratio", self.final_ratio, most=1)
        if self.decay not in DECAYS:
            raise unknown("decay", self.decay, DECAYS)
        if self.warmup > 1 and self.warmup % 1:
            raise JaxmpError(f"warmup must be a whole number of steps, or a share below 1, not {self.warmup}.")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise JaxmpError(f"betas must be two numbers, such as (0.9, 0.95), not {self.betas!r}.")
        for beta in self.betas:
            real_number("Each of betas", beta, most=1 - 1e-7)

    def rate(self, done: float | np.number | Array, steps: int) -> Any:
        """The learning rate after `done` of `steps` updates: a number for a number, and an array for an array."""
        xp: ModuleType = jnp if isinstance(done, jax.Array) else np
        warmup = self._warmup_steps(steps)
        progress = xp.clip((done - warmup) / max(steps - warmup, 1), 0, 1)
        if self.decay == "linear":
            remaining = 1 - progress
        elif self.decay == "cosine":
            remaining = (1 + xp.cos(math.pi * progress)) / 2
        else:
            remaining = 1
        falling = self.final_ratio + (1 - self.final_ratio) * remaining
        return self.learning_rate * xp.where(done < warmup, done / max(warmup, 1), falling)

    def build(self, steps: int) -> optax.GradientTransformation:
        """The Optax optimiser for a run of `steps` steps."""
        return self._build_for(Placement(), steps)

    def _build_for(self, placement: Placement, steps: int) -> optax.GradientTransformation:
        clipping = clip_by_global_norm(self.clip, placement) if self.clip else optax.identity()
        schedule = partial(self.rate, steps=steps)
        b1, b2 = self.betas
        adamw = optax.adamw(schedule, b1, b2, self.eps, weight_decay=self.weight_decay, mask=_decay_mask)
        return optax.chain(clipping, adamw)

    def _warmup_steps(self, steps: int) -> float:
        if self.warmup >= 1:
            return self.warmup
        return math.ceil(round(self.warmup * steps, 6))  # a float's last bit must not add a step


def _decay_mask(params: PyTree) -> PyTree:
    """True for the weights that decay: those with two or more axes in each layer, unless they are biases.

    Only its name marks a bias, as in PyTorch. Its axes cannot: an attention bias is [heads, head_dim], T5's position
    bias is a table like an embedding's, and Flax's own layers have no named axes at all.
    """

    def mask(path: KeyPath, node: object) -> PyTree:
        is_bias = jax.tree_util.keystr(path[-1:], simple=True).endswith("bias")

        def decays(array: jax.Array) -> bool:
            is_matrix = len(layer_axes(axes_of(node, array.ndim))) > 1
            return is_matrix and not is_bias

        return jax.tree.map(decays, node)

    return jax.tree.map_with_path(mask, params, is_leaf=lambda node: isinstance(node, nnx.Variable))
