"""What a layer needs in order to declare its axes: `param`, `read` and `constrain`."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.kernels.dequantize import dequantize
from jaxmp.nn.quantized import scales_of
from jaxmp.nn.setup import Setup, placement_of, setup_of
from jaxmp.sharding.axes import AXES_KEY, axes_of
from jaxmp.sharding.padded import unpadded

Initializer = Callable[[jax.Array, tuple[int, ...], DTypeLike], jax.Array]
Dims = Mapping[str, int] | Sequence[tuple[str | None, int]]

FROZEN_KEY = "frozen"


def param(dims: Dims, init: Initializer, *, rngs: nnx.Rngs) -> nnx.Param:
    """A parameter with named dimensions: `param({"mlp": 256, "embed": 64}, init, rngs=rngs)`.

    Give `(name, size)` pairs when a name repeats or is None.
    """
    pairs = named_sizes(dims)
    shape = tuple(whole_number(f"The size of axis {name!r}", size) for name, size in pairs)
    variable = nnx.Param(init(rngs.params(), shape, jnp.float32))
    variable.set_metadata(AXES_KEY, tuple(name for name, _ in pairs))
    return variable


def read(module: nnx.Module, weight: nnx.Variable, dtype: DTypeLike | None = None) -> jax.Array:
    """The value of `module`'s parameter `weight`, in the compute dtype (or `dtype`) and placement."""
    setup = setup_of(module)
    value = true_value(weight)
    axes = axes_of(weight, value.ndim)
    scales = scales_of(module, weight)
    if scales is None:
        return setup.use(value, axes, dtype)
    # It moves between devices in its small form.
    codes = setup.use(value, axes, value.dtype)
    return setup.placement.constrain(
        dequantize(codes, _read_scales(setup, scales), dtype or setup.execution.dtype), axes
    )


def _read_scales(setup: Setup, scales: nnx.Variable) -> jax.Array:
    value = true_value(scales)
    axes = axes_of(scales, value.ndim)
    value = setup.gathered(setup.stored(value, axes), axes)
    if value.shape[-1] % setup.placement.ways(axes[-1]):  # some blocks straddle two shards, which both need the scale
        axes = (*axes[:-1], None)
    return setup.placement.constrain(value, axes)


def true_value(weight: nnx.Variable) -> jax.Array:
    """The variable's array, without any padding that its storage has."""
    return unpadded(weight.get_value())


def constrain(module: nnx.Module, x: jax.Array, axes: Sequence[str | None]) -> jax.Array:
    """Name the axes of an activation of `module`: `constrain(self, x, ("batch", "seq", "mlp"))`."""
    if not isinstance(module, nnx.Module) or isinstance(axes, str):
        raise JaxmpError('Call it as constrain(self, x, ("batch", "seq", "embed")), inside an nnx.Module.')
    return placement_of(module).constrain(x, tuple(axes))


def mesh_of(module: nnx.Module) -> jax.sharding.Mesh | None:
    """The mesh that `module` is on, as `jax.shard_map` needs it; None before `init` or `shard`."""
    return cast(jax.sharding.Mesh | None, placement_of(module).mesh_in_scope)


def freeze(module: nnx.Module | nnx.Variable, frozen: bool = True) -> None:
    """Leave the module's parameters out of what `train_step` trains by default, or put them back."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param) and frozen:
            node.set_metadata(FROZEN_KEY, True)
        elif is_frozen(node):
            node.del_metadata(FROZEN_KEY)


def is_frozen(variable: object) -> bool:
    return isinstance(variable, nnx.Variable) and FROZEN_KEY in variable.get_metadata()


def named_sizes(dims: Dims) -> list[tuple[str | None, int]]:
    return list(dims.items() if isinstance(dims, Mapping) else dims)
