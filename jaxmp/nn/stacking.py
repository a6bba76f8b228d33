"""Stacked modules: several layers as one module, whose arrays have a leading `layers` axis.

Only this module and `Stack` know how layers are stacked. Checkpoints and adapters see them one by one, or as `*`.
"""

import re
from collections.abc import Callable, Sequence

import jax
from flax import nnx

from jaxmp.nn.quantized import true_shape
from jaxmp.sharding.axes import AXES_KEY, GROUP_KEY, LAYERS, axes_of, is_stacked, layer_axes, layer_group

Build = Callable[[nnx.Rngs], nnx.Module]

_GROUP_NAME = re.compile(r"block(_\d+)?")


def group_name(index: int) -> str:
    """The attribute of a `Stack` that holds its group `index`."""
    return f"block_{index}" if index else "block"


def is_group_name(name: str) -> bool:
    return _GROUP_NAME.fullmatch(name) is not None


def stacked(build: Build, group_of_layer: tuple[int, ...], group: int, key: jax.Array) -> nnx.Module:
    """The layers of one group of a stack, each made by `build`, as one module."""
    graphdefs = []

    def one_layer(key: jax.Array) -> nnx.State:
        graphdef, state = nnx.split(build(nnx.Rngs(key)))
        graphdefs.append(graphdef)
        return state

    state = jax.vmap(one_layer)(jax.random.split(key, group_of_layer.count(group)))
    module = nnx.merge(graphdefs[0], state)
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable):
            node.set_metadata(AXES_KEY, (LAYERS, *axes_of(node, node.ndim - 1)))
    if len(set(group_of_layer)) > 1:
        set_group(module, group_of_layer, group)
    return module


def set_group(module: nnx.Module, group_of_layer: tuple[int, ...], group: int) -> None:
    """Tell the variables of a stacked module which layers they hold."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable):
            node.set_metadata(GROUP_KEY, (group_of_layer, group))


def layer_paths(path: Sequence[str], variable: object, shape: Sequence[int]) -> list[str] | None:
    """The checkpoint path of each layer of an array of `variable`, or None if the array is not stacked.

    ("params", "layers", "block", "weight") gives "params.layers.0.weight", "params.layers.1.weight" and so on.
    """
    groups = [index for index, name in enumerate(path) if is_group_name(name)]
    if not groups or not isinstance(variable, nnx.Variable) or not is_stacked(axes_of(variable, len(shape))):
        return None
    before, after = path[: groups[-1]], path[groups[-1] + 1 :]
    return [".".join((*before, str(number), *after)) for number in layers_of(*layer_group(variable, shape[0]))]


def layers_of(group_of_layer: Sequence[int], group: int) -> list[int]:
    return [number for number, own in enumerate(group_of_layer) if own == group]


def group_of(module: nnx.Module) -> tuple[tuple[int, ...], int]:
    """For a module inside a `Stack`: the group of each of the stack's layers, and the module's own."""
    weight = next(node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Param))
    return layer_group(weight, weight.shape[0])


def holds_layers(variable: nnx.Variable) -> bool:
    """Whether the variable's array has one tensor for each of several layers."""
    return is_stacked(axes_of(variable, variable.ndim))


def layer_dims(variable: nnx.Variable) -> list[tuple[str | None, int]]:
    """The name and size of each dimension of one layer's tensor, whether or not the variable is stacked."""
    axes = layer_axes(axes_of(variable, variable.ndim))
    return list(zip(axes, true_shape(variable)[variable.ndim - len(axes) :], strict=True))


def for_each_layer(function: Callable[..., jax.Array], variable: nnx.Variable) -> Callable[..., jax.Array]:
    """A `function` of one layer's tensors, made to take arrays that are stacked as `variable` is, or is not."""
    return jax.vmap(function) if holds_layers(variable) else function
