"""Compiling a job's program for a target."""

import functools
from contextlib import nullcontext
from dataclasses import replace

import jax

from jaxmp.analysis.options import Options
from jaxmp.analysis.target import Target
from jaxmp.analysis.workload import Workload
from jaxmp.internals import bypass_compilation_cache
from jaxmp.training.runner import bytes_of, choose_runner, may_unroll


def compile_step(work: Workload, target: Target, options: Options) -> jax.stages.Compiled:
    """The job's program, with its layers scanned unless `options.runner` is "unrolled"."""
    # JAX cannot load a program for a described GPU from the cache, and warns when it finds one there.
    with bypass_compilation_cache() if target.compiler == "gpu" else nullcontext():
        return work.lower(options, target.mesh(options)).compile(target.compiler_options)


def compile_job(work: Workload, target: Target, options: Options) -> tuple[str, jax.stages.Compiled]:
    """The runner that `train_step` would choose on the target, and its program."""

    @functools.cache
    def compile_with(runner: str) -> jax.stages.Compiled:
        return compile_step(work, target, replace(options, runner=runner))

    if has_choice_of_runner(work, target, options):
        estimated_bytes = work.estimate_unrolled_bytes(options, target.mesh(options))
        runner = choose_runner(estimated_bytes, lambda: bytes_of(compile_with("unrolled")), target.usable)
    else:
        runner = "scanned" if options.runner == "auto" else options.runner
    return runner, compile_with(runner)


def has_choice_of_runner(work: Workload, target: Target, options: Options) -> bool:
    """Whether `train_step` would try unrolling the layers."""
    if options.runner != "auto" or work.generation is not None:
        return False
    return may_unroll(work.model(options, target.mesh(options)))
