"""XLA's options for a program, given to its `jit` so that no other code in the process is affected.

Releases rename and drop options, so each is tried on an empty program first. An option that the user has set in
XLA_FLAGS is left alone.
"""

import functools
import os
import re

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmp.sharding.placement import Placement
from jaxmp.types import Device

CompilerOptions = dict[str, str | bool | int]

_COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter")
_COMBINED_BYTES = 256 * 2**20

CPU: CompilerOptions = {
    # Otherwise state that is updated in place is copied, and temporaries live longer than needed.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
# Use YNNPACK only for these. For a large reduction, it would write each elementwise operand to memory.
_LIBRARY_CALLS = ("LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT", "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION")
CPU_TRAINING: CompilerOptions = {"xla_cpu_experimental_ynn_fusion_type": ",".join(_LIBRARY_CALLS)}
_COPYING_PASSES = (
    "tree_reduction_rewriter",  # a step's sums must stay in one kernel with the slice of their weight
    "while-loop-invariant-code-motion",  # it would convert a whole stack of 16-bit weights before the loop
)
CPU_DECODING: CompilerOptions = {
    **CPU_TRAINING,
    "xla_disable_hlo_passes": ",".join(_COPYING_PASSES),
    # LLVM vectorises several sums at once only if it may reorder additions. NaN and infinity keep their meaning.
    "xla_cpu_enable_fast_math": True,
    **{f"xla_cpu_fast_math_honor_{name}": True for name in ("nans", "infs", "division", "functions")},
}
GPU_TRAINING: CompilerOptions = {
    # Autotuning would take most of the time to compile, so cuBLAS selects each matmul's kernel.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # Tiling a softmax that has dropout takes XLA half a minute for each layer that it sees, and saves little.
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}
GPU_UNROLLED: CompilerOptions = {
    "xla_gpu_dot_merger_threshold_mb": 0,  # to merge matmuls that share an input, each step would copy their weights
}
GPU_DECODING: CompilerOptions = {
    **GPU_UNROLLED,
    "xla_disable_hlo_passes": "reshape-mover",  # after it, XLA wants a transposed copy of some stacked weights
}
# On a mesh, XLA's own matmul kernels copy each layer's weight out of its stack, and cuBLAS reads it in place.
GPU_MESH_DECODING: CompilerOptions = {"xla_gpu_enable_triton_gemm": False}
GPU_MESH: CompilerOptions = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    **{f"xla_gpu_{name}_combine_threshold_bytes": _COMBINED_BYTES for name in _COLLECTIVES},
}
# A layer's collectives overlap its neighbour's arithmetic.
GPU_PIPELINING: CompilerOptions = {f"xla_gpu_pipeline_{name}": "COLLECTIVE_PIPELINING_MODE_ON" for name in _COLLECTIVES}


def compiler_options(
    placement: Placement, *, training: bool, decoding: bool = False, unrolled: bool = False, quantized: bool = False
) -> CompilerOptions:
    """The options for a top-level program. JAX refuses them for a `jit` inside another."""
    if placement.device is None:
        return {}
    set_by_user = set(re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", "")))
    return {
        name: value
        for name, value in _select_options(placement, training, decoding, unrolled, quantized).items()
        if name not in set_by_user and accepts(placement.device, name, value)
    }


def _select_options(
    placement: Placement, training: bool, decoding: bool, unrolled: bool, quantized: bool
) -> CompilerOptions:
    options: CompilerOptions = {}
    if placement.platform == "cpu":
        options |= CPU
        if training:
            options |= CPU_TRAINING
        if decoding:
            options |= CPU_DECODING
    elif placement.platform == "gpu":
        if not placement.single_device:
            options |= GPU_MESH
        if training:
            options |= GPU_TRAINING
        if unrolled and not placement.fsdp:  # under FSDP a matmul reads the result of an all-gather
            options |= GPU_UNROLLED
        if decoding:
            options |= GPU_DECODING
        if decoding and not placement.single_device and not quantized:  # cuBLAS cannot dequantize as it reads
            options |= GPU_MESH_DECODING
        if training and placement.replicas > 1:
            options |= GPU_PIPELINING
    return options


@functools.cache
def accepts(device: Device, name: str, value: str | bool | int) -> bool:
    """Whether this release of XLA knows the option."""
    where = NamedSharding(Mesh(np.array([device]), "one"), PartitionSpec())
    options: dict = {name: value}  # JAX annotates the values as str or bool, but takes numbers too
    try:
        with jax.set_mesh(None):
            jax.jit(_try_option).lower(jax.ShapeDtypeStruct((), np.float32, sharding=where)).compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _try_option(x: jax.Array) -> jax.Array:
    """Named for JAX's log of compilations."""
    return x
