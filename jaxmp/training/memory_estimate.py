"""The device memory of an unrolled step, estimated from shapes alone.

The estimate is meant to be low. One that is too low costs a compilation, after which the program's own figure
decides; one that is too high would cost every step the faster runner.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax
from flax import nnx

from jaxmp.nn.arrangement import ARRANGEMENT
from jaxmp.nn.linear import Linear
from jaxmp.nn.stack import Stack
from jaxmp.sharding.axes import axes_of, is_stacked
from jaxmp.sharding.padded import true_shapes
from jaxmp.sharding.storage import as_stored
from jaxmp.training.program import Program
from jaxmp.types import PyTree


def estimate_unrolled_bytes(
    model: nnx.Module, program: Program, params: nnx.State, state: PyTree, batch: PyTree
) -> int:
    """What one device holds at the step's peak.

    `params` are the trainable weights. `state` has those and every other array that stays between steps, each with
    its sharding. Either may be abstract.
    """
    setup = program.setup
    state_bytes = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(state)
        if x.sharding.memory_kind in (None, "device")
    )
    # Under remat, FSDP all-gathers the weights again in the backward pass.
    keeps_shards = setup.placement.fsdp and bool(setup.execution.remat)
    cast_elements = _count_layer_elements(params, program, over_data=keeps_shards)
    forward_bytes = (cast_elements + _count_activations(model, program, batch)) * setup.execution.dtype.itemsize
    if program.passes == 1:  # each layer's gradient takes the place of its cast weights
        return state_bytes + forward_bytes
    sum_elements = _count_layer_elements(params, program, over_data=setup.placement.fsdp or program.shard_optimizer)
    return state_bytes + forward_bytes + 4 * sum_elements  # the gradients are summed in float32


def _count_layer_elements(params: nnx.State, program: Program, *, over_data: bool) -> int:
    """One device's elements of the stacked layers' weights among `params`."""
    placement = dataclasses.replace(program.setup.placement, fsdp=over_data)
    elements = 0
    for _, weight in nnx.to_flat_state(true_shapes(params)):
        for array in jax.tree.leaves(as_stored(weight, placement)):
            axes = axes_of(weight, array.ndim)
            if is_stacked(axes):
                sharding = placement.storage(array.shape, axes, over_data=over_data)
                elements += math.prod(sharding.shard_shape(array.shape))
    return elements


def _count_activations(model: nnx.Module, program: Program, batch: PyTree) -> int:
    """One device's elements of what all layers save for the backward pass, and of what one layer holds during it.

    A layer saves its linear layers' outputs, or under remat at least its input.
    """
    placement = program.setup.placement
    saved_features = working_features = 0.0  # for each token
    for _, stack in nnx.iter_modules(model):
        if not isinstance(stack, Stack):
            continue
        residual_size = 0
        output_features = 0.0
        for _, linear in nnx.iter_modules(stack):
            if not isinstance(linear, Linear):
                continue
            layers, *sizes = jax.tree.leaves(true_shapes(linear.weight))[0].shape
            output_size = math.prod(sizes[: len(linear.output_axes)])
            if linear.output_axes == ("embed",):
                residual_size = output_size
            output_features += layers * output_size / math.prod(map(placement.ways, linear.output_axes))
        saved_features += len(stack) * residual_size if program.setup.execution.remat else output_features
        working_features = max(working_features, 2 * output_features / max(len(stack), 1))  # values and gradients
    tokens = _count_tokens(batch, program.passes) / (placement.ways("batch") * placement.ways("seq"))
    return int((saved_features + working_features) * tokens)


def _count_tokens(batch: PyTree, passes: int) -> int:
    """The tokens of one pass, in the stack that has the fewest. It is 0 if the batch has none of the usual keys."""
    if not isinstance(batch, Mapping):
        return 0
    arrangement = batch.get(ARRANGEMENT)
    if arrangement is not None and arrangement.sizes:
        return arrangement.rows * min(arrangement.sizes)
    names = [name for name in ("input_ids", "decoder_input_ids", "labels") if batch.get(name) is not None]
    return min((batch[name].size for name in names), default=0) // passes
