"""The mixture-of-experts layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import JaxmpError, real_number
from jaxmp.kernels.attention.mask import Mask
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.experts import usage
from jaxmp.nn.experts.counting import with_the_same_flops
from jaxmp.nn.experts.dispatch import dispatch
from jaxmp.nn.experts.exchange import NO_EXPERT
from jaxmp.nn.experts.mlps import Experts, read_experts
from jaxmp.nn.experts.routing import Router, Routes, Routing
from jaxmp.nn.linear import DEFAULT_INIT
from jaxmp.nn.microbatch import current_microbatch
from jaxmp.nn.mlp import MLP, Activation
from jaxmp.nn.packing import current_packing
from jaxmp.nn.params import Initializer, constrain
from jaxmp.nn.setup import execution_of, placement_of

_DEFAULT_ROUTING = Routing()


class MixtureOfExperts(nnx.Module):
    """`experts` gated MLPs, of which a router chooses `experts_per_token` for each token. It can replace an `MLP`.

    No token is dropped, and each pays for its own experts only. `shared_size` adds an MLP of that width that every
    token uses. `balance_loss` is the coefficient of the load-balancing loss, which `lm_loss` and `train_step` add.
    """

    _is_only_counted = False
    _reports_usage = True

    def __init__(
        self,
        size: int,
        mlp_size: int,
        *,
        experts: int,
        experts_per_token: int = 2,
        routing: Routing = _DEFAULT_ROUTING,
        shared_size: int | None = None,
        activation: Activation = "silu",
        balance_loss: float = 0.0,
        output_dropout: float = 0.0,
        init: Initializer = DEFAULT_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        self.balance_loss = real_number("balance_loss", balance_loss)
        self.router = Router(size, experts, experts_per_token, routing, init=init, rngs=rngs)
        self.experts = Experts(experts, size, mlp_size, activation=activation, init=init, rngs=rngs)
        self.shared: MLP | None = nnx.data(None)
        if shared_size:
            self.shared = MLP(size, shared_size, activation=activation, gated=True, bias=False, init=init, rngs=rngs)
        self.output_dropout = Dropout(output_dropout, rngs=rngs)

    def __call__(self, x: jax.Array, mask: Mask | None = None) -> jax.Array:
        """`x` is [batch, seq, size]. The padding of `mask` counts neither in the load nor in the balance loss."""
        size = self.router.weight.shape[-1]
        if x.ndim != 3 or x.shape[-1] != size:
            raise JaxmpError(f"This MixtureOfExperts takes arrays [batch, seq, {size}], but got {x.shape}.")
        routes = self.router(x)
        if usage.is_recording() and self._reports_usage:
            self._report(routes, _real_tokens(x, mask) & _used_rows(x)[:, None])

        choices = routes.experts
        packing = current_packing()
        if packing is not None:  # the ends of packed rows are all alike, and would crowd the same experts
            choices = jnp.where(packing.to_padded[..., None] >= 0, choices, NO_EXPERT)
        choices = jnp.where(_used_rows(x)[:, None, None], choices, NO_EXPERT)
        mlps = read_experts(self.experts, weighs_input=self.router.routing.weighs_input)
        inputs = x.astype(execution_of(self).dtype)
        if self._is_only_counted:
            y = with_the_same_flops(mlps, inputs, routes.weights)
        else:
            y = dispatch(placement_of(self), mlps, inputs, choices, routes.weights)
        y = constrain(self, y, ("batch", "seq", "embed"))
        if self.shared is not None:
            y = y + self.shared(x)
        return self.output_dropout(y)

    def _report(self, routes: Routes, is_real: jax.Array) -> None:
        experts = routes.probabilities.shape[-1]
        is_chosen = (routes.experts[..., None] == jnp.arange(experts)).any(-2)

        def total(values: jax.Array) -> jax.Array:
            return jnp.where(is_real[..., None], values, 0).sum((0, 1), dtype=jnp.float32)[None]

        tokens = is_real.sum(dtype=jnp.float32)[None]
        kind = usage.Kind(experts, self.balance_loss)
        usage.report(kind, usage.Usage(tokens, total(is_chosen), total(routes.probabilities)))


def sparse_layers(model: nnx.Module) -> list[MixtureOfExperts]:
    """One in a `Stack` stands for all the layers of its group."""
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, MixtureOfExperts)]


def balances_experts(model: nnx.Module) -> bool:
    return any(layer.balance_loss for layer in sparse_layers(model))


def only_count_experts(model: nnx.Module) -> None:
    """Make the traced model's products those of the chosen experts. It spoils the results: give it a copy."""
    for layer in sparse_layers(model):
        layer._is_only_counted = True


def leave_out_of_usage(model: nnx.Module) -> None:
    """Keep a second model's choices out of a step's expert load and balance loss. Give it a copy."""
    for layer in sparse_layers(model):
        layer._reports_usage = False


def route_by_position(model: nnx.Module) -> None:
    """Make a token's experts depend on its position alone, so that no rounding can change them. Give it a copy."""
    for layer in sparse_layers(model):
        layer.router.by_position = True


def _used_rows(x: jax.Array) -> jax.Array:
    """[batch]: False for the rows that only fill a pipeline's microbatch, or its wait."""
    part = current_microbatch()
    if part is None or len(x) % len(part.rows):
        return jnp.ones(len(x), bool)
    return jnp.repeat(part.rows >= 0, len(x) // len(part.rows))


def _real_tokens(x: jax.Array, mask: Mask | None) -> jax.Array:
    """[batch, seq]: the tokens of `x` that are not padding."""
    keys = None if mask is None or mask.keys is None else jnp.asarray(mask.keys, bool)
    packing = current_packing()
    if packing is not None:
        return packing.to_padded >= 0 if keys is None else packing.pack(keys)
    batch, length, _ = x.shape
    return jnp.ones((batch, length), bool) if keys is None else jnp.broadcast_to(keys[:, -length:], (batch, length))
