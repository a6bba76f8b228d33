"""The router, which chooses each token's experts. It computes in float32, whatever the model's dtype."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmp.errors import JaxmpError, real_number, unknown, whole_number
from jaxmp.kernels.array_ops import make_one_hot
from jaxmp.kernels.checkpoint_names import PRODUCT
from jaxmp.kernels.matmul.api import matmul_precision
from jaxmp.nn.params import Initializer, constrain, param, read
from jaxmp.sharding.axes import ROUTER_LOGITS

Scores = Literal["softmax", "sigmoid"]
_EXPERTS_THAT_SCORE_A_GROUP = 2


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits become experts and their weights. The defaults are Mixtral's."""

    scores: Scores = "softmax"
    normalize: bool = True  # the chosen experts' scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    bias: bool = False  # it is added to the scores for the choice, but not for the weights
    groups: int = 1
    groups_per_token: int = 1  # a token's experts all come from its best groups
    weighs_input: bool = False  # the weight multiplies an expert's input, not its output, as in Llama 4

    def check(self, experts: int, experts_per_token: int) -> None:
        whole_number("The number of experts", experts)
        whole_number("The number of experts per token", experts_per_token)
        whole_number("The number of expert groups", self.groups)
        whole_number("The number of groups per token", self.groups_per_token)
        real_number("The routing scale", self.scale)
        if self.scores not in get_args(Scores):
            raise unknown("kind of routing scores", self.scores, get_args(Scores))
        if experts % self.groups or self.groups_per_token > self.groups:
            raise JaxmpError(
                f"{experts} experts cannot form {self.groups} equal groups, of which a token uses "
                f"{self.groups_per_token}. The groups must divide the experts, and a token can use at most all of them."
            )
        available = experts // self.groups * self.groups_per_token
        if experts_per_token > available:
            raise JaxmpError(
                f"A token cannot use {experts_per_token} experts: it has only {available} to choose from. "
                "Lower the number of experts per token."
            )


class ChoiceBias(nnx.Variable):
    """No parameter: it has no gradient, and neither weight decay nor a 16-bit `param_dtype` may change it."""


class Routes(NamedTuple):
    experts: jax.Array  # [batch, seq, experts per token]
    weights: jax.Array  # the same shape
    probabilities: jax.Array  # [batch, seq, experts]: all the scores, divided by their sum


class Router(nnx.Module):
    by_position = False  # for `check`

    def __init__(
        self, size: int, experts: int, experts_per_token: int, routing: Routing, *, init: Initializer, rngs: nnx.Rngs
    ) -> None:
        routing.check(experts, experts_per_token)
        self.experts_per_token = experts_per_token
        self.routing = routing
        self.weight = param({ROUTER_LOGITS: experts, "embed": size}, init, rngs=rngs)
        self.choice_bias = ChoiceBias(jnp.zeros(experts, jnp.float32)) if routing.bias else None

    def __call__(self, x: jax.Array) -> Routes:
        routing = self.routing
        weight = read(self, self.weight, jnp.float32)
        logits = jnp.einsum("bsd,ed->bse", x.astype(jnp.float32), weight, precision=matmul_precision(jnp.float32))
        logits = constrain(self, logits, ("batch", "seq", ROUTER_LOGITS))
        scores = jax.nn.softmax(logits) if routing.scores == "softmax" else jax.nn.sigmoid(logits)

        # The backward pass keeps the choice whenever it keeps the experts' products, whose rows are sorted by it.
        experts = checkpoint_name(self._choose(*jax.lax.stop_gradient((logits, scores))), PRODUCT)
        weights = _pick(scores, experts)
        if routing.normalize:
            weights = _normalized(weights)
        return Routes(experts, weights * routing.scale, _normalized(scores))

    def _choose(self, logits: jax.Array, scores: jax.Array) -> jax.Array:
        routing = self.routing
        if self.by_position:
            logits = scores = jnp.broadcast_to(_scores_by_position(*scores.shape[-2:]), scores.shape)
        uses_all_groups = routing.groups_per_token == routing.groups
        if self.choice_bias is None and uses_all_groups:
            return _largest(logits, self.experts_per_token)  # scores may round to equal values
        if self.choice_bias is not None:
            scores = scores + read(self, self.choice_bias, jnp.float32)
        if not uses_all_groups:
            scores = _in_best_groups(scores, routing.groups, routing.groups_per_token)
        return _largest(scores, self.experts_per_token)


def _scores_by_position(length: int, experts: int) -> np.ndarray:
    """Fixed random scores. They favour the first experts, because an even load would need only one round."""
    scores = np.random.default_rng(0).random((length, experts)) + np.linspace(0.5, 0, experts)
    return scores.astype(np.float32)


def _in_best_groups(scores: jax.Array, groups: int, kept: int) -> jax.Array:
    """`scores`, with -inf outside each token's `kept` best groups."""
    grouped = scores.reshape(*scores.shape[:-1], groups, -1)
    best_members = _largest(grouped, min(_EXPERTS_THAT_SCORE_A_GROUP, grouped.shape[-1]))
    best_groups = _largest(_pick(grouped, best_members).sum(-1), kept)
    is_kept = (best_groups[..., None] == jnp.arange(groups)).any(-2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


def _largest(values: jax.Array, count: int) -> jax.Array:
    """The indices of the largest values along the last axis. `lax.top_k` would all-gather a sharded batch."""
    indices = []
    for _ in range(count):
        indices.append(values.argmax(-1))
        values = jnp.where(jnp.arange(values.shape[-1]) == indices[-1][..., None], -jnp.inf, values)
    return jnp.stack(indices, axis=-1)


def _pick(values: jax.Array, indices: jax.Array) -> jax.Array:
    """`take_along_axis` on the last axis, as a comparison, whose gradient needs no scatter."""
    is_picked = make_one_hot(indices, values.shape[-1])
    return jnp.where(is_picked, values[..., None, :], 0).sum(-1)


def _normalized(scores: jax.Array) -> jax.Array:
    return scores / (scores.sum(-1, keepdims=True) + 1e-20)  # every sigmoid may be 0
