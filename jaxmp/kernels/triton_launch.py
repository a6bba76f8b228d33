"""Calls a Triton kernel from JAX. Triton is imported only when a kernel is traced."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxmp.internals import import_jax_triton
from jaxmp.kernels import disk_cache
from jaxmp.kernels.devices import AMPERE, BLACKWELL, get_compute_capability
from jaxmp.sharding.tracing import abstract_array
from jaxmp.types import Device, PyTree

MISSING_TRITON = 'Triton is not installed (the extras "cuda12" and "cuda13" install it)'
MIN_DOT_SIZE = 16  # of each dimension of a `tl.dot`

type Option = int | float | str


@functools.cache
def get_triton_versions() -> tuple[str, ...]:
    """Those of Triton and jax-triton; or none, unless both are installed."""
    try:
        return tuple(map(importlib.metadata.version, ("triton", "jax-triton")))
    except importlib.metadata.PackageNotFoundError:
        return ()


def has_triton(device: Device | None) -> bool:
    return get_compute_capability(device) >= AMPERE and bool(get_triton_versions())


def has_large_shared_memory(capability: int) -> bool:
    """Whether a block can have 160 KiB, as on data center GPUs. The others give it 99."""
    return capability in (80, 90) or capability // 10 == 10


def get_block_size(size: int, maximum: int) -> int:
    """The smallest power of two that covers `size`, between `MIN_DOT_SIZE` and `maximum`."""
    return min(max(1 << (size - 1).bit_length(), MIN_DOT_SIZE), maximum)


def launch_kernel(
    name: str,
    capability: int,
    inputs: Mapping[str, jax.Array | None],
    outputs: PyTree,
    grid: tuple[int, ...],
    **options: Option,
) -> PyTree:
    """Run a kernel, and return its `outputs`.

    Args:
        name: the kernel, as "module:function".
        capability: the GPU's compute capability.
        inputs: the kernel's array parameters. None is for one that the kernel does not read with these options.
        outputs: the shapes and dtypes of its remaining pointer parameters, which it must write entirely.
        grid: the number of programs along each axis.
        options: its scalar and `constexpr` parameters, `num_warps` and `num_stages`; and `flops`, for `plan`.
    """
    if not get_triton_versions():
        raise ModuleNotFoundError(MISSING_TRITON)
    placeholder = jnp.zeros((), jnp.float32)

    @sequential_vmap
    def run(arrays: dict[str, jax.Array]) -> PyTree:
        return call_triton(name, capability, arrays, outputs, grid, options)

    return run({parameter: placeholder if x is None else x for parameter, x in inputs.items()})


def call_triton(
    name: str,
    capability: int,
    inputs: dict[str, jax.Array],
    outputs: PyTree,
    grid: tuple[int, ...],
    options: dict[str, Option],
) -> PyTree:
    """Compile the kernel, or read it from the cache, and call it."""
    output_shapes, structure = jax.tree.flatten(jax.tree.map(abstract_array, outputs))
    input_shapes = tuple((parameter, abstract_array(x)) for parameter, x in sorted(inputs.items()))
    arguments = name, capability, input_shapes, tuple(output_shapes), grid, tuple(sorted(options.items()))
    with ThreadPoolExecutor(1) as thread:  # outside the present trace and its mesh
        exported = thread.submit(_export_kernel, *arguments).result()
    return jax.tree.unflatten(structure, exported.call(*(inputs[parameter] for parameter, _ in input_shapes)))


@functools.cache
def _export_kernel(
    name: str,
    capability: int,
    inputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...],
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    grid: tuple[int, ...],
    options: tuple[tuple[str, Option], ...],
) -> jax.export.Exported:
    """The call as StableHLO that holds the kernel's PTX. JAX's own cache is read only after Triton has compiled."""
    jax_triton = import_jax_triton()  # which registers the target of the call
    key = name, capability, inputs, outputs, grid, options, get_triton_versions()
    if (cached := disk_cache.read_entry(key)) is not None:
        return jax.export.deserialize(bytearray(cached))
    parameters, shapes = zip(*inputs, strict=True)
    keywords = dict(options)
    flops = keywords.pop("flops", 0)

    def call_kernel(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return jax_triton.triton_call(
            kernel=pkgutil.resolve_name(name),
            name=name.removeprefix("jaxmp.kernels.").replace(".triton_kernels:", "_"),
            out_type=outputs,
            grid=grid,
            compute_capability=capability,
            backend_options={"ptx_version": _get_ptx_version(capability), "enable_fp_fusion": True},
            **dict(zip(parameters, arrays, strict=True)),
            cost_estimate={"flops": flops} if flops else None,
            **keywords,
        )

    allowed = [jax.export.DisabledSafetyCheck.custom_call(jax_triton.CUSTOM_CALL_TARGET_NAME)]
    serialized = jax.export.export(jax.jit(call_kernel), platforms=["cuda"], disabled_checks=allowed)(
        *shapes
    ).serialize()
    disk_cache.write_entry(key, bytes(serialized))
    return jax.export.deserialize(serialized)  # so that the program is the same with an empty and a warm cache


def _get_ptx_version(capability: int) -> int:
    """The oldest that works, since XLA assembles the PTX with its own ptxas, which may be older than Triton's."""
    if capability < BLACKWELL:
        return 84
    return 87 if capability in (100, 120) else 88
