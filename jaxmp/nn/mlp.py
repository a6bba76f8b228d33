"""The feed-forward layer, plain or gated."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import unknown
from jaxmp.kernels.devices import get_compute_capability
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.linear import DEFAULT_INIT, Joining, Linear, apply_each, apply_jointly, is_worth_joining, leading_axes
from jaxmp.nn.params import Initializer, constrain
from jaxmp.nn.remat import apply_recomputed
from jaxmp.nn.setup import execution_of, placement_of

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_GATE_AND_UP = Joining(jnp.stack, (None, "mlp"), partial(jnp.unstack, axis=-2))


class MLP(nnx.Module):
    """down(activation(up(x))), or down(activation(gate(x)) * up(x)) if `gated`.

    `dropout` applies before `down` and `output_dropout` after it.
    """

    def __init__(
        self,
        size: int,
        mlp_size: int,
        *,
        activation: Activation = "gelu",
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        init: Initializer = DEFAULT_INIT,
        output_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise unknown("activation", activation, ACTIVATIONS)
        self.activation = activation
        embed = {"embed": size}
        mlp = {"mlp": mlp_size}
        self.gate = Linear(embed, mlp, bias=bias, init=init, rngs=rngs) if gated else None
        self.up = Linear(embed, mlp, bias=bias, init=init, rngs=rngs)
        self.down = Linear(mlp, embed, bias=bias, init=output_init or init, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.output_dropout = Dropout(output_dropout, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        execution = execution_of(self)

        def activate(gate: jax.Array, up: jax.Array | int = 1) -> jax.Array:
            return (ACTIVATIONS[self.activation](gate.astype(jnp.float32)) * up).astype(execution.dtype)

        inputs = [self.up(x)] if self.gate is None else self._gate_and_up(x, self.gate)
        # Unrolled or under remat, XLA would write the activation's float32 values to a GPU's memory for its gradient.
        recomputes = execution.unrolled or (execution.remat and get_compute_capability(placement_of(self).device))
        hidden = apply_recomputed(activate, *inputs) if recomputes else activate(*inputs)
        # Otherwise, under sequence parallelism, XLA shards its gradient as the output's and then reshards it.
        hidden = constrain(self, self.dropout(hidden), (*leading_axes(hidden.ndim - 1), "mlp"))
        return self.output_dropout(self.down(hidden))

    def _gate_and_up(self, x: jax.Array, gate: Linear) -> list[jax.Array]:
        linears = gate, self.up
        if is_worth_joining(self, "mlp", linears):
            return apply_jointly(self, x, linears, _GATE_AND_UP)
        return apply_each(self, x, linears)
