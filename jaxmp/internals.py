"""Every use of a private or unstable API of JAX, jaxlib, Triton, Orbax and etils.

When a release moves one of them, this is the only module to change, and tests/test_internals.py says which it was.
Each is imported where it is used, so that its loss breaks one feature and not the whole package.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxmp.types import Device, PyTree

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr, Primitive

# Orbax keeps values of up to this many bytes in its store's index, and not in data files.
ORBAX_INLINE_BYTES = 1024


def current_trace() -> object:
    """A token for the innermost active transformation, such as `jit`, `scan` or `vmap`. Compare two with `==`."""
    from jax.extend.core import get_opaque_trace_state

    return get_opaque_trace_state()


class MatrixProduct(NamedTuple):
    flops: int  # of all its runs, if it is in a scan or a shard_map
    scopes: str  # the names of the `jax.named_scope`s around it


def matrix_products(jaxpr: "Jaxpr") -> Iterator[MatrixProduct]:
    """Every `dot_general` of a traced program, at any depth."""
    from jax.extend.core import jaxprs_in_params

    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            left: Any = equation.invars[0].aval
            result: Any = equation.outvars[0].aval
            (contracted, _), _ = equation.params["dimension_numbers"]
            flops = 2 * result.size * math.prod(left.shape[dim] for dim in contracted)
            yield MatrixProduct(flops, str(equation.source_info.name_stack))
        repeats = 1
        if equation.primitive.name == "scan":
            repeats = equation.params["length"]
        elif equation.primitive.name == "shard_map":  # its body is one device's work
            names = equation.params["newly_manual_axes"]
            repeats = math.prod(equation.params["mesh"].shape[name] for name in names)
        for inner in jaxprs_in_params(equation.params):
            for product in matrix_products(inner):
                yield MatrixProduct(product.flops * repeats, f"{equation.source_info.name_stack}/{product.scopes}")


def primitives_of(jaxpr: "Jaxpr") -> set[str]:
    """The names of a traced program's operations, at any depth. An array that is written out in it is "constant"."""
    from jax.extend.core import Literal, jaxprs_in_params

    names = set()
    for equation in jaxpr.eqns:
        names.add(equation.primitive.name)
        if any(isinstance(operand, Literal) and np.ndim(operand.val) for operand in equation.invars):
            names.add("constant")
        for inner in jaxprs_in_params(equation.params):
            names |= primitives_of(inner)
    return names


def constants_of(traced: jax.stages.Traced) -> Iterator[object]:
    """The values that a traced program has captured, at any depth."""
    from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

    def inside(jaxpr: "Jaxpr") -> Iterator[object]:
        for equation in jaxpr.eqns:
            yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
            for parameter in equation.params.values():
                if isinstance(parameter, ClosedJaxpr):
                    yield from parameter.consts
            for inner in jaxprs_in_params(equation.params):
                yield from inside(inner)

    yield from traced.jaxpr.consts
    yield from inside(traced.jaxpr.jaxpr)


def cudnn_packed_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    offsets: jax.Array,
    lengths: jax.Array,
    scale: float,
    is_causal: bool,
    window: int | None = None,
) -> jax.Array:
    """cuDNN's attention within each of a row's documents, which `jax.nn.dot_product_attention` does not offer.

    The inputs are [batch, seq, heads, head_dim]. `lengths` is [batch, documents] and `offsets` is
    [batch, documents + 1], with -1 in the unused places. It needs a Hopper GPU or a later one.
    """
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    return dot_product_attention(
        queries,
        keys,
        values,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=scale,
        mask_type=MaskType.PADDING_CAUSAL if is_causal else MaskType.PADDING,
        sliding_window_length=window,
    )


def get_cudnn_version() -> int | None:
    """That of the cuDNN library that JAX has loaded, if any."""
    from jax._src.lib import cuda_versions

    try:
        return None if cuda_versions is None else cuda_versions.cudnn_get_version()
    except RuntimeError:
        return None


def import_jax_triton() -> Any:
    """jax-triton. It disables its CUDA backend if Triton lacks two constants, as 3.6 does. No kernel here uses them."""
    from triton.backends.nvidia import driver

    vars(driver).setdefault("TMA_TF32", 0)
    vars(driver).setdefault("TMA_DTYPE_DEVICE_TO_HOST", {})
    import jax_triton

    return jax_triton


def is_cudnn_attention(primitive: "Primitive", *_inputs: object, **_params: object) -> bool:
    """Whether `primitive` is the forward pass of cuDNN's attention. It has the signature of a remat policy."""
    return primitive.name.startswith("dot_product_attention_fwd")


class Coordinator(Protocol):
    """The key-value store and barriers that `jax.distributed` serves to every process."""

    def key_value_set(self, key: str, value: str, /) -> None: ...

    def key_value_dir_get(self, folder: str, /) -> Sequence[tuple[str, str]]:
        """The keys and values under `folder`, in any order."""

    def key_value_delete(self, key: str, /) -> None:
        """Delete `key` and everything under it."""

    def wait_at_barrier(self, name: str, timeout_ms: int, processes: Sequence[int], /) -> None: ...


def coordinator() -> Coordinator:
    """This process's client of the coordinator. It exists only after `jax.distributed.initialize`."""
    from jax._src.distributed import global_state

    client: Coordinator | None = global_state.client
    if client is None:
        raise RuntimeError("jax.distributed has not been initialised.")
    return client


@contextmanager
def bypass_compilation_cache() -> Iterator[None]:
    """Compile without reading or writing the persistent cache, or XLA's autotuning results in its directory."""
    from jax._src.config import enable_compilation_cache
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    reset_cache()  # JAX 0.11 decides only once whether the cache is in use
    try:
        with enable_compilation_cache(False):
            yield
    finally:
        reset_cache()


def compile_only_gpus(target_config: str, *, hosts: int, per_host: int) -> list[Device]:
    """GPUs to compile for, which need not exist. `target_config` is a GpuTargetConfigProto in protobuf's text form."""
    from jax.experimental import topologies

    jax.devices()  # registers the CUDA plugin
    topology = f"1x{hosts}x{per_host}"
    return topologies.get_topology_desc("", "cuda", target_config=target_config, topology=topology).devices


def new_cpu_devices(count: int) -> list[Device]:
    """CPU devices of a new client, since the number of JAX's own is fixed once it has started."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=count)
    return client.devices()


def orbax_store_config(checksum_bytes: int) -> dict[str, int | str]:
    """The OCDBT settings of the store that one of Orbax's processes writes, if each chunk ends in a checksum."""
    return {
        "max_inline_value_bytes": ORBAX_INLINE_BYTES + checksum_bytes,
        "max_decoded_node_bytes": 100_000_000,
        "manifest_kind": "single",
    }


def store_client(url: str) -> Any:
    """The fsspec file system behind `epath.Path(url)`, for what a path cannot do, such as a copy within the store."""
    from etils.epath import backend

    return backend.fsspec_backend.fs(url)


def make_orbax_checkpoint(folder: Path, stores: Sequence[Path], paths: Iterable[str]) -> None:
    """Move OCDBT stores of Zarr 3 arrays into the new folder `folder`, and make that an Orbax checkpoint.

    `paths` are the arrays' dotted names, by which the checkpoint's tree is nested. Orbax is asked to save a tree of
    placeholders, whose handler puts the stores where Orbax's own processes would have written theirs. Orbax then
    merges them and writes its metadata, as in any save. No other process takes part.

    Orbax gives the root logger a handler, so call this under `root_logger_kept`.
    """
    import orbax.checkpoint as ocp

    class MoveStores(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: object, infos: Sequence[Any], args: object = None) -> list[object]:
            for number, store in enumerate(stores):
                store.rename(Path(infos[0].parent_dir, f"ocdbt.process_{number}"))
            return []

    registry = ocp.type_handlers.create_type_handler_registry(
        (_StoredArray, MoveStores()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Orbax warns without this one
    )
    process = ocp.multihost.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, type_handler_registry=registry, multiprocessing_options=alone)
    with _without_needless_logs(), ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(_placeholder_tree(paths)))


class _StoredArray:
    """Stands for an array that is already in a store."""


def _placeholder_tree(paths: Iterable[str]) -> PyTree:
    tree: PyTree = {}
    for path in paths:
        *parents, name = path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = _StoredArray()
    return tree


@contextmanager
def _without_needless_logs() -> Iterator[None]:
    """Orbax logs the traceback of a failed write, and then raises it. It also warns if it has no stores to merge."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR and "Skipping merge" not in record.getMessage()

    logger = logging.getLogger("absl")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
