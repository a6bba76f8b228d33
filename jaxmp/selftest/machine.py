"""The versions, devices and settings that a bug report needs."""

import os
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

import jax

from jaxmp import __version__

_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
    *("jax-cuda12-plugin", "nvidia-cudnn-cu12", "nvidia-nccl-cu12"),
    *("jax-cuda13-plugin", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"),
)
# By name, since the report is meant to be posted and other variables may hold secrets.
_VARIABLES = ("JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_FLAGS")


@dataclass(frozen=True)
class Machine:
    system: str
    versions: dict[str, str]
    devices: list[str]
    backend: str  # on GPUs, with CUDA's version
    variables: dict[str, str]

    def describe(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        devices = ", ".join(f"{count} x {kind}" for kind, count in Counter(self.devices).items())
        sentences = [f"{versions}, on {self.system}.", f"Devices: {devices}. Backend: {self.backend}."]
        sentences += [f"{name}={value!r}." for name, value in self.variables.items()]
        return " ".join(sentences)


def describe_machine(devices: Sequence[jax.Device]) -> Machine:
    versions = {"jaxmp": __version__, "Python": platform.python_version()}  # a clone has no package metadata
    for name in _PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return Machine(
        system=platform.platform(),
        versions=versions,
        devices=[_kind(device) for device in devices],
        backend=" ".join(devices[0].client.platform_version.split()),
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
    )


def _kind(device: jax.Device) -> str:
    capability = getattr(device, "compute_capability", None)
    return f"{device.device_kind} (compute capability {capability})" if capability else device.device_kind
