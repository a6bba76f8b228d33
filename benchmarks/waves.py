"""Running workers in waves that fit one GPU's memory. A wave's workers compile concurrently and are timed in turn.

Each worker calls `pause` after its imports, so all of them can start at once, and again before its timed steps.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contestants import Result
from benchmarks.harness import Clock, Process, WorkerError, start_worker
from benchmarks.worker import FAILED
from jaxmp.gpus import USABLE

_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|RESOURCE_EXHAUSTED|ALLOC_FAILED|ALLOCATION_FAILED", re.IGNORECASE)
_REPLACED_VARIABLES = (
    *("JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"),
    *("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
)


@dataclass(frozen=True)
class Task:
    name: str
    arguments: Sequence[object]  # of `start_worker`
    memory: float  # its approximate peak on the GPU, in bytes


def create_environment(cache_directory: Path, on_gpu: bool = True) -> dict[str, str]:
    """For a process with one device and JAX's default allocator, whose compilers all cache in `cache_directory`."""
    environment = {name: value for name, value in os.environ.items() if name not in _REPLACED_VARIABLES}
    environment |= {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "JAX_NUM_CPU_DEVICES": "1",
        "XDG_CACHE_HOME": str(cache_directory),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / "inductor"),
        "TRITON_CACHE_DIR": str(cache_directory / "triton"),
        "HF_HUB_OFFLINE": "1",
    }
    return environment if on_gpu else environment | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def group_into_waves(tasks: Sequence[Task], memory_budget: float) -> list[list[Task]]:
    """First fit. A task that exceeds `memory_budget` runs alone."""
    waves: list[list[Task]] = []
    for task in tasks:
        for wave in waves:
            if sum(other.memory for other in wave) + task.memory <= memory_budget:
                wave.append(task)
                break
        else:
            waves.append([task])
    return waves


def run_waves(waves: Sequence[Sequence[Task]], clock: Clock, scratch: Path) -> Iterator[tuple[Task, Result]]:
    """Yield each result as soon as it exists. A task that runs out of memory beside others is retried alone."""
    retries: list[Task] = []
    with ExitStack() as stack:
        started = [{task.name: _start_task(task, wave, scratch, stack) for task in wave} for wave in waves]
        for wave, processes in zip(waves, started, strict=True):
            running = list(wave)
            # After the imports, all are resumed before any is awaited. After the first step, one is resumed at a time.
            for stage in ("import", "compile", "time"):
                if stage == "compile":
                    for task in running:
                        processes[task.name].resume()
                for task in list(running):
                    process = processes[task.name]
                    if stage == "time":
                        process.resume()
                    failure = wait_for_process(process, clock)
                    if process.is_paused and not failure:
                        continue
                    running.remove(task)
                    if failure and len(wave) > 1 and any(_OUT_OF_MEMORY.search(line) for _, line in process.stderr):
                        print(f"{task.name}: out of memory, so it will run again alone", flush=True)
                        retries.append(task)
                    else:
                        yield task, failure or process.read_result()
    if retries:
        yield from run_waves([[task] for task in retries], clock, scratch)


def wait_for_process(process: Process, clock: Clock) -> Result | None:
    """Wait until `process` pauses or exits. If it fails or times out, return a result with the reason."""
    if not (timeout := clock.allowance()):
        process.kill()
        return {"skipped": "no time left", "failed": True}
    try:
        process.wait(timeout)
    except TimeoutError as error:
        return {"skipped": str(error), "failed": True}
    except WorkerError as error:
        print(error, file=sys.stderr, flush=True)
        return {"skipped": FAILED, "failed": True}
    return None


def _start_task(task: Task, wave: Sequence[Task], scratch: Path, stack: ExitStack) -> Process:
    """JAX preallocates the task's fraction of the GPU, in proportion to its memory.

    Without preallocation, its allocator grows by doubling, and can hold twice the peak. The `cuda_async` allocator
    then releases its memory at each synchronisation, which changes a step's time.
    """
    fraction = USABLE * task.memory / sum(other.memory for other in wave)
    environment = create_environment(Path(tempfile.mkdtemp(dir=scratch)))
    environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.3f}"
    process = start_worker(*task.arguments, environment=environment)
    stack.callback(process.kill)
    return process
