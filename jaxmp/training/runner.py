"""Choosing between a step whose layers are scanned and one whose layers are unrolled.

On a GPU the unrolled step moves about half the bytes. It needs more memory, and compiles for longer.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import optax
from flax import nnx

from jaxmp.errors import is_out_of_memory, unknown, warn
from jaxmp.nn.arrangement import ARRANGEMENT
from jaxmp.nn.quantized import quantization_of
from jaxmp.nn.setup import Setup, placement_of
from jaxmp.nn.stack import Stack
from jaxmp.options.training import RUNNERS
from jaxmp.sharding.hosts import Hosts
from jaxmp.training.batch import shapes_of
from jaxmp.training.loss import without_partial
from jaxmp.training.memory_estimate import estimate_unrolled_bytes
from jaxmp.training.program import Arguments, Program
from jaxmp.training.traps import warn_of_baked_weights
from jaxmp.training.weight_copies import StepFunction
from jaxmp.types import Device, PyTree

_MOST_SHAPES = 4  # without a warning. A task's own batches have two widths, and a short last batch.
_MOST_UNROLLED_LAYERS = 64  # more would take minutes to compile
# Of the free memory, for an unrolled step. Its scratch needs one free block, and the free memory may be fragmented.
_USABLE_SHARE = 0.9

type _CompileSteps = Callable[[str], list[jax.stages.Compiled]]  # from a runner to its program for each shape


class JittedSteps:
    """A program, jitted with each runner. If `runner` is "auto", it runs with the faster one that fits."""

    def __init__(
        self,
        model: nnx.Module,
        program: Program,
        runner: str,
        params: nnx.State,
        optimizer_state: optax.OptState,
        rest: nnx.State,
    ) -> None:
        self._model = model
        self._program = program
        self._runner = runner
        self._jitted = {
            "scanned": program.jit(params, optimizer_state, rest),
            "unrolled": dataclasses.replace(program, unrolled=True).jit(params, optimizer_state, rest),
        }
        self._chosen: dict[Hashable, str] = {}  # by the shapes of a batch
        self._has_users_loss = not getattr(without_partial(program.loss_fn), "__module__", "").startswith("jaxmp.")
        self._sizes: set[Hashable] = set()  # of the batches' first dimensions
        self._widths: set[Hashable] = set()  # and of their others

    def for_arguments(self, arguments: Arguments) -> StepFunction:
        shapes = shapes_of(arguments.batch)
        if shapes not in self._chosen:
            self._note_shape(arguments.batch)
            self._chosen[shapes] = self._choose(arguments, lambda runner: [self._compile(runner, arguments)])
        return self._jitted[self._chosen[shapes]]

    def compile(self, calls: Sequence[Arguments], meanwhile: Callable[[], None]) -> None:
        """Compile for the shapes of all `calls`, with one runner. The first call must be the largest.

        The programs compile concurrently, while this thread runs `meanwhile`. JAX caches each for its first call.
        """
        by_shape = {shapes_of(arguments.batch): arguments for arguments in calls}
        new_calls = {shapes: arguments for shapes, arguments in by_shape.items() if shapes not in self._chosen}
        meanwhile = functools.cache(meanwhile)

        @functools.cache
        def compile_all(runner: str) -> list[jax.stages.Compiled]:
            if jax.process_count() > 1:  # processes share autotuning results, so they must compile in the same order
                return [self._compile(runner, arguments) for arguments in new_calls.values()]
            lower = self._jitted[runner].lower
            with ThreadPoolExecutor(thread_name_prefix="jaxmp-compile") as threads:
                futures = [threads.submit(lower(*arguments).compile) for arguments in new_calls.values()]
                meanwhile()
                return [future.result() for future in futures]

        if new_calls:
            for arguments in new_calls.values():
                self._note_shape(arguments.batch)
            runner = self._choose(next(iter(new_calls.values())), compile_all)
            compile_all(runner)
            self._chosen |= dict.fromkeys(new_calls, runner)
        meanwhile()

    def _compile(self, runner: str, arguments: Arguments) -> jax.stages.Compiled:
        return self._jitted[runner].lower(*arguments).compile()

    def _note_shape(self, batch: PyTree) -> None:
        """Packing has a few shapes of its own, on purpose, so those are not counted."""
        before = max(len(self._sizes), len(self._widths))
        if isinstance(batch, Mapping):
            batch = {name: value for name, value in batch.items() if name != ARRANGEMENT}
        self._sizes.add(tuple(x.shape[:1] for x in jax.tree.leaves(batch)))
        self._widths.add(tuple(x.shape[1:] for x in jax.tree.leaves(batch)))
        if before == _MOST_SHAPES < max(len(self._sizes), len(self._widths)):
            warn(
                f"The step has been compiled for {len(self._chosen)} shapes of batch, and each new one compiles it. "
                "Pad the batches to a few lengths, with labels of -100, as jaxmp.tasks.Seq2Seq().batches does."
            )

    def _choose(self, largest: Arguments, compile_steps: _CompileSteps) -> str:
        if self._runner != "auto" or not may_unroll(self._model):
            runner = "unrolled" if self._runner == "unrolled" else "scanned"
        else:
            runner = self._choose_by_memory(largest, compile_steps)
        if self._has_users_loss and not self._chosen:  # the call will reuse this trace
            warn_of_baked_weights(self._jitted[runner].trace(*largest))
        return runner

    def _choose_by_memory(self, largest: Arguments, compile_steps: _CompileSteps) -> str:
        jax.block_until_ready(largest)  # a step in flight holds its scratch
        setup = self._program.setup
        hosts = Hosts(setup.placement.mesh)
        state = largest.params, largest.optimizer_state, largest.frozen, largest.others
        return choose_runner(
            estimate_unrolled_bytes(self._model, self._program, largest.params, state, largest.batch),
            lambda: max(map(bytes_of, compile_steps("unrolled"))),
            room_for(largest, setup),
            lambda fits: all(hosts.exchange(fits)),
        )


def check_runner(runner: str) -> str:
    if runner not in RUNNERS:
        raise unknown("runner", runner, RUNNERS)
    return runner


def may_unroll(model: nnx.Module) -> bool:
    """On a CPU, it only compiles for longer. A pipeline is always a loop, and quantising is to save memory."""
    if quantization_of(model):
        return False
    layers = sum(len(node) for _, node in nnx.iter_modules(model) if isinstance(node, Stack))
    placement = placement_of(model)
    return placement.platform == "gpu" and placement.stages == 1 and 1 < layers <= _MOST_UNROLLED_LAYERS


def choose_runner(
    estimated_bytes: int, compile_unrolled: Callable[[], int], room: int, everywhere: Callable[[bool], bool] = bool
) -> str:
    """The faster runner whose step fits in `room` bytes of a device. `everywhere` makes several processes agree.

    `compile_unrolled` returns the bytes of the compiled unrolled step. It is called only if `estimated_bytes` fit.
    """
    limit = _USABLE_SHARE * room
    if not everywhere(estimated_bytes <= limit):
        return "scanned"
    try:
        fits = compile_unrolled() <= limit
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        fits = False
    return "unrolled" if everywhere(fits) else "scanned"


def bytes_of(step: jax.stages.Compiled) -> int:
    """What a device holds while the step runs."""
    memory = step.memory_analysis()
    assert memory is not None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def room_for(arguments: PyTree, setup: Setup) -> int:
    """The bytes that a step can have on this process's fullest device, counting those that its arguments now take."""
    assert setup.placement.mesh is not None
    argument_bytes = dict.fromkeys(setup.placement.mesh.local_devices, 0)
    for array in jax.tree.leaves(arguments):
        if isinstance(array, jax.Array) and array.sharding.memory_kind == "device":
            for shard in array.addressable_shards:
                argument_bytes[shard.device] += shard.data.nbytes

    def room(device: Device) -> int:
        stats = device.memory_stats() or {}  # some allocators keep none, and then nothing is known to fit
        other_bytes = max(stats.get("bytes_in_use", 0) - argument_bytes[device], 0)
        return stats.get("bytes_limit", 0) - other_bytes

    return min(map(room, argument_bytes))
