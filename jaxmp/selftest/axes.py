"""A pipeline and a split sequence, against one device."""

import dataclasses
from functools import partial

from jaxmp.analysis.collectives import collectives_of
from jaxmp.selftest.meshes import squarest_mesh
from jaxmp.selftest.outcome import Checks, Outcome
from jaxmp.selftest.tiny import TinyJob
from jaxmp.sharding.mesh import CONTEXT, STAGE, make_mesh

# A collective that each axis must have, if it shares the work.
_EXCHANGES = {STAGE: "collective-permute", CONTEXT: "all-to-all"}


def axis_checks(job: TinyJob) -> Checks:
    if len(job.devices) == 1:
        yield (
            "stage and context against one device",
            partial(Outcome, verdict="skipped", note="there is only one device"),
        )
        return
    model, size = squarest_mesh(len(job.devices))
    for axis in _EXCHANGES:
        yield f"{axis}={size},model={model}", partial(_check, job, axis, size, model)


def _check(job: TinyJob, axis: str, size: int, model: int) -> Outcome:
    mesh = make_mesh(model=model, **{axis: size}, devices=job.devices)
    step = job.start(mesh)
    values = job.compare_with_one_device(step)
    if values.failed:
        return values
    collectives = collectives_of(step.lower(job.batch(0)).compile(), mesh)
    if not any(each.kind == _EXCHANGES[axis] and each.crosses(axis) for each in collectives):
        return dataclasses.replace(values, verdict="mismatch", note=f"not split: no activations cross the {axis} axis")
    return values
