"""Showing an optimiser the weights as they would be on one device: with no padding, and if need be in layer order."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxmp.internals import primitives_of
from jaxmp.sharding.padded import Padded, in_rows, is_padded, pad_ends, true_shapes, weights_in
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.storage import in_layer_order, restore_stage_order
from jaxmp.types import PyTree

# An update that is made of these, and has no array of constants, cannot tell one layer's row from another's.
_BLIND_TO_ORDER = frozenset(
    """
    abs add and broadcast_in_dim clamp cond convert_element_type copy cos custom_jvp_call div eq exp expm1 floor ge gt
    integer_pow is_finite jit le log log1p lt max min mul ne neg not or pow reduce_and reduce_max reduce_min reduce_or
    reduce_sum rem rsqrt select_n sign sqrt square stop_gradient sub tanh
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class OptimizerView:
    """Putting layers in order moves weights between the stages, so it is done only if the optimiser could tell."""

    placement: Placement
    over_data: bool
    needs_order: bool

    @classmethod
    def of(
        cls,
        optimizer: optax.GradientTransformation,
        params: nnx.State,
        state: optax.OptState,
        placement: Placement,
        over_data: bool,
    ) -> "OptimizerView":
        has_rows = any(is_padded(weight) and weight.rows for weight in weights_in(params))
        return cls(placement, over_data, needs_order=has_rows and not _is_blind_to_order(optimizer, params, state))

    def show(self, tree: PyTree) -> PyTree:
        """`tree`, which is `trimmed`, with arrays of the true shapes."""
        if self.needs_order:
            return in_layer_order(tree, self.placement, over_data=self.over_data)
        return jax.tree.map(_without_empty_rows, tree, is_leaf=is_padded)

    def take_back(self, shown: PyTree, like: PyTree) -> PyTree:
        """Arrays like those of `show(like)`. Each is put in the form of its `like`."""
        if self.needs_order:
            return restore_stage_order(shown, like, self.placement, over_data=self.over_data)
        return jax.tree.map(_with_empty_rows, like, shown, is_leaf=is_padded)


def _is_blind_to_order(optimizer: optax.GradientTransformation, params: nnx.State, state: optax.OptState) -> bool:
    params, state = true_shapes((params, state))
    shapes = {weight.shape for weight in jax.tree.leaves(params)}
    if any(x.ndim and x.shape not in shapes for x in jax.tree.leaves(state)):  # statistics of rows, as in Adafactor
        return False
    update = jax.make_jaxpr(optimizer.update)(params, state, params)
    return primitives_of(update.jaxpr) <= _BLIND_TO_ORDER and not any(np.ndim(x) for x in update.consts)


def _without_empty_rows(x: jax.Array | Padded) -> jax.Array:
    if not isinstance(x, Padded):
        return x
    used = sorted(x.rows or ())
    # Usually the empty rows are the last, and then a slice takes them off with no traffic.
    return x.data[: len(used)] if used[-1] == len(used) - 1 else jnp.take(x.data, np.array(used), axis=0)


def _with_empty_rows(like: jax.Array | Padded, x: jax.Array) -> jax.Array | Padded:
    if not isinstance(like, Padded):
        return x
    used = tuple(sorted(like.rows or ()))
    data = pad_ends(x, like.data.shape) if used[-1] == len(used) - 1 else in_rows(x, used, len(like.data))
    return Padded(jnp.asarray(data), like.shape, like.rows)
