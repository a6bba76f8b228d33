"""Trees of weights, or of an optimiser's state, in the form and the shardings in which a placement stores them."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jaxmp.dtypes import is_float
from jaxmp.quantization import CODES
from jaxmp.sharding.axes import Axes, axes_of, is_stacked, layer_group
from jaxmp.sharding.padded import Padded, even_shape, in_rows, is_padded, pad_ends, weights_in
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.resharding import reshard
from jaxmp.sharding.schedule import group_rows
from jaxmp.sharding.transfers import put, to_host
from jaxmp.types import PyTree

Weight = jax.Array | Padded


def map_weights(fn: Callable[[Weight, Axes, object], object], tree: PyTree) -> PyTree:
    """`tree` with `fn(weight, axes, variable)` in place of each array or `Padded`."""

    def visit(node: object) -> PyTree:
        return jax.tree.map(lambda x: fn(x, axes_of(node, np.ndim(x)), node), node, is_leaf=is_padded)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, nnx.Variable | Padded))


def storage_of(tree: PyTree, placement: Placement, *, over_data: bool = False) -> PyTree:
    """`tree` with each array replaced by its storage sharding, which is even. See `as_stored` for the arrays' form."""

    def sharding(x: Weight, axes: Axes, _: object) -> object:
        if isinstance(x, Padded):
            return jax.tree.map(lambda _: _sharding(placement, x, axes, over_data), x)
        return placement.storage(np.shape(x), _unstaged(x, axes), over_data=_is_over_data(placement, x, over_data))

    return map_weights(sharding, tree)


def pinned(tree: PyTree, placement: Placement, *, over_data: bool = False) -> PyTree:
    """Inside `jit`: `tree`, which is `trimmed`, in its storage shardings. Those of trimmed weights are uneven."""

    def pin(x: Weight, axes: Axes, _: object) -> Weight:
        return jax.lax.with_sharding_constraint(x, _sharding(placement, x, axes, over_data))

    return map_weights(pin, tree)


def as_stored(tree: PyTree, placement: Placement, *, over_data: bool = False) -> PyTree:
    """`tree` with a `Padded` for each weight that needs it on this placement, and the true array for the others.

    It takes shapes, tracers or arrays. An array whose form changes comes back on the host.
    """

    def stored(x: Weight, axes: Axes, variable: object) -> object:
        form = _form(placement, x, axes, variable, over_data)
        if _rows(form) == _rows(x) and _data(form).shape == np.shape(_data(x)) and is_padded(form) == is_padded(x):
            return x
        if isinstance(_data(x), jax.ShapeDtypeStruct):
            return form
        if isinstance(_data(x), jax.core.Tracer):
            return _traced_in_form(placement, x, form, axes, over_data)
        weight = np.asarray(jax.tree.map(to_host, x))
        return form.holding(weight) if isinstance(form, Padded) else weight

    return tree if placement.single_device and not _has_padded(tree) else map_weights(stored, tree)


def store(tree: PyTree, placement: Placement, *, over_data: bool = False) -> PyTree:
    """`tree` on the placement's devices."""
    tree = as_stored(tree, placement, over_data=over_data)
    return put(tree, storage_of(tree, placement, over_data=over_data))


def in_layer_order(tree: PyTree, placement: Placement, *, over_data: bool = False) -> PyTree:
    """Inside `jit`: `tree` with true arrays. The stages trade their layers for a part of the width of every layer."""

    def in_order(x: Weight, axes: Axes, _: object) -> jax.Array:
        return _traced_true(placement, x, axes, over_data)

    return map_weights(in_order, tree)


def restore_stage_order(tree: PyTree, like: PyTree, placement: Placement, *, over_data: bool = False) -> PyTree:
    """Inside `jit`: the inverse of `in_layer_order(like)`, applied to `tree`. `like` is `trimmed`."""
    forms = iter(weights_in(like))

    def restore_order(x: Weight, axes: Axes, _: object) -> Weight:
        form = next(forms)
        return replace(form, data=_traced_rows(placement, x, form, axes, over_data)) if is_padded(form) else x

    return map_weights(restore_order, tree)


def remove_stages(tree: PyTree, placement: Placement) -> PyTree:
    """Inside `jit`: `tree` with true arrays, sharded as `placement.without_stages()` stores them."""

    def move_weight(x: Weight, axes: Axes, _: object) -> jax.Array:
        weight = _traced_true(placement, x, axes, over_data=False)
        if placement.stages == 1 or _rows(x) is not None or not is_stacked(axes):
            return weight
        return reshard(weight, *_get_stage_shardings(placement, x, axes, over_data=False))

    return map_weights(move_weight, tree)


def in_stage_order(tree: PyTree, placement: Placement) -> PyTree:
    """Inside `jit`: the stacked arrays of `tree` with all the rows of all stages, and otherwise unpadded."""

    def in_order(x: Weight, axes: Axes, variable: object) -> jax.Array:
        layout = group_rows(*layer_group(variable, len(x)), placement.stages)
        if np.ndim(x) == 1:  # it may be a random key, which has no zero to pad with
            layers = np.zeros(layout.total, int)
            layers[list(layout.of_layers)] = range(len(x))
            return x[layers]
        return _traced_rows(placement, x, _form(placement, x, axes, variable, over_data=False), axes, over_data=False)

    return map_weights(in_order, tree)


def _form(placement: Placement, x: Weight, axes: Axes, variable: object, over_data: bool) -> Weight:
    """How `x` is stored, with a shape in place of the array."""
    shape = np.shape(x)
    dtype = x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype
    rows = None
    stored_shape = list(shape)
    axes = _unstaged(x, axes)
    if placement.stages > 1 and is_stacked(axes):
        layout = group_rows(*layer_group(variable, shape[0]), placement.stages)
        stored_shape[0] = layout.total
        if layout.of_layers != tuple(range(layout.total)):
            rows = layout.of_layers

    sharding = placement.weight_storage(stored_shape, axes, over_data=_is_over_data(placement, x, over_data))
    data: jax.Array = jax.ShapeDtypeStruct(even_shape(stored_shape, sharding), dtype)  # type: ignore[assignment]
    return data if rows is None and data.shape == shape else Padded(data, shape, rows)


def _traced_rows(placement: Placement, x: Weight, form: Weight, axes: Axes, over_data: bool) -> jax.Array:
    """`x` with the rows of `form`, but not its other padding."""
    rows = _rows(form)
    if isinstance(x, Padded) and x.rows == rows:
        return _data(x.trimmed())
    weight = _traced_true(placement, x, axes, over_data)
    if rows is None:
        return weight
    # A device can reorder the layers by itself if it holds a part of each.
    staged, spread = _get_stage_shardings(placement, form, axes, over_data)
    weight = jax.lax.with_sharding_constraint(weight, spread)
    # Without the barrier, XLA would reorder an optimiser's zeros while it compiles.
    data = in_rows(jax.lax.optimization_barrier(weight), rows, _data(form).shape[0])
    return reshard(jnp.asarray(data), spread, staged)


def _traced_in_form(placement: Placement, x: Weight, form: Weight, axes: Axes, over_data: bool) -> Weight:
    data = _traced_rows(placement, x, form, axes, over_data)
    if not isinstance(form, Padded):
        return data
    sharding = _sharding(placement, form, axes, over_data)
    data = pad_ends(jax.lax.with_sharding_constraint(data, sharding), form.data.shape)
    return Padded(jax.lax.with_sharding_constraint(data, sharding), form.shape, form.rows)


def _traced_true(placement: Placement, x: Weight, axes: Axes, over_data: bool) -> jax.Array:
    x = x.trimmed() if isinstance(x, Padded) else x
    if not isinstance(x, Padded):
        return x
    if placement.single_device:
        return x.unpadded()
    staged, spread = _get_stage_shardings(placement, x, axes, over_data)
    return jax.lax.with_sharding_constraint(replace(x, data=reshard(x.data, staged, spread)).unpadded(), spread)


def _get_stage_shardings(
    placement: Placement, x: Weight, axes: Axes, over_data: bool
) -> tuple[NamedSharding, NamedSharding]:
    """The shardings of a stacked `x` in which `stage` splits its layers, and in which it splits each layer."""
    return _sharding(placement, x, axes, over_data), _sharding(placement.without_stages(), x, axes, over_data)


def _sharding(placement: Placement, x: Weight, axes: Axes, over_data: bool) -> NamedSharding:
    """That of `x` as it is stored. It is uneven for the true shape of a weight that needs padding."""
    shape = np.shape(x)
    if isinstance(x, Padded) and x.rows is not None:
        shape = (x.data.shape[0], *shape[1:])
    return placement.weight_storage(shape, _unstaged(x, axes), over_data=_is_over_data(placement, x, over_data))


def _unstaged(x: Weight, axes: Axes) -> Axes:
    """`axes`, but a number for each layer, such as a random key, is too small to split."""
    return (None,) if np.ndim(x) == 1 and is_stacked(axes) else axes


def _is_over_data(placement: Placement, x: Weight, over_data: bool) -> bool:
    is_weight = hasattr(x, "dtype") and (is_float(x.dtype) or x.dtype in CODES.values())
    return (over_data or placement.fsdp) and is_weight


def _data(x: Weight) -> jax.Array:
    return x.data if isinstance(x, Padded) else x


def _rows(x: Weight) -> tuple[int, ...] | None:
    return x.rows if isinstance(x, Padded) else None


def _has_padded(tree: PyTree) -> bool:
    return any(map(is_padded, jax.tree.leaves(tree, is_leaf=is_padded)))
