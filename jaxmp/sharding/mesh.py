"""The device mesh. It has `data` and `model`, and may have `stage`, `expert`, `context` and a user's own axes."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from jaxmp.errors import JaxmpError, warn, whole_number
from jaxmp.types import Device

AXES = ("data", "model")  # every mesh has these
STAGE = "stage"
CONTEXT = "context"
KNOWN_AXES = (STAGE, "data", "expert", CONTEXT, "model")  # in the order of the devices: from the least traffic up


def make_mesh(
    data: int = 1,
    model: int = 1,
    *,
    stage: int = 1,
    context: int = 1,
    expert: int = 1,
    devices: Sequence[Device] | None = None,
) -> Mesh:
    """A mesh of as many devices as the product of the sizes, taken from the start of `devices` (default: all).

    `data` splits the batch, `model` each layer's width, `stage` the layers, and `context` the sequence. `expert` splits
    a sparse layer's experts, and elsewhere the batch. A mesh has those last three only if they are above 1.

    One size may be -1, to use every device. Neighbouring devices share `model`, which carries the most traffic, and
    the stages lie furthest apart. With several processes, each gives an equal share of the devices.
    """
    pool = list(jax.devices() if devices is None else devices)
    sizes = _filled({STAGE: stage, "data": data, "expert": expert, CONTEXT: context, "model": model}, len(pool))
    needed = math.prod(sizes.values())
    chosen = _from_every_process(pool, needed, model) if devices is None else pool[:needed]
    return _auto_mesh(np.array(chosen).reshape(tuple(sizes.values())), tuple(sizes))


def mesh_shape(sizes: Mapping[str, int]) -> dict[str, int]:
    """The axes that a mesh of these sizes has, in their order. A size that is not given is 1."""
    return {axis: sizes.get(axis, 1) for axis in KNOWN_AXES if axis in AXES or sizes.get(axis, 1) != 1}


def _filled(given: Mapping[str, int], available: int) -> dict[str, int]:
    """The mesh's checked shape, with a -1 replaced by the size that uses all `available` devices."""
    for name, size in given.items():
        if size != -1:
            whole_number(f"The mesh's {name} size (unless -1, to fill)", size)
    sizes = mesh_shape(given)
    filling = [name for name, size in sizes.items() if size == -1]
    if len(filling) > 1:
        raise JaxmpError(f"Only one of {' and '.join(filling)} can be -1. Give the other a size.")
    needed = abs(math.prod(sizes.values()))
    if needed > available:
        described = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise JaxmpError(
            f"A mesh of {described} needs {needed} devices, but there are {available}. "
            f"Choose sizes whose product is at most {available}, or try the mesh on CPU devices by setting "
            f"JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES={needed} PJRT_NPROC={4 * needed} before JAX starts."
        )
    if not filling:
        return sizes
    if available % needed:
        raise JaxmpError(
            f"-1 cannot fill the mesh: {available} devices do not divide by {needed}. "
            f"Write {available // needed} in its place to leave some devices out."
        )
    return mesh_shape(sizes | {filling[0]: available // needed})


def _from_every_process(pool: list[Device], needed: int, model: int) -> list[Device]:
    """`needed` devices, an equal share from each process, with those of one machine next to each other."""
    # A GPU's slice is its machine, which may run several processes.
    pool = sorted(pool, key=lambda device: (getattr(device, "slice_index", 0), device.process_index))
    groups = [list(group) for _, group in itertools.groupby(pool, lambda device: device.process_index)]
    share, left = divmod(needed, len(groups))
    if needed < len(pool) and (left or share > min(map(len, groups))):
        raise JaxmpError(
            f"A mesh of {needed} devices cannot take an equal share from each of {len(groups)} processes, which "
            f"have {len(pool)} in all. Use a multiple of {len(groups)}, or start fewer processes."
        )
    if 1 < model < share and share % model and len(groups) > 1:
        warn(f"model={model} does not divide a host's {share} devices, so it crosses hosts, which is slow.")
    if needed == len(pool):
        return pool
    return [device for group in groups for device in group[:share]]


def as_mesh(mesh: Mesh | None) -> Mesh:
    """A user's `mesh=` argument as a mesh that takes constraints. None is one device."""
    if mesh is None:
        return make_mesh(devices=jax.local_devices())
    if not isinstance(mesh, Mesh) or not set(AXES) <= set(mesh.axis_names):
        raise JaxmpError(
            f"mesh must be a jax.sharding.Mesh with the axes 'data' and 'model', not {mesh!r}. "
            "Build one with jaxmp.make_mesh(data=..., model=...)."
        )
    return _auto_mesh(mesh.devices, mesh.axis_names)


def check_cpu_threads(mesh: Mesh) -> None:
    """Warn if CPU devices could run out of threads, which ends the process.

    XLA may start a collective while a loop's are still under way. Each holds a thread until all devices have
    arrived, and there may be as few threads as devices.
    """
    devices = [device for device in mesh.local_devices if device.platform == "cpu"]
    if len(devices) > 1 and "PJRT_NPROC" not in os.environ and (os.cpu_count() or 1) < 2 * len(devices):
        warn(
            f"{len(devices)} CPU devices may have too few threads, and abort in a rendezvous. "
            f"Set PJRT_NPROC={4 * len(devices)} before JAX starts."
        )


def _auto_mesh(devices: np.ndarray, names: Sequence[str]) -> Mesh:
    # jax.make_mesh gives Explicit axes, which refuse sharding constraints.
    return Mesh(devices, tuple(names), axis_types=(AxisType.Auto,) * len(names))
