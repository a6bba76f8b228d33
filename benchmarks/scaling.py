"""Time and memory when a job grows tenfold in one way: `python -m benchmarks.scaling`.

The model is SmolLM2's shape with 3 layers and random weights, so that the longest job takes seconds.
"""

import argparse
import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import describe_machine, print_table
from benchmarks.jobs import Job
from benchmarks.worker import contest, prepared

_SHAPE = {"num_layers": 3, "vocab_size": 30000}
TRAINING = Job("smollm2-135m", _SHAPE, batch=1, length=512)
DECODING = Job("smollm2-135m", _SHAPE, batch=1, length=32, new_tokens=64)
ROWS: dict[str, tuple[Job, dict[str, Any]]] = {
    "Training, length 512 to 5,120": (TRAINING, {"length": 5120}),
    "Training, batch 1 to 10": (TRAINING, {"batch": 10}),
    "Training, 3 to 30 layers": (TRAINING, {"changes": {**_SHAPE, "num_layers": 30}}),
    "Greedy, 64 to 640 new tokens": (DECODING, {"new_tokens": 640}),
    "Greedy, batch 1 to 10": (DECODING, {"batch": 10}),
    "Greedy, 8 to 80 layers": (
        dataclasses.replace(DECODING, changes={**_SHAPE, "num_layers": 8}),
        {"changes": {**_SHAPE, "num_layers": 80}},
    ),
    "5 beams, 64 to 640 new tokens": (dataclasses.replace(DECODING, beams=5), {"new_tokens": 640}),
}


def arithmetic(job: Job) -> float:
    """The job's multiplications, up to a factor: each token meets every weight and each token before it."""
    width, layers = 576, job.changes["num_layers"]
    weights = layers * width * (960 + width + 3 * 1536) + width * job.changes["vocab_size"]
    before = job.length + job.new_tokens / 2 if job.new_tokens else job.length / 2
    return job.tokens * (weights + layers * 2 * width * before)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows, known = [], {}
    with tempfile.TemporaryDirectory() as scratch:
        for title, (job, changes) in ROWS.items():
            jobs = job, dataclasses.replace(job, **changes)
            for each in (each for each in jobs if str(each) not in known):
                known[str(each)] = contest("jaxmp", prepared("jaxmp", each, Path(scratch)))
            small, large = (known[str(each)] for each in jobs)
            rows.append(
                [
                    title,
                    f"{arithmetic(jobs[1]) / arithmetic(job):.1f}x",
                    f"{large['seconds'] / small['seconds']:.1f}x",
                    " to ".join(f"{each['memory'] / 1e9:.2f}" for each in (small, large)) + " GB",
                    " to ".join(f"{each['first'] - each['seconds']:.1f}" for each in (small, large)) + " s",
                ]
            )
    print(describe_machine("jax"))
    print_table(["Job", "Arithmetic", "Time", "Peak memory", "Compilation"], rows)


if __name__ == "__main__":
    main()
