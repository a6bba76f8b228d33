"""Saving a run and resuming it, on another mesh if there is one."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from jaxmp.selftest.meshes import mesh_name
from jaxmp.selftest.outcome import Arrays, Checks, Outcome, compare
from jaxmp.selftest.tiny import LIMIT, TinyJob, arrays_of, weights_of
from jaxmp.training.step import TrainStep

_STEPS = 2  # before the save, and after it


def resume_checks(job: TinyJob) -> Checks:
    count = len(job.devices)
    name = f"{mesh_name(count, 1, fsdp=True)} to {mesh_name(1, count)}" if count > 1 else "on one device"
    yield name, partial(_check_resume, job)


def _check_resume(job: TinyJob) -> Outcome:
    count = len(job.devices)
    original = job.start(job.mesh(data=count), fsdp=count > 1)
    resumed = job.start(job.mesh(model=count), seed=1)  # other weights and dropout masks, until it is restored
    for _ in range(_STEPS):
        job.advance(original)
    with tempfile.TemporaryDirectory(prefix="jaxmp-selftest-") as folder:
        original.save(Path(folder, "checkpoint"))
        resumed.restore(Path(folder, "checkpoint"))

    restored = compare(_state(resumed), _state(original), limit=0)
    if restored.failed:
        return Outcome(verdict="mismatch", figure=restored.figure, limit=0, note=f"restored state: {restored.note}")
    return compare(_continue(job, resumed), _continue(job, original), LIMIT)


def _state(step: TrainStep) -> Arrays:
    return {**weights_of(step), **arrays_of(step.optimizer_state, "optimizer"), "the step count": np.array(step.count)}


def _continue(job: TinyJob, step: TrainStep) -> Arrays:
    before = weights_of(step)
    results = {f"the loss of step {_STEPS + number}": np.array(job.advance(step)) for number in range(1, _STEPS + 1)}
    return results | {f"the change of {path}": after - before[path] for path, after in weights_of(step).items()}
