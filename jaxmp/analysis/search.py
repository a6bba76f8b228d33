"""The meshes and memory options worth compiling, ranked by estimates."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from jaxmp.analysis.counting import CountedWorkload, StateBytes
from jaxmp.analysis.estimate import estimate_memory, estimate_seconds
from jaxmp.analysis.flow import Flow
from jaxmp.analysis.options import Options
from jaxmp.analysis.sending import estimate_communication
from jaxmp.gpus import GPU
from jaxmp.sharding.axes import LAYERS

_FEWEST_TOKENS = 512  # of a row, on each device along `context`


class Family(NamedTuple):
    """The searched options that decide how the weights and the optimiser's state are sharded."""

    mesh: str
    fsdp: bool
    shard_optimizer: bool

    @classmethod
    def of(cls, options: Options) -> "Family":
        return cls(options.mesh_flag, options.fsdp, options.shard_optimizer)


@dataclass(frozen=True)
class Candidate:
    """Options, with the estimates of their memory on a device and of their time."""

    options: Options
    bytes: float
    seconds: float

    @property
    def family(self) -> Family:
        return Family.of(self.options)


def candidates(
    work: CountedWorkload, gpu: GPU, count: int, fixed: Mapping[str, object], *, may_leave_some: bool = True
) -> list[Candidate]:
    """Every combination for up to `count` GPUs that agrees with the `fixed` options, the fastest first."""
    counts = _counts_worth_using(gpu, count) if may_leave_some else [count]
    found = []
    states: dict[Family, StateBytes] = {}
    for options in _combinations(work, gpu, counts, fixed):
        family = Family.of(options)
        if family not in states:
            states[family] = work.state_bytes(options)
        state = states[family]
        flow = Flow(work, options)
        seconds = estimate_seconds(flow, gpu, state, estimate_communication(flow, state))
        found.append(Candidate(options, estimate_memory(flow, state), seconds))
    return sorted(found, key=lambda candidate: (candidate.seconds, candidate.bytes))


def _meshes(work: CountedWorkload, gpu: GPU, count: int) -> Iterator[Options]:
    """Those of exactly `count` GPUs that could pay."""
    # A model without named axes has nothing to split over `model`, and one without a `Stack` nothing over `stage`.
    in_a_node = math.gcd(count, gpu.per_node) if count > gpu.per_node else count
    widths = _divisors(in_a_node) if work.split_share else [1]
    most_stages = max(map(len, work.stacks), default=1)
    may_split_rows = work.generation is None and "heads" in work.axis_lengths
    most_parts = max(work.tokens // work.rows // _FEWEST_TOKENS, 1) if may_split_rows else 1
    # The experts are only split evenly, since the others wait for the busiest device.
    experts = math.gcd(*(each.experts for each in work.sparse)) if work.sparse else 1
    for model in widths:
        for stage in _divisors(count // model, most_stages):
            for context in _divisors(count // (model * stage), most_parts):
                left = count // (model * stage * context)
                for expert in _divisors(math.gcd(left, experts)):
                    yield Options(data=left // expert, expert=expert, model=model, stage=stage, context=context)


def _divisors(number: int, most: int | None = None) -> list[int]:
    return [divisor for divisor in range(1, min(number, most or number) + 1) if number % divisor == 0]


def _counts_worth_using(gpu: GPU, count: int) -> list[int]:
    """All the GPUs; and if that number is awkward, the smaller ones that divide a batch and the heads better."""
    if count.bit_count() == 1:
        return [count]
    power_of_two = 2 ** (count.bit_length() - 1)
    even = count - count % (gpu.per_node if count > gpu.per_node else 2)
    return sorted({count, even, power_of_two}, reverse=True)


def _combinations(
    work: CountedWorkload, gpu: GPU, counts: Sequence[int], fixed: Mapping[str, object]
) -> Iterator[Options]:
    meshes = [mesh for count in counts for mesh in _meshes(work, gpu, count)]
    for mesh in meshes:
        choices = _memory_options(work, mesh) if work.generation is None else {}
        choices |= {name: [value] for name, value in fixed.items()}
        for values in itertools.product(*choices.values()):
            options = mesh.changed(dict(zip(choices, values, strict=True)))
            # FSDP shards the optimiser's state already.
            redundant = options.fsdp and options.shard_optimizer and "shard_optimizer" not in fixed
            if not redundant:
                yield options


def _memory_options(work: CountedWorkload, mesh: Options) -> dict[str, Sequence[object]]:
    """The values of each option that make a difference to training on this mesh."""
    shards = mesh.batch_shards
    has_copies = shards * mesh.context > 1
    microbatches = [1]
    if all(len(x) == work.rows for x in jax.tree.leaves(work.batch) if x.ndim):
        microbatches += [count for count in range(2, work.rows + 1) if work.rows % (count * shards) == 0]
    if mesh.stage > 1 and len(microbatches) > 1:
        microbatches.remove(1)  # which would let the pipeline choose one of the others
    return {
        "fsdp": [False, True] if has_copies else [False],
        "shard_optimizer": [False, True] if has_copies else [False],
        "sequence_parallel": [False, True] if mesh.model > 1 else [False],
        "remat": [False, "mlp", "projections", True] if LAYERS in work.axis_lengths else [False],
        "microbatches": microbatches,
    }
