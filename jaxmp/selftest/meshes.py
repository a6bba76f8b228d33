"""Every mesh that the devices can form, both ways of running the layers, and packing, against one device."""

import dataclasses
from functools import partial

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxmp.analysis.collectives import collectives_of
from jaxmp.selftest.outcome import Checks, Outcome
from jaxmp.selftest.tiny import TinyJob
from jaxmp.training.step import TrainStep

# A device's share may be this many times an even one: 13 heads split unevenly, and norms are not split.
_SLACK = 1.6
_FEWEST_SUMMED_BYTES = 4096  # more than the scalars of the loss and the gradients' norm


def mesh_shapes(count: int) -> list[tuple[int, int]]:
    """Each (data, model) that uses all of `count` devices."""
    return [(data, count // data) for data in range(1, count + 1) if count % data == 0]


def squarest_mesh(count: int) -> tuple[int, int]:
    """The (data, model) whose sizes are nearest to each other."""
    shapes = mesh_shapes(count)
    return shapes[(len(shapes) - 1) // 2]


def mesh_name(data: int, model: int, fsdp: bool = False) -> str:
    return f"data={data},model={model}" + (" fsdp" if fsdp else "")


def mesh_checks(job: TinyJob) -> Checks:
    if len(job.devices) == 1:
        yield "every mesh against one device", partial(Outcome, verdict="skipped", note="there is only one device")
        return
    for data, model in mesh_shapes(len(job.devices)):
        yield mesh_name(data, model), partial(_check_mesh, job, data, model, fsdp=False)
        if data > 1:
            yield mesh_name(data, model, fsdp=True), partial(_check_mesh, job, data, model, fsdp=True)


def runner_checks(job: TinyJob) -> Checks:
    def check() -> Outcome:
        return job.compare_with_one_device(job.start(job.mesh(), runner="unrolled"))

    yield "unrolled against scanned", check


def packing_checks(job: TinyJob) -> Checks:
    data, model = squarest_mesh(len(job.devices))

    def check() -> Outcome:
        return job.compare_with_one_device(job.start(job.mesh(data, model)), packed=True)

    yield f"packed on {mesh_name(data, model)} against padded", check


def _check_mesh(job: TinyJob, data: int, model: int, *, fsdp: bool) -> Outcome:
    mesh = job.mesh(data, model)
    step = job.start(mesh, fsdp=fsdp)
    values = job.compare_with_one_device(step)
    if values.failed:
        return values
    split, note = _is_split(job, step, mesh, fsdp)
    return dataclasses.replace(values, verdict="ok" if split else "mismatch", note=note)


def _is_split(job: TinyJob, step: TrainStep, mesh: Mesh, fsdp: bool) -> tuple[bool, str]:
    """Whether weights and work are sharded, and a note. Devices that each did the whole job would be right too."""
    weights = jax.tree.leaves(nnx.state(step.model, nnx.Param))
    on_one_device = sum(weight.addressable_shards[0].data.size for weight in weights)
    held = on_one_device / sum(weight.size for weight in weights)
    ways = mesh.size if fsdp else mesh.shape["model"]
    if held > _SLACK / ways:
        return False, f"not split: a device holds {held:.0%} of the weights, where 1/{ways} is due"

    # Along an axis that shares the work, devices have partial sums to add up.
    compiled = step.lower(job.batch(0)).compile()
    sums = [each for each in collectives_of(compiled, mesh) if each.kind in ("all-reduce", "reduce-scatter")]
    for axis, size in mesh.shape.items():
        summed = sum(each.bytes for each in sums if each.crosses(axis))
        if size > 1 and summed < _FEWEST_SUMMED_BYTES:
            return False, f"not split: no partial sums cross the {axis} axis"
    return True, f"a device holds {held:.0%} of the weights"
