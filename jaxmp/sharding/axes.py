"""The logical axes that a variable carries in its metadata."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.types import PyTree

Axes = tuple[str | None, ...]

# Our own metadata key: NNX's `out_sharding` shards eagerly and refuses uneven sizes.
AXES_KEY = "logical_axes"
# The leading axis of an array that holds one tensor for each layer of a `Stack`.
LAYERS = "layers"
# For a variable of a `Stack` with several groups: the group of each of the stack's layers, and its own group.
# It is kept in the variable's metadata, because an optimiser's state has the variables but not the `Stack`.
GROUP_KEY = "layer_group"
# The leading axis of a weight that holds one matrix for each expert.
EXPERTS = "experts"
# A router's outputs, one for each expert. Every device needs them all, and in float32.
ROUTER_LOGITS = "router_logits"


def axes_of(variable: object, ndim: int) -> Axes:
    """The logical axes of a variable's value, which has `ndim` dimensions."""
    axes: Axes = variable.get_metadata().get(AXES_KEY, ()) if isinstance(variable, nnx.Variable) else ()
    if len(axes) == ndim:
        return axes
    if len(layer_axes(axes)) == ndim:  # a runner has sliced one layer out
        return layer_axes(axes)
    # A variable without axes, or a statistic of one, as in Adafactor.
    return (None,) * ndim


def is_stacked(axes: Axes) -> bool:
    return axes[:1] == (LAYERS,)


def layer_group(variable: object, count: int) -> tuple[tuple[int, ...], int]:
    """For a variable that holds `count` layers: the group of each layer of its stack, and which group it is in."""
    assert isinstance(variable, nnx.Variable)
    group_of_layer, group = variable.get_metadata().get(GROUP_KEY, ((), 0))
    return (group_of_layer, group) if group_of_layer.count(group) == count else ((0,) * count, 0)


def layer_axes(axes: Axes) -> Axes:
    """The axes of one layer's tensor."""
    return axes[1:] if is_stacked(axes) else axes


def map_arrays(fn: Callable[[jax.Array, Axes], object], tree: PyTree) -> PyTree:
    """`tree` with `fn(array, axes)` in place of each array, in or out of a variable."""

    def visit(node: object) -> PyTree:
        return jax.tree.map(lambda x: fn(x, axes_of(node, jnp.ndim(x))), node)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
