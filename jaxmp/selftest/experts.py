"""The experts' grouped matmul against NumPy, and a sparse model on a mesh against one device."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.analysis.collectives import collectives_of
from jaxmp.kernels.devices import AMPERE, get_compute_capability
from jaxmp.kernels.grouped_matmul.api import grouped_matmul
from jaxmp.kernels.grouped_matmul.groups import Groups
from jaxmp.models.mixtral import MixtralConfig
from jaxmp.selftest.fallbacks import catch_fallbacks
from jaxmp.selftest.meshes import squarest_mesh
from jaxmp.selftest.outcome import Checks, Outcome, compare
from jaxmp.selftest.tiny import TinyJob
from jaxmp.sharding.mesh import make_mesh
from jaxmp.sharding.placement import Placement

_EXPERTS = 7  # a prime, so that no usual mesh divides it
_GROUP_SIZES = (300, 0, 1, 129)
_MATRIX_SHAPE = (328, 200)  # no tile divides it
_GROUPED_MATMUL_LIMIT = 0.01


def expert_checks(devices: Sequence[jax.Device]) -> Checks:
    yield "grouped matmul", partial(_check_grouped_matmul, devices[0])
    if len(devices) == 1:
        yield "experts against one device", partial(Outcome, verdict="skipped", note="there is only one device")
        return
    model, expert = squarest_mesh(len(devices))
    yield f"{_EXPERTS} experts on expert={expert},model={model}", partial(_check, devices, expert, model)


def _check_grouped_matmul(device: jax.Device) -> Outcome:
    if get_compute_capability(device) < AMPERE:
        return Outcome(verdict="skipped", note="the Triton kernel needs an Ampere GPU or a later one")
    rng = np.random.default_rng(0)
    experts = np.repeat(np.arange(len(_GROUP_SIZES)), _GROUP_SIZES)
    x = rng.normal(size=(len(experts), _MATRIX_SHAPE[1])).astype(jnp.bfloat16)
    weight = rng.normal(size=(len(_GROUP_SIZES), *_MATRIX_SHAPE)).astype(jnp.bfloat16)
    groups = Groups(jnp.array(_GROUP_SIZES), len(x) / len(weight), Placement(make_mesh(devices=[device])))
    with catch_fallbacks() as fallbacks:  # validation covers the gradients
        actual = jax.jit(grouped_matmul)(x, weight, groups)
    expected = np.einsum("ri,roi->ro", x.astype(np.float32), weight.astype(np.float32)[experts])
    outcome = compare({"the result": np.asarray(actual)}, {"the result": expected}, _GROUPED_MATMUL_LIMIT)
    return fallbacks[0] if fallbacks else outcome


def _check(devices: Sequence[jax.Device], expert: int, model: int) -> Outcome:
    job = TinyJob(devices)
    job.config = MixtralConfig(**vars(job.config), num_experts=_EXPERTS, balance_loss=0.01)
    mesh = make_mesh(expert=expert, model=model, devices=devices)
    step = job.start(mesh)
    values = job.compare_with_one_device(step)
    if values.failed:
        return values
    collectives = collectives_of(step.lower(job.batch(0)).compile(), mesh)
    # Weights that do not divide are moved by all-to-alls too, but only the choices of experts are integers.
    if not any(each.kind == "all-to-all" and each.dtype == "s32" and each.crosses("expert") for each in collectives):
        return dataclasses.replace(values, verdict="mismatch", note="not split: no tokens cross the expert axis")
    return values
