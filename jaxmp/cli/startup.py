"""Setting up JAX for a command: its memory and its CUDA plugin."""

import importlib.util
import os
import sys
import types
from pathlib import Path

from jaxmp.gpus import USABLE

_DRIVER_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")  # the last under WSL


def set_up_jax(keep_gpu_compiler: bool) -> None:
    """Defaults that suit a process that does nothing else. The user's own variables win. Call it before JAX starts."""
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # the two names may not both be set
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE))
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "4096")  # the default, 64 GB, limits offloading
    if not keep_gpu_compiler and not _has_driver():
        _hide_cuda_plugin()


def _hide_cuda_plugin() -> None:
    """Without a GPU, the plugin is only there for `plan`. In other commands it would just print a traceback."""
    if "jax" in sys.modules or importlib.util.find_spec("jax_cuda12_plugin") is None:
        return
    stand_in = types.ModuleType("jax_plugins.xla_cuda12")
    vars(stand_in)["initialize"] = lambda: None
    sys.modules[stand_in.__name__] = stand_in
    sys.modules["jax_cuda12_plugin"] = None  # type: ignore[assignment]  # None makes importing it fail


def start_with_gpu_compiler(keep_devices: bool) -> None:
    """Start JAX without taking a GPU's memory, and without the plugin's remarks on finding no GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not keep_devices or not _has_driver():
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)  # the remarks come from C++, before its log level can be set
            import jax

            jax.devices()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _has_driver() -> bool:
    return any(Path(name).exists() for name in _DRIVER_FILES) or "cuda" in os.environ.get("JAX_PLATFORMS", "")
