"""What the kernels need to know of a device."""

import jax

from jaxmp.types import Device

AMPERE = 80
HOPPER = 90
BLACKWELL = 100


def get_compute_capability(device: Device | None) -> int:
    """That of an NVIDIA GPU, as 90 for 9.0; or 0 for any other device."""
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    minor = minor.rstrip("af")  # the suffixes of architecture-specific features
    return 10 * int(major) + int(minor) if major.isdigit() and minor.isdigit() else 0


def is_present(device: Device | None) -> bool:
    """Whether this process can run a GPU kernel on `device`. A GPU that is only described to the compiler cannot."""
    return device is not None and device.platform == "gpu" and device in jax.local_devices()
