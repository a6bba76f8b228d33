"""Running one segment of a `Stack` as a pipeline: its weights, its arguments, and what its layers give back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import warn
from jaxmp.nn.block_call import Arguments, BlockCall, Outputs
from jaxmp.nn.dropout import counters_of_dropout
from jaxmp.nn.linear import activation_axes, cast_weights
from jaxmp.nn.microbatch import Microbatch, running_on
from jaxmp.nn.packing import current_packing, packed_as
from jaxmp.nn.pipeline.cutting import Cutting, SortedArguments, sortings
from jaxmp.nn.pipeline.ticks import Operands, Pipeline
from jaxmp.nn.setup import Setup, change_setup, placement_of
from jaxmp.sharding.mesh import STAGE
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.schedule import Schedule
from jaxmp.sharding.storage import pinned
from jaxmp.types import PyTree


@dataclass(frozen=True)
class _Unit:
    """One period of the segment's pattern: a block for each of its layers. It holds no arrays."""

    call: BlockCall
    graphdefs: Sequence[nnx.GraphDef[nnx.Module]]
    arguments: SortedArguments
    batch_size: int

    def __call__(self, operands: Operands, is_real: jax.Array) -> tuple[jax.Array, list[Outputs]]:
        own, rows = operands.own
        arguments, packing = self.arguments.rebuilt(own, operands.shared)
        x = operands.x
        outputs = []
        with packed_as(packing), running_on(Microbatch(jnp.where(is_real, rows, -1), self.batch_size)):
            for graphdef, state in zip(self.graphdefs, operands.weights, strict=True):
                x, output = self.call(graphdef, state, x, arguments)
                outputs.append(output)
        return x, outputs


def pipelined(
    setup: Setup, call: BlockCall, blocks: Sequence[nnx.Module], repeats: int, x: jax.Array, arguments: Arguments
) -> tuple[jax.Array, list[Outputs]]:
    """Apply the pattern `blocks`, `repeats` times. Each block is a copy whose arrays have its rows of all stages.

    Returns the last `x`, and for each block the outputs of its layers, stacked.
    """
    placement = setup.placement
    x = placement.constrain(x, activation_axes(x.ndim))
    cutting, sorted_arguments = _choose_cutting(setup, call, blocks, x, arguments)
    inside = placement.within((STAGE, *cutting.data_axes))
    weights = [nnx.state(block) for block in blocks]
    dtypes = jax.tree.map(lambda weight: weight.dtype, weights)
    graphdefs = [nnx.graphdef(block) for block in blocks]

    pipeline = Pipeline(
        setup=replace(setup, placement=inside),
        data_axes=cutting.data_axes,
        schedule=Schedule(repeats, placement.stages),
        microbatches=cutting.microbatches,
        unit=_Unit(call, [_graphdef_on(inside, block) for block in blocks], sorted_arguments.without_arrays(), len(x)),
        prepare_weights=partial(_cast_and_gathered, placement, graphdefs),
        sum_gradients=partial(_summed, placement, dtypes),
    )
    # Unconstrained, the padded batch can get a sharding of its width, which XLA reaches only by replicating it.
    padded_x = placement.constrain(cutting.pad_rows(x), activation_axes(x.ndim))
    y, outputs = pipeline(_operands(cutting, sorted_arguments, padded_x, weights))
    y = placement.constrain(cutting.join(y), activation_axes(x.ndim))
    return y, [_of_whole_batch(placement, cutting, output) for output in outputs]


def _choose_cutting(
    setup: Setup, call: BlockCall, blocks: Sequence[nnx.Module], x: jax.Array, arguments: Arguments
) -> tuple[Cutting, SortedArguments]:
    """Microbatches, if a trace of the blocks shows that they give the whole batch's results. Otherwise, one batch."""
    placement = setup.placement
    packing = current_packing()
    # A packed batch has one row for each shard and microbatch.
    count = setup.execution.microbatches if packing is None else len(x)
    cutting = Cutting.of(placement, len(x), count)
    whole = Cutting(len(x))
    if cutting.copies * cutting.microbatches == 1 or call.records_events:
        return whole, next(sortings(whole, arguments, packing))

    obstacle = "their arguments do not have one row for each example"
    for sorted_arguments in sortings(cutting, arguments, packing):
        outputs = _rehearsed(call, blocks, cutting, sorted_arguments, x)
        if outputs is None:
            continue
        if any(output.extras is not None for output in outputs):
            obstacle = "they return extra outputs, which may depend on the whole batch"
        elif any(
            set(output.changed) - counters_of_dropout(block) for output, block in zip(outputs, blocks, strict=True)
        ):
            obstacle = "they update state or draw random numbers other than by jaxmp.nn.Dropout"
        else:
            return cutting, sorted_arguments
        break
    warn(
        f"The {type(blocks[0]).__name__} blocks cannot run in microbatches, because {obstacle}. The results are right, "
        "but the stages take turns. For speed, use the mesh's other axes in place of stage."
    )
    return whole, next(sortings(whole, arguments, packing))


def _rehearsed(
    call: BlockCall, blocks: Sequence[nnx.Module], cutting: Cutting, arguments: SortedArguments, x: jax.Array
) -> list[Outputs] | None:
    """The shapes of the blocks' outputs for one microbatch, or None if the arguments do not fit it."""
    # The portable attention, since cuDNN's would be checked on shapes that never run.
    graphdefs = [_graphdef_on(placement_of(block), block, attention="portable") for block in blocks]
    unit = _Unit(call, graphdefs, arguments.without_arrays(), len(x))

    def first_tick(operands: Operands) -> tuple[jax.Array, list[Outputs]]:
        x, own = jax.tree.map(lambda array: array[0, 0], (operands.x, operands.own))
        weights = jax.tree.map(lambda weight: weight[0], operands.weights)
        return unit(Operands(x, weights, own, operands.shared), jnp.bool(True))

    operands = _operands(cutting, arguments, x, [nnx.state(block) for block in blocks])
    try:
        y, outputs = jax.eval_shape(first_tick, operands)
    except (TypeError, ValueError):  # shapes that do not match
        return None
    return outputs if y.shape == operands.x.shape[2:] else None


def _operands(cutting: Cutting, arguments: SortedArguments, x: jax.Array, weights: PyTree) -> Operands:
    return Operands(cutting.cut(x), weights, (arguments.own, cutting.row_numbers()), arguments.shared)


def _graphdef_on(placement: Placement, block: nnx.Module, attention: str | None = None) -> nnx.GraphDef[nnx.Module]:
    def moved(setup: Setup) -> Setup:
        own_placement = replace(placement, rules=setup.placement.rules)
        execution = replace(setup.execution, runner="scanned", attention=attention or setup.execution.attention)
        return Setup(own_placement, execution)

    copy = nnx.clone(block)
    change_setup(copy, moved)
    return nnx.graphdef(copy)


def _cast_and_gathered(
    placement: Placement, graphdefs: Sequence[nnx.GraphDef[nnx.Module]], weights: list[nnx.State]
) -> list[nnx.State]:
    """Under FSDP, a stage gathers all its weights once. Gathering a layer's in every tick would send far more."""
    blocks = [nnx.merge(graphdef, state, copy=True) for graphdef, state in zip(graphdefs, weights, strict=True)]
    for block in blocks:
        cast_weights(block)
    return pinned([nnx.state(block) for block in blocks], replace(placement, fsdp=False))


def _summed(placement: Placement, dtypes: PyTree, by_copy: PyTree) -> PyTree:
    """The copies' gradients are added in the compute dtype, as they are without stages."""

    def as_stored(dtype: jnp.dtype, gradient: jax.Array | None) -> jax.Array | None:
        return None if gradient is None else gradient.astype(dtype)

    sums = jax.tree.map(lambda gradients: gradients.sum(0, dtype=gradients.dtype), by_copy)
    sums = pinned(sums, placement, over_data=placement.shards_gradients)
    return jax.tree.map(as_stored, dtypes, sums)


def _of_whole_batch(placement: Placement, cutting: Cutting, outputs: Outputs) -> Outputs:
    """From [layers, copies, microbatches, ...]. What cannot be joined is the same in all microbatches, or has one."""
    block_input = outputs.block_input
    if block_input is not None:
        block_input = jax.vmap(cutting.join)(block_input)
        block_input = placement.constrain(block_input, (None, *activation_axes(block_input.ndim - 1)))
    usages = jax.tree.map(lambda x: x.sum((1, 2)), outputs.usages)
    return jax.tree.map(lambda x: x[:, 0, 0], outputs)._replace(block_input=block_input, usages=usages)
