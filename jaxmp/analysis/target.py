"""What a plan is for: some GPUs, which need not be there, and the compiler that stands for theirs."""

import functools
import importlib.util
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import psutil
from jax.sharding import Mesh

from jaxmp.analysis.options import Options
from jaxmp.errors import JaxmpError, unknown, warn
from jaxmp.gpus import GIB, GPU, USABLE, Hardware, gpu_of, other_gpu, read_gpus
from jaxmp.internals import compile_only_gpus, new_cpu_devices
from jaxmp.sharding.mesh import make_mesh
from jaxmp.types import Device


class _Core(NamedTuple):
    """A streaming multiprocessor."""

    shared_kib: int
    threads: int
    float32_units: int


_CORES = {  # by compute capability
    (7, 0): _Core(96, 2048, 64),
    (8, 0): _Core(164, 2048, 64),
    (8, 6): _Core(100, 1536, 128),
    (8, 9): _Core(100, 1536, 128),
    (9, 0): _Core(228, 2048, 128),
    (10, 0): _Core(228, 2048, 128),
    (12, 0): _Core(100, 1536, 128),
}


@dataclass(frozen=True)
class Target:
    gpu: GPU
    count: int
    compiler: str  # "gpu" or "cpu"

    def __str__(self) -> str:
        return f"{self.count} x {self.gpu.name}"

    @property
    def usable(self) -> int:
        """The bytes of a device that a job may take."""
        return int(USABLE * self.gpu.memory)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_gpu_autotune_level": 0} if self.compiler == "gpu" else {}  # autotuning runs kernels

    def devices(self) -> list[Device]:
        """Devices to compile for, but not to run on."""
        return _described_gpus(self.gpu, self.count) if self.compiler == "gpu" else _cpu_devices(self.count)

    def mesh(self, options: Options) -> Mesh:
        return make_mesh(**options.mesh_sizes, devices=self.devices())


def read_target(gpus: str | None, compiler: str | None = None, hardware: Hardware | None = None) -> Target:
    """Without `gpus`, this job's own devices. Without `compiler`, the GPU compiler if it is installed."""
    if compiler not in (None, "gpu", "cpu"):
        raise unknown("compiler", compiler, ("gpu", "cpu"))
    first = jax.local_devices()[0]
    hardware = hardware or Hardware()
    if gpus is not None:
        gpu, count = read_gpus(gpus)
    elif first.platform == "cpu":
        if compiler == "gpu":
            raise JaxmpError("This machine has no GPU to compile for. Name some, as in --gpus 8xA100-80GB.")
        memory = psutil.virtual_memory().total // jax.local_device_count()
        cpu = replace(other_gpu("CPU device", memory), per_node=jax.local_device_count())
        return Target(hardware.applied_to(cpu), jax.device_count(), "cpu")
    else:
        gpu, count = _own_gpu(first), jax.device_count()
    gpu = hardware.applied_to(gpu)
    return Target(gpu, count, _choose_compiler(gpu, count, compiler))


def has_gpu_compiler() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _own_gpu(device: Device) -> GPU:
    """Its data sheet, with as much usable memory as JAX may take here."""
    memory = int(device.memory_stats()["bytes_limit"] / USABLE)
    known = gpu_of(device.device_kind) or other_gpu("", memory)
    # A GPU's slice is its machine, which may run several processes.
    per_node = sum(getattr(each, "slice_index", 0) == getattr(device, "slice_index", 0) for each in jax.devices())
    return replace(known, name=device.device_kind, memory=memory, per_node=per_node)


def _choose_compiler(gpu: GPU, count: int, wanted: str | None) -> str:
    if wanted == "cpu" or (wanted is None and not has_gpu_compiler()):
        return "cpu"
    try:
        _described_gpus(gpu, count)
    except Exception as error:  # its type depends on how the plugin is missing or failed to start
        problem = (
            f"XLA's GPU compiler is not available ({error}). "
            'It needs the extra "plan", and on a machine without a GPU, JAX_PLATFORMS=cpu.'
        )
        if wanted == "gpu":
            raise JaxmpError(problem) from error
        warn(problem)
        return "cpu"
    return "gpu"


@functools.cache
def _described_gpus(gpu: GPU, count: int) -> list[Device]:
    per_host = gpu.per_node if count % gpu.per_node == 0 else count
    # With endless memory, XLA does not spend minutes on its own rematerialisation in order to fit.
    config = _describe(replace(gpu, memory=1000 * GIB))
    return compile_only_gpus(config, hosts=count // per_host, per_host=per_host)


@functools.cache
def _cpu_devices(count: int) -> list[Device]:
    return new_cpu_devices(count)


def _describe(gpu: GPU) -> str:
    """A GpuTargetConfigProto, in protobuf's text form."""
    major, minor = gpu.capability
    core = _CORES[gpu.capability]
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    clock_ghz = gpu.flops_float32 / (2e9 * gpu.cores * core.float32_units)  # a multiply-add is two FLOPs
    block_kib = core.shared_kib - 1 if major >= 8 else core.shared_kib  # from Ampere on, CUDA reserves 1 KiB
    return f"""
        platform_name: "CUDA"  device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 patch: 0 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {gpu.cores}  fpus_per_core: {core.float32_units}  clock_rate_ghz: {clock_ghz:.2f}
            device_memory_size: {gpu.memory}  memory_bandwidth: {int(gpu.bandwidth)}  l2_cache_size: 41943040
            shared_memory_per_block: 49152  shared_memory_per_core: {core.shared_kib * 1024}
            shared_memory_per_block_optin: {block_kib * 1024}
            threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {core.threads}
            registers_per_core_limit: 65536  registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
            thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
            driver_version: "13.0.0"  runtime_version: "12.8.0"  compile_time_toolkit_version: "12.8.0"
            dnn_version: "9.10.0"  cub_version: "3.1.2"
        }}"""
