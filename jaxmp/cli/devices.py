"""The mesh of `--mesh`."""

import math
import os
from typing import TYPE_CHECKING, NamedTuple

from jaxmp.errors import JaxmpError, unknown

if TYPE_CHECKING:
    from jax.sharding import Mesh

_MOST_CPU_DEVICES = 16  # a larger mesh without GPUs would only be a typing mistake


class MeshSizes(NamedTuple):
    """A size of -1 takes all the devices that are left."""

    data: int = 1
    expert: int = 1
    model: int = 1
    stage: int = 1
    context: int = 1

    @property
    def least_devices(self) -> int:
        return abs(math.prod(self))


def read_mesh(text: str | None) -> MeshSizes:
    """The sizes in "data=2,model=4"."""
    if not text:
        return MeshSizes()
    sizes: dict[str, int] = {}
    for item in text.split(","):
        name, _, size = (part.strip() for part in item.partition("="))
        if not size.removeprefix("-").isdecimal() or name in sizes:
            raise JaxmpError(f"--mesh takes each axis once with its size, such as data=2,model=4, not {text!r}.")
        if name not in MeshSizes._fields:
            raise unknown("mesh axis", name, MeshSizes._fields)
        sizes[name] = int(size)
    return MeshSizes(**sizes)


def open_mesh(text: str | None, processes: int = 1, *, offer: bool = True, cache: bool = True) -> "Mesh":
    """The mesh that `text` describes, over the devices of all `processes`.

    offer: make as many CPU devices as the mesh needs. That is only possible before JAX has started.
    cache: turn on the compilation cache.
    """
    sizes = read_mesh(text)

    import jax

    from jaxmp.sharding.compilation_cache import enable_compilation_cache
    from jaxmp.sharding.mesh import make_mesh

    if offer:
        offer_cpu_devices(sizes.least_devices // processes)
    if cache:
        enable_compilation_cache()
    if sizes.least_devices > _MOST_CPU_DEVICES and jax.default_backend() == "cpu" and jax.device_count() == 1:
        raise JaxmpError(
            f"--mesh {text} needs {sizes.least_devices} devices, but there is no GPU, and the commands make at most "
            f"{_MOST_CPU_DEVICES} CPU devices. Choose a smaller mesh, or set JAX_NUM_CPU_DEVICES."
        )
    return make_mesh(**sizes._asdict())


def offer_cpu_devices(count: int) -> None:
    """Have JAX make `count` CPU devices, unless the user has chosen a number, and give them enough threads."""
    import jax

    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and 1 < count <= _MOST_CPU_DEVICES:
        jax.config.update("jax_num_cpu_devices", count)
    devices = jax.config.values["jax_num_cpu_devices"]
    if devices > 1:
        # Each collective that a device waits in holds a thread, and XLA starts as few as one a device.
        os.environ.setdefault("PJRT_NPROC", str(max(4 * devices, os.cpu_count() or 1)))


def mesh_flag(mesh: "Mesh") -> str:
    return ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())


def describe_mesh(mesh: "Mesh") -> str:
    device = mesh.devices.flat[0]
    plural = "s" if mesh.size > 1 else ""
    if device.platform == "cpu":
        kind = f"CPU device{plural}"
    else:
        kind = f"{device.platform.upper()}{plural} ({device.device_kind})"
    return f"Using {mesh.size} {kind} as the mesh {mesh_flag(mesh)}"
