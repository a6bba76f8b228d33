"""The wall time of a whole fine-tune, from the start of its process to its exit: `jaxmp train`, and TRL."""

import json
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contestants import Result
from benchmarks.harness import Clock, Process, start_worker
from benchmarks.jobs import FineTuning
from benchmarks.waves import create_environment, wait_for_process
from benchmarks.worker import encode_call

# What JAX_LOG_COMPILES logs. A program that is read from the cache has both lines.
_COMPILATION = re.compile(r"Finished XLA compilation of jit\((.*)\) in ([\d.e-]+) sec")
_CACHE_HIT = re.compile(r"compilation cache hit for 'jit_(.*?)'")
_STEP_FUNCTION = "_step"


def time_jaxmp(job: FineTuning, clock: Clock, scratch: Path) -> Result:
    """The first call with this `scratch` has an empty compilation cache, and later ones a warm one."""
    output_directory = scratch / "jaxmp-run"
    flags = {
        "task": "seq2seq",
        "model": job.model,
        "data": job.data,
        "out": output_directory,
        "steps": job.steps,
        "batch-size": job.batch,
        "learning-rate": job.learning_rate,
        "dtype": "bfloat16" if job.on_gpu else "float32",
    }
    command = [sys.executable, "-m", "jaxmp", "train", "--json", *(f"--{name}={each}" for name, each in flags.items())]
    process = Process(command, create_environment(scratch / "jaxmp-cache", job.on_gpu) | {"JAX_LOG_COMPILES": "1"})
    result = _time_process(process, clock, output_directory)
    if "seconds" in result:
        summary = json.loads("".join(line for _, line in process.stdout))
        result |= {"memory": summary["memory_bytes"], "loss": summary["loss"]}
    return result | summarize_log(process.stderr)


def time_trl(job: FineTuning, clock: Clock, scratch: Path) -> Result:
    output_directory = scratch / "trl-run"
    environment = create_environment(scratch / "trl-cache", job.on_gpu)
    process = start_worker(*encode_call("trl_trainer:train_and_save", job), output_directory, environment=environment)
    result = _time_process(process, clock, output_directory)
    return result if "skipped" in result else result | process.read_result()


def summarize_log(lines: Sequence[tuple[float, str]]) -> Result:
    """The compilations in the timestamped `lines` of `jaxmp train`, and the time at which each phase ended."""
    timeline: list[tuple[float, str]] = []
    logged_steps: list[tuple[float, str]] = []
    cached_programs: set[str] = set()
    step_compilations = 0
    other_seconds: list[float] = []
    for seconds, line in lines:
        if line.startswith("Using "):
            timeline.append((seconds, "devices ready"))
        elif match := re.match(r"step \d+", line):
            logged_steps.append((seconds, match[0]))
        elif match := _CACHE_HIT.search(line):
            cached_programs.add(match[1])
        elif match := _COMPILATION.search(line):
            name, duration = match[1], float(match[2])
            is_cached = name in cached_programs
            cached_programs.discard(name)
            if name == _STEP_FUNCTION:
                step_compilations += not is_cached
                timeline.append((seconds, f"step {'read from cache' if is_cached else 'compiled'} in {duration:.1f} s"))
            elif not is_cached:
                other_seconds.append(duration)
    timeline = sorted({*timeline, *logged_steps[:1], *logged_steps[-1:]})
    return {
        "step_compilations": step_compilations,
        "other_compilations": f"{len(other_seconds)} in {sum(other_seconds):.1f} s",
        "timeline": "; ".join(f"{seconds:.1f} s {event}" for seconds, event in timeline),
    }


def _time_process(process: Process, clock: Clock, output_directory: Path) -> Result:
    try:
        return wait_for_process(process, clock) or {"seconds": process.elapsed_seconds}
    finally:
        process.kill()
        shutil.rmtree(output_directory, ignore_errors=True)  # a checkpoint is 15 GB
