"""A model's layers, in groups of identical blocks that are traced once each."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.nn import runners, taps
from jaxmp.nn.block_call import Arguments, BlockCall, Outputs, split_result
from jaxmp.nn.cache import Cache, Entries, LayerCache
from jaxmp.nn.experts import usage
from jaxmp.nn.experts.in_stack import keep_experts_stacked, origins_in
from jaxmp.nn.fixed_cache import FixedCache, Index, Layer, take_layer
from jaxmp.nn.linear import cast_weights
from jaxmp.nn.pipeline.runner import pipelined
from jaxmp.nn.quantized import quantization_of
from jaxmp.nn.setup import execution_of, placement_of, setup_of
from jaxmp.nn.stacking import Build, group_name, layers_of, set_group, stacked
from jaxmp.sharding.padded import Padded, is_padded, unpadded
from jaxmp.sharding.schedule import Schedule, group_rows, segments
from jaxmp.sharding.storage import in_layer_order, in_stage_order
from jaxmp.sharding.tracing import staging
from jaxmp.types import PyTree


class Run(NamedTuple):
    """Consecutive layers of one group, which a runner walks in one go."""

    group: int
    rows: slice  # of the group's arrays
    layers: range  # of the stack


class _Inputs(NamedTuple):
    """What a runner hands to each layer."""

    state: nnx.State
    past: Entries
    row: jax.Array | None  # in its group, if the layer needs to know


_Walked = list[tuple[Run, Outputs]]


class Stack(nnx.Module):
    """`count` blocks made by `build(rngs)`, applied in turn: scanned, unrolled, or on stages as a pipeline.

    `stack.block` holds them all: each of its arrays has a leading `layers` axis. Checkpoints store the
    layers one by one, under the same paths as an `nnx.List` of blocks. For blocks that differ, see `mixed`.
    """

    def __init__(self, build: Build, count: int, *, rngs: nnx.Rngs) -> None:
        self._add_groups([build] * whole_number("The number of layers", count), rngs)

    @staticmethod
    def mixed(builds: Sequence[Build], *, rngs: nnx.Rngs) -> "Stack":
        """A layer for each of `builds`, as in `Stack.mixed([dense] + [sparse] * 45, rngs=rngs)`.

        The layers that are made by one function form a group, and are stacked together.
        """
        if not builds or not all(map(callable, builds)):
            raise JaxmpError("Stack.mixed takes a list with a function for each layer, such as [dense, sparse].")
        return _MixedStack(builds, rngs)

    def _add_groups(self, builds: Sequence[Build], rngs: nnx.Rngs) -> None:
        distinct = list(dict.fromkeys(builds))
        self.group_of_layer = tuple(distinct.index(build) for build in builds)
        for group, build in enumerate(distinct):
            setattr(self, group_name(group), stacked(build, self.group_of_layer, group, rngs.params()))

    def __len__(self) -> int:
        return len(self.group_of_layer)

    @property
    def count(self) -> int:
        return len(self)

    def __call__(
        self,
        x: jax.Array,
        *args: object,
        cache: Cache | None = None,
        states: list[jax.Array] | None = None,
        **kwargs: object,
    ) -> Any:
        """`x = block(x, *args, **kwargs)` for each block. Each block's input is appended to `states`.

        A block may return `(x, extras)`, where `extras` is any tree of arrays, such as a router's load. The stack then
        returns `(x, extras)` too, and each array has a leading axis for the layers that gave one.
        """
        arguments = Arguments(args, kwargs)
        if isinstance(cache, FixedCache):
            return _with_extras(*self._walk_cache(cache, x, arguments))

        call = BlockCall(states is not None, records_events=bool(taps.active()), records_usage=usage.is_recording())
        if placement_of(self).stages > 1 and staging() and cache is None:
            x, walked = self._walk_stages(call, x, arguments)
        else:
            x, walked = self._walk_runs(call, x, arguments, cache)

        extras = []
        for run, outputs in walked:
            self._report(run, outputs)
            extras.append(outputs.extras)
            if states is not None and outputs.block_input is not None:
                states.extend(jnp.unstack(outputs.block_input))
        if cache is not None:
            cache.layers = [_take(outputs.entries, row) for run, outputs in walked for row in range(len(run.layers))]
        return _with_extras(x, extras)

    def _walk_runs(
        self, call: BlockCall, x: jax.Array, arguments: Arguments, cache: Cache | None
    ) -> tuple[jax.Array, _Walked]:
        walked = []
        for run in self._runs():
            x, outputs = self._walk(run, call, x, arguments, cache)
            walked.append((run, outputs))
        return x, walked

    def _walk(
        self, run: Run, call: BlockCall, x: jax.Array, arguments: Arguments, cache: Cache | None
    ) -> tuple[jax.Array, Outputs]:
        """Apply the layers of one run, with the runner that the execution names."""
        graphdef = nnx.graphdef(self._group(run.group))
        state = self._true_state(run.group)
        origins = origins_in(nnx.merge(graphdef, state)) if staging() else {}

        def layer(x: jax.Array, inputs: _Inputs) -> tuple[jax.Array, Outputs]:
            past = None if cache is None else inputs.past
            return call(graphdef, inputs.state, x, arguments, past, origins, inputs.row)

        def cast(inputs: _Inputs) -> _Inputs:
            block = nnx.merge(graphdef, inputs.state, copy=True)
            cast_weights(block)
            return inputs._replace(state=nnx.state(block))

        past: Entries = {}
        if cache is not None and cache.layers:
            past = jax.tree.map(lambda *parts: jnp.stack(parts), *(cache.layers[number] for number in run.layers))
        rows = jnp.arange(run.rows.start, run.rows.stop) if origins else None
        inputs = _Inputs(state if self._is_whole_group(run) else _take(state, run.rows), past, rows)

        execution = execution_of(self)
        count = len(run.layers)
        if not staging():
            return runners.eager(layer, x, inputs, count)
        if execution.unrolled:
            quantized, sharded = bool(quantization_of(self)), not placement_of(self).single_device
            return runners.unrolled(execution, layer, x, inputs, count, cast, quantized=quantized, sharded=sharded)
        return runners.scanned(execution, layer, x, inputs, count)

    def _walk_stages(self, call: BlockCall, x: jax.Array, arguments: Arguments) -> tuple[jax.Array, _Walked]:
        """Apply each segment as a pipeline."""
        walked = []
        for segment in segments(self.group_of_layer):
            series = [segment.layers_at(position) for position in range(len(segment.period))]
            blocks = [self._on_stages(layers) for layers in series]
            x, by_position = pipelined(setup_of(self), call, blocks, segment.repeats, x, arguments)
            if len(series) == 1:
                walked.append((self._run_of(series[0]), by_position[0]))
                continue
            for row in range(segment.repeats):
                for layers, outputs in zip(series, by_position, strict=True):
                    layer = range(layers[row], layers[row] + 1)
                    walked.append((self._run_of(layer), _take(outputs, slice(row, row + 1))))
        return x, walked

    def _walk_cache(self, cache: FixedCache, x: jax.Array, arguments: Arguments) -> tuple[jax.Array, list[PyTree]]:
        """One loop for each segment. The layers at one position of its pattern share the arrays of their cache."""
        extras = []
        first = 0
        for segment in segments(self._kind_of_layer()):
            series = [self._series(segment.layers_at(position), arguments) for position in range(len(segment.period))]
            x, by_position = cache.walk(series, first, segment.repeats, x)
            first += len(series)
            extras += [_take(extra, slice(row, row + 1)) for row in range(segment.repeats) for extra in by_position]
        return x, extras

    def _series(self, layers: range, arguments: Arguments) -> Layer:
        """These like layers, as a function that reads the weights of one from the group's arrays."""
        group = self.group_of_layer[layers.start]
        graphdef = nnx.graphdef(self._group(group))
        state = self._true_state(group)
        rows = [self.group_of_layer[:number].count(group) for number in layers]
        stride = rows[1] - rows[0] if len(rows) > 1 else 0

        def layer(x: jax.Array, index: Index, cache: LayerCache) -> tuple[jax.Array, PyTree]:
            row = rows[0] + stride * index
            block = nnx.merge(graphdef, jax.tree.map(partial(take_layer, index=row), state), copy=True)
            self._specialise(block, layers.start)
            if execution_of(self).decoding:
                keep_experts_stacked(block, state, jnp.asarray(row))
            y, extras = split_result(block(x, *arguments.args, **arguments.kwargs, cache=cache))
            return y.astype(x.dtype), extras

        return layer

    def _kind_of_layer(self) -> tuple[int, ...]:
        """Layers of one kind differ only in their weights."""
        return self.group_of_layer

    def _specialise(self, block: nnx.Module, number: int) -> None:
        """Make a block of the layer's group into one of its kind."""

    def _on_stages(self, layers: range) -> nnx.Module:
        """A block that holds these layers, of one position in a segment's pattern, with equal rows for each stage."""
        placement = placement_of(self)
        stages = placement.stages
        group = self.group_of_layer[layers.start]
        start = group_rows(self.group_of_layer, group, stages).starts[layers.start]
        rows = slice(start, start + Schedule(len(layers), stages).rows)

        def own_rows(array: jax.Array) -> jax.Array:
            if len(array) == stages * (rows.stop - rows.start):
                return array
            return array.reshape(stages, -1, *array.shape[1:])[:, rows].reshape(-1, *array.shape[1:])

        graphdef, state = nnx.split(self._group(group))
        return nnx.merge(graphdef, jax.tree.map(own_rows, in_stage_order(state, placement)), copy=True)

    def _true_state(self, group: int) -> nnx.State:
        """The group's arrays in their true shapes, with the layers in order."""
        state = nnx.state(self._group(group))
        return in_layer_order(state, placement_of(self)) if staging() else unpadded(state)

    def _report(self, run: Run, outputs: Outputs) -> None:
        """Pass on what the layers have recorded and changed."""
        if recording := taps.active():
            recording.events.append(taps.Repeated(outputs.events, len(run.layers), run.layers.start))
        usage.report_stacked(outputs.usages)
        if outputs.changed:
            self._update_state(run, outputs.changed)

    def _update_state(self, run: Run, changed: dict[int, jax.Array]) -> None:
        """Keep what the layers changed, such as the counters of their random streams."""
        leaves, structure = jax.tree.flatten(nnx.state(self._group(run.group)), is_leaf=is_padded)
        for index, new in changed.items():
            old = leaves[index]
            new = new if self._is_whole_group(run) else unpadded(old).at[run.rows].set(new)
            leaves[index] = old.holding(new) if isinstance(old, Padded) else new
        update = nnx.filter_state(jax.tree.unflatten(structure, leaves), nnx.Not(nnx.Param))
        nnx.update(self._group(run.group), update)

    def _group(self, group: int) -> nnx.Module:
        return getattr(self, group_name(group))

    def _is_whole_group(self, run: Run) -> bool:
        return len(run.layers) == self.group_of_layer.count(run.group)

    def _runs(self) -> list[Run]:
        runs = []
        for _, members in itertools.groupby(range(len(self)), lambda number: self.group_of_layer[number]):
            numbers = list(members)
            runs.append(self._run_of(range(numbers[0], numbers[-1] + 1)))
        return runs

    def _run_of(self, layers: range) -> Run:
        group = self.group_of_layer[layers.start]
        first_row = self.group_of_layer[: layers.start].count(group)
        return Run(group, slice(first_row, first_row + len(layers)), layers)

    def groups(self) -> list[tuple[nnx.Module, list[int]]]:
        """Each group's stacked block, and the numbers of its layers."""
        groups = sorted(set(self.group_of_layer))
        return [(self._group(group), layers_of(self.group_of_layer, group)) for group in groups]

    def truncate(self, count: int) -> None:
        """Keep only the first `count` layers."""
        groups = self.groups()
        self.group_of_layer = self.group_of_layer[:count]
        for group, (block, _) in enumerate(groups):
            kept = self.group_of_layer.count(group)
            if not kept:
                delattr(self, group_name(group))
                continue
            nnx.update(block, _take(unpadded(nnx.state(block)), slice(kept)))
            if len(groups) > 1:
                set_group(block, self.group_of_layer, group)


class _MixedStack(Stack):
    def __init__(self, builds: Sequence[Build], rngs: nnx.Rngs) -> None:
        self._add_groups(builds, rngs)


def stages_of(model: nnx.Module) -> int:
    """The stages of the model's pipelines. Without a `Stack` it has none."""
    has_stack = any(isinstance(module, Stack) for _, module in nnx.iter_modules(model))
    return placement_of(model).stages if has_stack else 1


def _take(tree: PyTree, index: int | slice) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _with_extras(x: jax.Array, extras: list[PyTree]) -> jax.Array | tuple[jax.Array, PyTree]:
    given = [tree for tree in extras if tree is not None]
    if not given:
        return x
    if len(set(map(jax.tree.structure, given))) > 1:
        raise JaxmpError("The blocks of a Stack return different kinds of extra outputs. Give them one structure.")
    return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), *given)
