"""The loop that moves microbatches through the stages, and its backward pass.

In each *tick*, every stage applies one chunk to one microbatch and sends the result to the next stage. The first stage
keeps a *queue* with each microbatch's latest activations: its input at first, and its output at the end.

All stages run the same operations in every tick, so that no collective waits for a stage that took another branch. A
stage with nothing to do computes a result that is thrown away.

The forward pass keeps only each tick's input. The backward pass runs the ticks in reverse, and recomputes each chunk.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxmp.nn import runners
from jaxmp.nn.linear import activation_axes
from jaxmp.nn.pipeline.gradients import add_at, floats, summing_into, with_floats, with_gradient_if
from jaxmp.nn.setup import Setup
from jaxmp.sharding.mesh import STAGE
from jaxmp.sharding.schedule import Schedule
from jaxmp.sharding.storage import pinned
from jaxmp.types import PyTree


class Operands(NamedTuple):
    """What a pipeline reads. On a device, the axis of the copies is gone, and the weights are its stage's."""

    x: jax.Array  # [copies, microbatches, rows, ...]
    weights: PyTree  # [stages * rows of a stage, ...]
    own: PyTree  # each microbatch's own arguments: [copies, microbatches, ...]
    shared: PyTree  # the arguments that are the same for all


# One unit on one microbatch. It also gets a boolean, False if its results will be thrown away.
Unit = Callable[[Operands, jax.Array], tuple[jax.Array, PyTree]]


@dataclass(frozen=True, eq=False)
class Pipeline:
    setup: Setup  # inside its `shard_map`
    data_axes: tuple[str, ...]  # the mesh axes along which copies of the pipeline run on their own examples
    schedule: Schedule
    microbatches: int
    unit: Unit
    # Called once a pass: from the stored weights to those that the ticks read, and from a stack of each copy's
    # gradients to their sum.
    prepare_weights: Callable[[PyTree], PyTree]
    sum_gradients: Callable[[PyTree], PyTree]

    def __call__(self, operands: Operands) -> tuple[jax.Array, PyTree]:
        """The last `x`, and the units' other outputs as [units, copies, microbatches, ...]."""
        x, by_tick = _run(self, operands)
        stages, rows, rounds = np.array(self.schedule.places).T[..., None]
        ticks = rounds * self.schedule.round_length(self.microbatches) + np.arange(self.microbatches) + stages
        slots = rows - np.minimum(rounds * self.schedule.chunk, self.schedule.rows - self.schedule.chunk)
        return x, jax.tree.map(lambda output: jnp.swapaxes(output[stages, :, ticks, slots], 1, 2), by_tick)

    @property
    def specs(self) -> Operands:
        by_data = PartitionSpec(self.data_axes or None)
        return Operands(x=by_data, weights=PartitionSpec(STAGE), own=by_data, shared=PartitionSpec())  # type: ignore[arg-type]

    def on_stages(self, function: Callable[..., PyTree], operands: Operands, *by_stage: PyTree) -> PyTree:
        """`function(stage, operands, *by_stage)` on each. Its results and `by_stage` are [stages, copies, ...]."""
        placement = self.setup.placement
        each = PartitionSpec(STAGE, self.data_axes or None)

        def on_stage(numbers: jax.Array, operands: Operands, by_stage: PyTree) -> PyTree:
            x, own = jax.tree.map(lambda x: x[0], (operands.x, operands.own))
            by_stage = jax.tree.map(lambda x: x[0, 0], by_stage)
            results = function(_Stage(self, numbers[0]), operands._replace(x=x, own=own), *by_stage)
            return jax.tree.map(lambda x: x[None, None], results)

        # The stages get their numbers as data: XLA cannot partition `axis_index` while other axes are left to it.
        return jax.shard_map(
            on_stage,
            mesh=placement.mesh,
            in_specs=(PartitionSpec(STAGE), self.specs, each),
            out_specs=each,
            axis_names=set(placement.manual),
            check_vma=False,
        )(jnp.arange(self.schedule.stages), operands, by_stage)


class _Work(NamedTuple):
    """What a stage does in a tick."""

    microbatch: jax.Array
    rows: jax.Array  # [chunk]: of the stage's weights
    is_real: jax.Array  # [chunk]: False for a unit that is padding, and for all if the stage has nothing to do
    is_active: jax.Array


@dataclass(frozen=True)
class _Stage:
    """One stage's part of the program."""

    pipeline: Pipeline
    number: jax.Array

    def forward(self, operands: Operands) -> tuple[jax.Array, PyTree, jax.Array]:
        """The first stage's queue, and each tick's outputs and input."""

        def tick(carry: tuple[jax.Array, jax.Array], time: jax.Array) -> tuple[tuple[jax.Array, jax.Array], PyTree]:
            queue, received = carry
            work = self._work(time, self.number)
            x = self._packed(jnp.where(self.number == 0, queue[work.microbatch], received))
            y, outputs, _ = self._chunk(self._operands_of(work, operands, x), work)
            received = self._send(y, 1)
            return (self._enqueue(queue, received, self._work_of_last(time)), received), (outputs, x)

        queue = self._packed(operands.x, leading=1)
        (queue, _), (outputs, inputs) = jax.lax.scan(tick, (queue, queue[0]), self._times)
        return self._of_first(queue), outputs, inputs

    def backward(self, operands: Operands, inputs: jax.Array, d_outputs: PyTree) -> Operands:
        """This stage's terms of the gradients. `operands.x` is the gradient of the result."""

        def tick(carry: tuple[Operands, jax.Array], at: PyTree) -> tuple[tuple[Operands, jax.Array], None]:
            sums, d_received = carry
            time, x, d_output = at
            work = self._work(time, self.number)
            d_sent = jnp.where(self.number == 0, sums.x[self._work_of_last(time).microbatch], d_received)
            used = self._operands_of(work, operands, self._packed(x))._replace(weights=None)

            def chunk(differentiated: Operands, weight_sums: PyTree) -> tuple[jax.Array, PyTree, PyTree]:
                with_weights = with_floats(used, differentiated)._replace(weights=operands.weights)
                y, outputs, weight_sums = self._chunk(with_weights, work, weight_sums)
                return y, floats(outputs), weight_sums

            # The running sums go in as a gradient, and come back with this chunk's terms: see `summing_into`.
            _, chunk_backward = jax.vjp(chunk, floats(used), zeros.weights)
            more, weight_sums = chunk_backward((self._send(d_sent, -1), d_output, sums.weights))
            sums = Operands(
                x=self._enqueue(sums.x, more.x, work),
                weights=self._pinned(weight_sums),
                own=add_at(work.microbatch, sums.own, more.own),
                shared=jax.tree.map(jnp.add, sums.shared, more.shared),
            )
            return (sums, self._packed(more.x)), None

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), floats(operands))
        sums = zeros._replace(x=self._packed(operands.x, leading=1), weights=self._pinned(zeros.weights))
        (sums, _), _ = jax.lax.scan(tick, (sums, sums.x[0]), (self._times, inputs, d_outputs), reverse=True)
        sums = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, floats(operands))
        return sums._replace(x=self._of_first(sums.x))

    def _chunk(self, operands: Operands, work: _Work, sums: PyTree = None) -> tuple[jax.Array, PyTree, PyTree]:
        """The last `x`, the units' outputs, and `sums`, through which the weights' gradients leave."""

        def unit(carry: tuple[jax.Array, PyTree], at: tuple[jax.Array, jax.Array]) -> tuple[PyTree, PyTree]:
            x, sums = carry
            row, is_real = at
            # Sliced here, under the checkpoint, so that the backward pass keeps no copy of them.
            weights = jax.tree.map(lambda weight: weight[row], operands.weights)
            if sums is not None:
                sums, differentiated = summing_into(self._pinned(sums), floats(weights), row, is_real)
                weights = with_floats(weights, differentiated)
            guarded = with_gradient_if(is_real, operands._replace(x=x, weights=None))
            y, outputs = self.pipeline.unit(guarded._replace(weights=weights), is_real)
            return (jnp.where(is_real, y, x), sums), outputs

        setup = self.pipeline.setup
        x = setup.placement.constrain(operands.x, activation_axes(operands.x.ndim))
        (y, sums), outputs = runners.scanned(
            setup.execution, unit, (x, sums), (work.rows, work.is_real), len(work.rows)
        )
        return self._packed(y), outputs, sums

    @property
    def _times(self) -> jax.Array:
        return jnp.arange(self.pipeline.schedule.ticks(self.pipeline.microbatches))

    def _work(self, time: jax.Array, stage: jax.Array | int) -> _Work:
        schedule = self.pipeline.schedule
        count = self.pipeline.microbatches
        round_, microbatch = jnp.divmod(time - stage, schedule.round_length(count))
        is_active = (round_ >= 0) & (round_ < schedule.rounds) & (microbatch < count)
        # A short last chunk starts early, and skips the rows that the one before it has applied.
        wanted_row = round_ * schedule.chunk
        first_row = wanted_row.clip(0, schedule.rows - schedule.chunk)
        rows = first_row + jnp.arange(schedule.chunk)
        is_real = is_active & (rows >= wanted_row) & (stage * schedule.rows + rows < schedule.units)
        return _Work(jnp.minimum(microbatch, count - 1), rows, is_real, is_active)

    def _work_of_last(self, time: jax.Array) -> _Work:
        return self._work(time, self.pipeline.schedule.stages - 1)

    def _operands_of(self, work: _Work, operands: Operands, x: jax.Array) -> Operands:
        own = jax.tree.map(lambda array: array[work.microbatch], operands.own)
        return operands._replace(x=x, own=own)

    def _send(self, x: jax.Array, step: int) -> jax.Array:
        stages = self.pipeline.schedule.stages
        pairs = [(stage, (stage + step) % stages) for stage in range(stages)]
        return self._packed(jax.lax.ppermute(self._packed(x), STAGE, pairs))

    def _enqueue(self, queue: jax.Array, x: jax.Array, work: _Work) -> jax.Array:
        entry = jnp.where(work.is_active, x, queue[work.microbatch])
        return self._packed(jax.lax.dynamic_update_index_in_dim(queue, entry, work.microbatch, 0), leading=1)

    def _of_first(self, queue: jax.Array) -> jax.Array:
        """Zeros on the other stages, so that a sum over the stages gives all of them the first one's."""
        return jnp.where(self.number == 0, queue, 0)

    def _packed(self, x: jax.Array, leading: int = 0) -> jax.Array:
        """Activations that travel or wait are split over `model` too, so each device sends and keeps only its part."""
        placement = self.pipeline.setup.placement
        placement = placement.with_rules({"seq": list(dict.fromkeys((*placement.rules["seq"], "model")))})
        return placement.constrain(x, (None,) * leading + activation_axes(x.ndim - leading))

    def _pinned(self, weights: PyTree) -> PyTree:
        placement = self.pipeline.setup.placement
        return weights if placement.single_device else pinned(weights, placement)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(pipeline: Pipeline, operands: Operands) -> tuple[jax.Array, PyTree]:
    results, _ = _forward(pipeline, operands)
    return results


def _forward(pipeline: Pipeline, operands: Operands) -> tuple[tuple[jax.Array, PyTree], tuple[Operands, jax.Array]]:
    operands = operands._replace(weights=pipeline.prepare_weights(operands.weights))
    queues, outputs, inputs = pipeline.on_stages(_Stage.forward, operands)
    x = queues.sum(0, dtype=queues.dtype)
    return (x, outputs), (operands._replace(x=None), inputs)  # type: ignore[arg-type]


def _backward(pipeline: Pipeline, saved: tuple[Operands, jax.Array], gradients: PyTree) -> tuple[Operands]:
    operands, inputs = saved
    d_x, d_outputs = gradients
    terms = pipeline.on_stages(_Stage.backward, operands._replace(x=d_x), inputs, floats(d_outputs))

    def by_copy(d_weight: jax.Array) -> jax.Array:
        return jax.lax.collapse(jnp.swapaxes(d_weight, 0, 1), 1, 3)

    d_x, d_own = jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), (terms.x, terms.own))
    d_shared = jax.tree.map(lambda x: x.sum((0, 1), dtype=x.dtype), terms.shared)
    return (Operands(d_x, pipeline.sum_gradients(jax.tree.map(by_copy, terms.weights)), d_own, d_shared),)


_run.defvjp(_forward, _backward)
