"""The linear layer. Which way it is sharded follows from the names of its axes.

A `Linear` owns its product. Other layers call it, alone or through `apply_jointly`, and never read its weight.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts
from jax.typing import DTypeLike

from jaxmp.errors import JaxmpError
from jaxmp.kernels.dequantize import dequantize
from jaxmp.kernels.matmul import few_tokens
from jaxmp.kernels.matmul.api import matmul, matmul_precision
from jaxmp.nn.params import Dims, Initializer, constrain, named_sizes, param, read, true_value
from jaxmp.nn.quantized import kind_of, scales_of, true_shape
from jaxmp.nn.setup import execution_of, setup_of
from jaxmp.quantization import LARGEST_INT8
from jaxmp.sharding.axes import Axes, axes_of

DEFAULT_INIT = nnx.initializers.normal(0.02)


class Update(Protocol):
    """An adapter whose output is added to a linear layer's."""

    def __call__(self, x: jax.Array, /) -> jax.Array: ...

    def get_input_factor(self) -> jax.Array | None:
        """[rank, *inputs], if the update is `expand` of the input times this matrix."""

    def expand(self, low_rank: jax.Array, /) -> jax.Array: ...


def _unchanged(y: jax.Array) -> jax.Array:
    return y


class Linear(nnx.Module):
    """Maps the last dimensions of its input, `inputs`, to `outputs`.

    `Linear({"embed": 64}, {"mlp": 256})` is column-parallel and `Linear({"mlp": 256}, {"embed": 64})` is
    row-parallel. The weight is [*outputs, *inputs], as in PyTorch.
    """

    _matmul_weights = ("weight",)

    def __init__(
        self, inputs: Dims, outputs: Dims, *, bias: bool = True, init: Initializer = DEFAULT_INIT, rngs: nnx.Rngs
    ) -> None:
        self.weight = param(named_sizes(outputs) + named_sizes(inputs), init, rngs=rngs)
        self.bias = param(outputs, nnx.initializers.zeros, rngs=rngs) if bias else None
        self.output_axes = tuple(name for name, _ in named_sizes(outputs))
        self.lora: Update | None = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._adapted(x, self._project(x))

    def _project(self, x: jax.Array) -> jax.Array:
        bias = None if self.bias is None else read(self, self.bias)
        return project(self, x, self.weight, bias, self.output_axes)

    def _adapted(self, x: jax.Array, y: jax.Array, expand: Callable[[jax.Array], jax.Array] = _unchanged) -> jax.Array:
        """`y`, the product of `x` with the matrix, plus what an adapter adds to it."""
        return y if self.lora is None else y + expand(self.lora(x))


def apply_each(module: nnx.Module, x: jax.Array, linears: Sequence[Linear]) -> list[jax.Array]:
    """Each of `module`'s `linears` applied to `x`. In an unrolled step, their adapters share their first matmul.

    A matmul of low rank takes as long as reading `x`, or in the backward pass, writing its gradient.
    """
    may_share = execution_of(module).unrolled and all(type(linear) is Linear for linear in linears)
    factors = {
        index: factor
        for index, linear in enumerate(linears)
        if may_share and linear.lora is not None and (factor := linear.lora.get_input_factor()) is not None
    }
    if len(factors) < 2:
        return [linear(x) for linear in linears]
    joined = _product(module, x, jnp.concatenate(list(factors.values())), ("rank",))
    parts = jax.lax.split(joined, list(map(len, factors.values())), joined.ndim - 1)
    low_ranks = dict(zip(factors, parts, strict=True))

    def apply_linear(index: int, linear: Linear) -> jax.Array:
        if linear.lora is None or index not in low_ranks:
            return linear(x)
        return linear._project(x) + linear.lora.expand(low_ranks[index])

    return [apply_linear(index, linear) for index, linear in enumerate(linears)]


class Joining(NamedTuple):
    """How several linear layers that read one input become one matrix product."""

    join: Callable[[list[jax.Array]], jax.Array]  # their weights, or their biases, into one array
    output_axes: Axes  # of the joined weight
    split: Callable[[jax.Array], Sequence[jax.Array]]  # the product into each layer's part
    expand: Callable[[jax.Array], jax.Array] = _unchanged  # a layer's own output to the shape of its part


def apply_jointly(module: nnx.Module, x: jax.Array, linears: Sequence[Linear], joining: Joining) -> list[jax.Array]:
    """Each of `module`'s `linears` applied to `x`, with one matrix product for all."""

    def join(parts: list[jax.Array]) -> jax.Array:
        # Unrolled, XLA would put the cast of the whole stack into the kernel that joins each layer's weights.
        if execution_of(module).unrolled:
            parts = jax.lax.optimization_barrier(parts)
        return joining.join(parts)

    weight = join([read(linear, linear.weight) for linear in linears])
    biases = [read(linear, linear.bias) for linear in linears if linear.bias is not None]
    y = _product(module, x, weight, joining.output_axes)
    if biases:
        y += join(biases)
    return [linear._adapted(x, part, joining.expand) for linear, part in zip(linears, joining.split(y), strict=True)]


def is_worth_joining(module: nnx.Module, axis: str, linears: Sequence[Linear]) -> bool:
    """Whether layers that read one input, and are sharded along `axis`, should be one product.

    Joined, their backward pass needs one all-reduce instead of one each. But under FSDP a GPU would all-reduce the
    joined weight's gradient, where the parts need only a reduce-scatter; and without adapters, it merges those
    all-reduces by itself.
    """
    setup = setup_of(module)
    placement = setup.placement
    if placement.ways(axis) == 1 or setup.execution.decoding:
        return False
    scattered = placement.platform == "gpu" and placement.shards_gradients and placement.replicas > 1
    return not scattered or any(linear.lora is not None for linear in linears)


def iter_matmul_weights(model: nnx.Module) -> Iterator[tuple[PathParts, nnx.Module, nnx.Param]]:
    """The path, layer and variable of each unquantized weight that is only ever read in the compute dtype."""
    for path, module in nnx.iter_modules(model):
        for name in vars(type(module)).get("_matmul_weights", ()):  # a subclass may read them in another dtype
            weight = vars(module)[name]
            if kind_of(weight) is None:
                yield (*path, name), module, weight


def cast_weights(block: nnx.Module) -> None:
    """Store the weights of the block's linear layers in the compute dtype. Give it a copy, inside `jit`."""
    for _, module, weight in iter_matmul_weights(block):
        weight.set_value(setup_of(module).cast(weight.get_value(), axes_of(weight, weight.ndim)))


def project(
    module: nnx.Module,
    x: jax.Array,
    weight: nnx.Variable,
    bias: jax.Array | None,
    axes: Axes,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`x` [batch, ..., *inputs] times `weight` [*outputs, *inputs], whose outputs are named `axes`."""
    if execution_of(module).decoding:
        y = _decoding_product(module, x, weight, axes, dtype)
    else:
        y = _product(module, x, read(module, weight), axes, dtype)
    return y if bias is None else y + bias


def _decoding_product(
    module: nnx.Module, x: jax.Array, weight: nnx.Variable, axes: Axes, dtype: DTypeLike | None
) -> jax.Array:
    setup = setup_of(module)
    value = true_value(weight)
    weight_axes = axes_of(weight, value.ndim)
    scales = scales_of(module, weight)
    lead = _count_leading(x, true_shape(weight)[len(axes) :])
    x = x.astype(setup.execution.dtype)
    is_float32_output_layer = "vocab" in axes and value.dtype == x.dtype == jnp.float32
    stored = few_tokens.Stored(setup.placement, value.shape, weight_axes, needs_no_copy=is_float32_output_layer)
    multiply = partial(few_tokens.product, stored, x, inputs=x.ndim - lead)
    if scales is None:
        y = multiply(setup.cast(value, weight_axes), dtype=dtype)
    elif kind_of(weight) == "int8":
        # Each output has one scale. Applied afterwards, it leaves only a cast, which a GPU's matrix product can do.
        steps = true_value(scales).reshape(value.shape[: len(axes)]) / LARGEST_INT8
        y = (multiply(setup.cast(value, weight_axes), dtype=jnp.float32) * steps).astype(dtype or x.dtype)
    else:
        y = multiply(dequantize(setup.stored(value, weight_axes), true_value(scales), x.dtype), dtype=dtype)
    return constrain(module, y, leading_axes(lead) + axes)


def _product(
    module: nnx.Module, x: jax.Array, weight: jax.Array, axes: Axes, dtype: DTypeLike | None = None
) -> jax.Array:
    """With a `weight` in the compute dtype and sharding."""
    outputs = weight.shape[: len(axes)]
    inputs = weight.shape[len(axes) :]
    lead = _count_leading(x, inputs)
    setup = setup_of(module)
    placement = setup.placement
    execution = setup.execution
    x = x.astype(execution.dtype)

    output_mesh_axes = {mesh_axis for name in axes for mesh_axis in placement.mesh_axes(name)}
    if lead > 1 and output_mesh_axes.intersection(placement.mesh_axes("seq")):
        # Sequence parallelism ends here. Unless told, XLA might all-gather the weight rather than the tokens.
        left = [mesh_axis for mesh_axis in placement.mesh_axes("seq") if mesh_axis not in output_mesh_axes]
        x = placement.with_rules({"seq": left}).constrain(x, leading_axes(x.ndim))

    if placement.single_device:
        # Plain matrices give faster gradients on CPU. On a mesh, merging dimensions could lose their sharding.
        width = math.prod(inputs)
        y = matmul(x.reshape(-1, width), weight.reshape(-1, width), dtype)
        y = y.reshape(x.shape[:lead] + outputs)
    else:
        dims = tuple(range(-len(inputs), 0))
        y = jnp.tensordot(x, weight, (dims, dims), precision=matmul_precision(x.dtype), preferred_element_type=dtype)
    return constrain(module, y, leading_axes(lead) + axes)


def _count_leading(x: jax.Array, inputs: tuple[int, ...]) -> int:
    """How many dimensions of `x` come before `inputs`."""
    lead = x.ndim - len(inputs)
    if lead < 0 or x.shape[lead:] != inputs:
        raise JaxmpError(f"This layer takes arrays that end in the shape {inputs}, but got {x.shape}.")
    return lead


def leading_axes(count: int) -> Axes:
    """The names of the dimensions that come before an activation's features."""
    return (("batch", "seq") + (None,) * count)[:count]


def activation_axes(ndim: int) -> Axes:
    """Those of the array that goes from block to block."""
    return (*leading_axes(ndim - 1), "embed")
