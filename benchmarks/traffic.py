"""What the training step asks of an H100's memory and links: `python -m benchmarks.traffic`. It needs no GPU."""

import argparse
import sys
import time
from dataclasses import dataclass, replace

import jax

import jaxmp
from benchmarks.harness import describe_machine, print_table
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import read_target
from jaxmp.analysis.traffic import measure_traffic
from jaxmp.analysis.workload import Workload


@dataclass(frozen=True)
class Job:
    """AdamW on `rows` x `length` tokens, all of them labelled."""

    preset: str
    rows: int
    length: int
    options: Options


_FSDP = Options(data=8, fsdp=True, dtype="bfloat16")
JOBS = {
    "1b": Job("llama-3.2-1b", 4, 1024, Options(dtype="bfloat16")),
    "7b": Job("llama-2-7b", 16, 4096, _FSDP),
    "7b-remat": Job("llama-2-7b", 16, 4096, replace(_FSDP, remat=True)),
    "glm": Job("glm-10b-chinese", 8, 640, Options(model=8, dtype="bfloat16")),
}


def measure(job: Job, runner: str) -> list[str]:
    """A row of the table."""
    start = time.perf_counter()
    work = Workload.language_modelling(jaxmp.models.preset(job.preset).build, job.rows, job.length)
    target = read_target(f"{job.options.data * job.options.model}xH100", "gpu")
    traffic = measure_traffic(work, target, replace(job.options, runner=runner))
    title = f"{job.preset}, {job.rows} x {job.length:,}, `{job.options.flags()}`"
    gigabytes = [f"{size / 1e9:.1f}" for size in (traffic.moved, traffic.sent, traffic.held)]
    return [title, runner, *gigabytes, f"{time.perf_counter() - start:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    names = parser.parse_args().jobs
    jax.config.update("jax_platforms", "cpu")
    rows = []
    for name in names:
        for runner in ("scanned", "unrolled"):
            rows.append(measure(JOBS[name], runner))
            print(*rows[-1], file=sys.stderr)
    print(describe_machine("jax"))
    print_table(["Job", "Runner", "Moved, GB", "Sent, GB", "Held, GB", "Compiling"], rows)


if __name__ == "__main__":
    main()
