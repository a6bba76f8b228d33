"""The experts' gated MLPs: their weights, and what they compute on rows that are sorted by expert."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import unknown
from jaxmp.kernels.grouped_matmul.api import decoding_matmul, grouped_matmul
from jaxmp.kernels.grouped_matmul.groups import Groups, InStack
from jaxmp.nn.mlp import ACTIVATIONS, Activation
from jaxmp.nn.params import Dims, Initializer, named_sizes, param, read, true_value
from jaxmp.nn.quantized import scales_of
from jaxmp.sharding.axes import EXPERTS, Axes, axes_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrices:
    """A weight [experts, outputs, inputs] as a computation reads it, with the axes that say how to shard it.

    With a `layer`, the `values` are those of a whole stack, of which only that layer's are meant. They may then be
    codes, with `scales`.
    """

    values: jax.Array
    axes: Axes = field(metadata={"static": True})
    layer: jax.Array | None = None
    scales: "Matrices | None" = None

    @classmethod
    def in_stack(cls, weight: nnx.Variable, layer: jax.Array, scales: "Matrices | None" = None) -> "Matrices":
        return cls(true_value(weight), axes_of(weight, weight.ndim), layer, scales)

    @classmethod
    def read(cls, module: nnx.Module, weight: nnx.Param) -> "Matrices":
        values = read(module, weight)
        return cls(values, axes_of(weight, values.ndim))

    @property
    def place(self) -> InStack | None:
        return None if self.layer is None else InStack(self.values, self.layer)


class LowRank(NamedTuple):
    """An adapter's update of each expert's matrix: `b @ a`."""

    a: Matrices
    b: Matrices


class _LowRankAdapter(Protocol):
    def factors(self) -> LowRank: ...


class Product(NamedTuple):
    """An `ExpertLinear` as plain arrays, which `shard_map` can take."""

    weight: Matrices
    update: LowRank | None
    origin: Matrices | None = None  # the stack that `weight` is a slice of

    def __call__(self, x: jax.Array, groups: Groups) -> jax.Array:
        if self.weight.place is None:
            origin = None if self.origin is None else self.origin.place
            y = grouped_matmul(x, self.weight.values, groups, origin)
        else:
            scales = None if self.weight.scales is None else self.weight.scales.place
            y = decoding_matmul(x, self.weight.place, scales, groups)
        if self.update is None:
            return y
        low_rank = grouped_matmul(x, self.update.a.values, groups)
        return y + grouped_matmul(low_rank, self.update.b.values, groups)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GatedMLPs:
    """`Experts` as plain arrays."""

    gate: Product
    up: Product
    down: Product
    activation: Activation = field(metadata={"static": True})
    weighs_input: bool = field(metadata={"static": True})

    @property
    def count(self) -> int:
        return self.up.weight.values.shape[-3]

    def __call__(self, x: jax.Array, weights: jax.Array, groups: Groups) -> jax.Array:
        """Each row of `x` [rows, size] through its expert, with its routing weight from `weights` [rows]."""
        if self.weighs_input:
            x = (x * weights[:, None]).astype(x.dtype)
        hidden = ACTIVATIONS[self.activation](self.gate(x, groups).astype(jnp.float32)) * self.up(x, groups)
        if not self.weighs_input:
            # The same as weighing the output, but the backward pass then has no need of the output.
            hidden = hidden * weights[:, None]
        return self.down(hidden.astype(x.dtype), groups)


class ExpertLinear(nnx.Module):
    """A linear layer without a bias for each expert. The weight is [experts, outputs, inputs]."""

    _matmul_weights = ("weight",)
    # A `Stack` sets these while it runs a layer: see `jaxmp.nn.experts.in_stack`.
    layer: jax.Array | None = None
    origin: Matrices | None = None

    def __init__(self, experts: int, inputs: Dims, outputs: Dims, *, init: Initializer, rngs: nnx.Rngs) -> None:
        def init_each(key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> jax.Array:
            """An initialiser that scales by the fan-in must see one expert's shape."""
            return jax.vmap(lambda key: init(key, shape[1:], dtype))(jax.random.split(key, experts))

        self.weight = param([(EXPERTS, experts), *named_sizes(outputs), *named_sizes(inputs)], init_each, rngs=rngs)
        self.output_axes = tuple(name for name, _ in named_sizes(outputs))
        self.lora: _LowRankAdapter | None = nnx.data(None)

    def _product(self) -> Product:
        update = None if self.lora is None else self.lora.factors()
        if self.layer is None:
            return Product(Matrices.read(self, self.weight), update, self.origin)
        scales = scales_of(self, self.weight)
        stacked_scales = None if scales is None else Matrices.in_stack(scales, self.layer)
        return Product(Matrices.in_stack(self.weight, self.layer, stacked_scales), update)


class Experts(nnx.Module):
    def __init__(
        self, count: int, size: int, mlp_size: int, *, activation: Activation, init: Initializer, rngs: nnx.Rngs
    ) -> None:
        if activation not in ACTIVATIONS:
            raise unknown("activation", activation, ACTIVATIONS)
        self.activation = activation
        embed = {"embed": size}
        mlp = {"mlp": mlp_size}
        self.gate = ExpertLinear(count, embed, mlp, init=init, rngs=rngs)
        self.up = ExpertLinear(count, embed, mlp, init=init, rngs=rngs)
        self.down = ExpertLinear(count, mlp, embed, init=init, rngs=rngs)


def read_experts(experts: Experts, *, weighs_input: bool) -> GatedMLPs:
    gate, up, down = (linear._product() for linear in (experts.gate, experts.up, experts.down))
    return GatedMLPs(gate, up, down, experts.activation, weighs_input)
