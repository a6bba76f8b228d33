"""Judging whether a job fits from its compiled program, and searching for the options with which it does."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import jax

from jaxmp.analysis import hlo
from jaxmp.analysis.attention import describe_attention, describe_compiled_attention
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.compiling import compile_job, compile_step, has_choice_of_runner
from jaxmp.analysis.counting import CountedWorkload, StateBytes
from jaxmp.analysis.estimate import estimate_seconds
from jaxmp.analysis.flow import Flow
from jaxmp.analysis.links import Communication
from jaxmp.analysis.options import Options
from jaxmp.analysis.plan_report import Choice, Plan, Remedy, Sparse
from jaxmp.analysis.search import Candidate, Family, candidates
from jaxmp.analysis.sending import least_sent
from jaxmp.analysis.sparsity import count_active_parameters, count_parameters
from jaxmp.analysis.target import Target
from jaxmp.kernels.cross_entropy import CPU_CHUNK, GPU_CHUNK
from jaxmp.training.runner import bytes_of

Progress = Callable[[str], object]  # hears of each compilation before it starts

_SHOWN = 3
_MOST_COMPILED = 6
# An estimate of memory, as a share of a device's usable bytes.
_SAFELY_FITS = 0.9
_LIKELY_FITS = 0.97
_MAY_FIT = 1.1
_WORTH_A_TRY = 0.99  # an estimate of time, as a share of the best so far
# For the remedies.
_LORA_RANK = 8
_MOST_DOUBLINGS = 7  # of the number of GPUs


def plan_given(work: CountedWorkload, target: Target, options: Options, progress: Progress) -> Plan:
    """The plan for exactly these options."""
    return Plan.of(work, target, [_judge(work, target, options, progress)], [], considered=None)


def plan_search(
    work: CountedWorkload, target: Target, fixed: Mapping[str, object], progress: Progress, flags_only: bool = False
) -> Plan:
    """The plan for the best options that agree with `fixed`. With `flags_only`, it stops at the first that fit."""
    # Several processes must each give an equal share of their devices, which a smaller mesh may not allow.
    ranked = candidates(work, target.gpu, target.count, fixed, may_leave_some=jax.process_count() == 1)
    tried = _try_best(work, target, ranked, progress, wanted=1 if flags_only else _SHOWN, most=_MOST_COMPILED)

    fitting = [choice for choice in tried.values() if choice.fits]
    if fitting:
        fitting.sort(key=lambda choice: choice.estimated_seconds)
        best = Options(**fitting[0].options)
        if not flags_only and has_choice_of_runner(work, target, best):
            # Unrolling only saves time, in a way that the estimate does not see, so the ranking stands.
            seconds = fitting[0].estimated_seconds
            final = _judge(work, target, best, progress)
            fitting[0] = dataclasses.replace(final, estimated_seconds=min(final.estimated_seconds, seconds))
        return Plan.of(work, target, fitting[:_SHOWN], [], considered=len(ranked))

    nearest = min(tried, key=lambda candidate: tried[candidate].bytes_per_device)
    correction = max(tried[nearest].bytes_per_device / nearest.bytes, 1)
    remedies = [*_other_options(work, target, fixed, progress), *_more_gpus(work, target, fixed, correction)]
    return Plan.of(work, target, [tried[nearest]], remedies, considered=len(ranked))


def _judge(
    work: CountedWorkload, target: Target, options: Options, progress: Progress, *, quickly: bool = False
) -> Choice:
    """`quickly` does not try the unrolled step. The scanned one decides whether a job fits."""
    progress(f"Compiling {options.flags()}")
    if quickly and options.runner == "auto":
        runner, compiled = "scanned", compile_step(work, target, options)
    else:
        runner, compiled = compile_job(work, target, options)

    state = work.state_bytes(options)
    total = bytes_of(compiled)
    memory = compiled.memory_analysis()
    if memory is not None and not memory.host_argument_size_in_bytes:
        total -= state.host  # the CPU compiler does not tell the host's memory from a device's
    flow = Flow(work, options)
    trips = _trips_of_the_loss(flow, target) if work.generation is None else work.new_tokens
    collectives = collectives_of(compiled, target.mesh(options), trips)
    sent = Communication.of(collectives)
    between_nodes = round(sent.between_nodes(target.gpu, options.mesh_sizes))
    return Choice(
        flags=work.flags(options),
        options=dataclasses.asdict(options),
        fits=total <= target.usable,
        bytes_per_device=total,
        memory=_memory_parts(work, state, total),
        host_bytes_per_device=state.host,
        estimated_seconds=estimate_seconds(flow, target.gpu, state, sent),
        collectives=collectives,
        attention=_attention_note(work, target, options, compiled),
        runner=runner if work.generation is None else None,
        sparse=_sparse_costs(work, target, options, compiled, state, sent) if work.sparse else None,
        bubble=flow.bubble,
        bytes_within_nodes=round(sent.total) - between_nodes,
        bytes_between_nodes=between_nodes,
    )


def _sparse_costs(
    work: CountedWorkload,
    target: Target,
    options: Options,
    compiled: jax.stages.Compiled,
    state: StateBytes,
    sent: Communication,
) -> Sparse:
    model = work.model(options)
    training = work.generation is None
    return Sparse(
        parameters=count_parameters(model),
        active_parameters=count_active_parameters(model),
        flops=_compiled_flops(work, target, options, compiled) if training else None,
        active_flops=work.active_flops(options) // options.devices if training else None,
        bytes_sent=round(sent.total),
        least_bytes_sent=round(least_sent(Flow(work, options), state)),
    )


def _trips_of_the_loss(flow: Flow, target: Target) -> int:
    """Its loop does not name its length. It runs over all the chunks of a pass but the first."""
    chunk = GPU_CHUNK if target.compiler == "gpu" else CPU_CHUNK
    return max(math.ceil(flow.own_tokens / flow.passes / chunk) - 1, 1)


def _compiled_flops(work: CountedWorkload, target: Target, options: Options, step: jax.stages.Compiled) -> int:
    trips = _trips_of_the_loss(Flow(work, options), target)
    executed = hlo.executed(hlo.parse(step.as_text() or ""), trips)
    return round(sum(hlo.product_flops(instruction, within) * times for instruction, within, times in executed))


def _memory_parts(work: CountedWorkload, state: StateBytes, total: int) -> dict[str, int]:
    """`total`, divided among the kinds of state. The activations are what is left."""
    if work.generation is None:
        counted = {"weights": state.weights, "optimizer": state.optimizer, "gradients": state.gradients}
    else:
        counted = {"weights": state.weights, "cache": state.cache}
    parts = {}
    left = total
    for name, count in counted.items():
        parts[name] = min(count, left)  # XLA may use a gradient up before it makes the next
        left -= parts[name]
    return parts | {"activations": left}


def _attention_note(work: CountedWorkload, target: Target, options: Options, compiled: jax.stages.Compiled) -> str:
    if target.compiler == "cpu":
        return "Attention is the portable one here. On a GPU it may be a fused kernel: `explain` says."
    mesh = target.mesh(options)
    selected = describe_attention(work.model(options, mesh), options.setup(mesh, work.rules))
    return f"{selected} {describe_compiled_attention(compiled.as_text() or '')}".strip()


def _try_best(
    work: CountedWorkload, target: Target, ranked: list[Candidate], progress: Progress, *, wanted: int, most: int
) -> dict[Candidate, Choice]:
    """Compile at most `most` candidates, to find the fastest that fits, and then the best of `wanted` families in all.

    Each compilation shows how far the estimate of memory is off, and the later ones are corrected by that.
    """
    smallest = min(ranked, key=lambda candidate: candidate.bytes)
    tried: dict[Candidate, Choice] = {}
    fitted: dict[Family, Candidate] = {}  # the fastest of each
    corrections: dict[Family, float] = {}  # compiled bytes over estimated bytes

    def untried_within(share: float) -> Iterator[Candidate]:
        missed = [ratio for family, ratio in corrections.items() if family not in fitted]
        worst = max(missed, default=1)
        for each in ranked:
            if each.bytes * corrections.get(each.family, worst) <= share * target.usable and each not in tried:
                yield each

    def next_candidate() -> Candidate | None:
        if fitted:
            # A faster one that might just fit is worth a try, before any runner-up.
            best = min(candidate.seconds for candidate in fitted.values())
            bolder = next(untried_within(_MAY_FIT), None)
            if bolder is not None and bolder.seconds < _WORTH_A_TRY * best:
                return bolder
            others = (each for each in untried_within(_LIKELY_FITS) if each.family not in fitted)
            return next(others, None) if len(fitted) < wanted else None
        fastest = next(untried_within(_LIKELY_FITS), None)
        is_last_try = len(tried) == most - 1
        if fastest is not None and not is_last_try:
            return fastest
        # Nothing has fitted, so the last tries go to the smallest, and then to other families that are nearly as small.
        if smallest not in tried:
            return smallest
        near = [each for each in untried_within(_MAY_FIT) if each.family not in corrections]
        return min(near, key=lambda each: each.bytes, default=None)

    while len(tried) < most and (candidate := next_candidate()) is not None:
        choice = _judge(work, target, candidate.options, progress, quickly=True)
        tried[candidate] = choice
        corrections[candidate.family] = choice.bytes_per_device / candidate.bytes
        if choice.fits:
            fitted[candidate.family] = candidate
    return tried


def _other_options(
    work: CountedWorkload, target: Target, fixed: Mapping[str, object], progress: Progress
) -> Iterator[Remedy]:
    """The options outside the search with which the job would fit the same GPUs."""
    changes: dict[str, dict[str, object]] = {}
    if fixed.get("dtype") == "float32":
        changes["16 bits"] = {"dtype": target.gpu.half}
    if work.generation is None and not fixed.get("lora_rank"):
        if not fixed.get("offload"):
            changes["offload"] = {"offload": True}
        if work.takes_lora:
            changes["LoRA"] = {"lora_rank": _LORA_RANK}

    for name, change in changes.items():
        ranked = candidates(work, target.gpu, target.count, {**fixed, **change})
        if min(candidate.bytes for candidate in ranked) > _MAY_FIT * target.usable:
            continue
        tried = _try_best(work, target, ranked, progress, wanted=1, most=2).values()
        if fitting := [choice for choice in tried if choice.fits]:
            yield Remedy(name, fitting[-1].flags, fitting[-1].bytes_per_device, compiled=True)


def _more_gpus(
    work: CountedWorkload, target: Target, fixed: Mapping[str, object], correction: float
) -> Iterator[Remedy]:
    """The first doubling of the GPUs with which the job would fit, going by the estimates times `correction`."""
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        count = target.count * 2**doublings
        for candidate in candidates(work, target.gpu, count, fixed):
            needed = candidate.bytes * correction
            if needed <= _SAFELY_FITS * target.usable:
                yield Remedy(f"{count} GPUs", work.flags(candidate.options), round(needed), compiled=False)
                return
