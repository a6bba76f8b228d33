"""The norm at the start of a residual branch, as one Triton kernel in each direction.

XLA's backward pass takes three kernels, and writes float32 intermediate values between them. This one also adds the
gradient of the residual connection, so it reads each array once.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxmp.kernels import dispatch
from jaxmp.kernels.devices import get_compute_capability
from jaxmp.kernels.norm.reference import normalize
from jaxmp.kernels.triton_launch import has_triton, launch_kernel
from jaxmp.sharding.placement import Placement

_KERNELS = "jaxmp.kernels.norm.triton_kernels"
_AXES = ("batch", "seq", "embed")
_MAX_WIDTH = 16384  # a program holds whole rows in registers
_BLOCK_SIZE = 4096  # elements, unless a row has more
_MAX_BACKWARD_PROGRAMS = 256  # each writes a partial sum of the weight's gradient
_SAMPLE_TOKENS = 1100  # so that some programs take several blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Call:
    x: jax.Array  # [batch, seq, size]
    weight: jax.Array
    bias: jax.Array | None
    eps: float = field(metadata={"static": True})


_Results = tuple[jax.Array, jax.Array]  # the input itself, and its norm


def try_fused_norm(
    placement: Placement, x: jax.Array, weight: jax.Array, bias: jax.Array | None, eps: float
) -> _Results | None:
    """`x` for the residual connection, and `normalize(x, ...)` in the dtype of `x`; or None if no kernel applies."""
    if not has_triton(placement.device) or x.ndim != len(_AXES) or x.shape[-1] > _MAX_WIDTH:
        return None
    shards = _count_shards(placement, x)
    if shards[-1] > 1 or any(size % count for size, count in zip(x.shape, shards, strict=True)):
        return None
    capability = get_compute_capability(placement.device)
    call = _Call(x, weight, bias, float(eps))
    local_x: Any = jax.ShapeDtypeStruct(
        tuple(size // count for size, count in zip(x.shape, shards, strict=True)), x.dtype
    )
    candidate = dispatch.Implementation("Triton", partial(_run_kernel, Placement(), capability))
    if dispatch.select_implementation(NORM, [candidate], dataclasses.replace(call, x=local_x), placement) is None:
        return None
    return _run_kernel(placement, capability, call)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run_kernel(placement: Placement, capability: int, call: _Call) -> _Results:
    def run_on_device(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        options = _get_options(x, call)
        inputs = {"input_ptr": x, "weight_ptr": weight, "bias_ptr": bias}
        grid = (math.ceil(options["row_count"] / options["BLOCK_ROWS"]),)
        return launch_kernel(f"{_KERNELS}:forward_kernel", capability, inputs, x, grid, **options)

    tokens, replicated = _get_spec(placement, call.x), PartitionSpec()
    run = _map_over_shards(placement, run_on_device, (tokens, replicated, replicated), tokens)
    return call.x, run(call.x, call.weight, call.bias)


def _run_backward(placement: Placement, capability: int, call: _Call, gradients: _Results) -> tuple[_Call]:
    def run_on_device(x: jax.Array, d_residual: jax.Array, d_y: jax.Array, weight: jax.Array) -> _Results:
        options = _get_options(x, call)
        inputs = {"input_ptr": x, "d_residual_ptr": d_residual, "d_output_ptr": d_y, "weight_ptr": weight}
        program_count = min(math.ceil(options["row_count"] / options["BLOCK_ROWS"]), _MAX_BACKWARD_PROGRAMS)
        sums = jax.ShapeDtypeStruct((1, 1, program_count, 1 if call.bias is None else 2, x.shape[-1]), jnp.float32)
        return launch_kernel(f"{_KERNELS}:backward_kernel", capability, inputs, (x, sums), (program_count,), **options)

    # With the custom gradient outside `shard_map`, devices that hold the same tokens do not sum their gradients.
    tokens = _get_spec(placement, call.x)
    run = _map_over_shards(placement, run_on_device, (tokens, tokens, tokens, PartitionSpec()), (tokens, tokens))
    d_x, partial_sums = run(call.x, *gradients, call.weight)
    sums = partial_sums.sum((0, 1, 2))
    return (_Call(d_x, sums[0], None if call.bias is None else sums[1], call.eps),)


_run_kernel.defvjp(lambda placement, capability, call: (_run_kernel(placement, capability, call), call), _run_backward)


def _get_options(x: jax.Array, call: _Call) -> dict[str, int | float]:
    width = x.shape[-1]
    block_width = 1 << (width - 1).bit_length()
    return {
        "row_count": x.size // width,
        "WIDTH": width,
        "EPS": call.eps,
        "HAS_BIAS": call.bias is not None,
        "BLOCK_ROWS": max(_BLOCK_SIZE // block_width, 1),
        "BLOCK_WIDTH": block_width,
        "num_warps": 8 if block_width <= _BLOCK_SIZE else 16,
        "num_stages": 1,
    }


def _get_spec(placement: Placement, x: jax.Array) -> PartitionSpec:
    return PartitionSpec() if placement.single_device else placement.compute(x.shape, _AXES).spec


def _count_shards(placement: Placement, x: jax.Array) -> list[int]:
    """Along each dimension of `x`."""
    sizes = {} if placement.mesh is None else placement.mesh.shape
    spec = [*_get_spec(placement, x), None, None, None][: x.ndim]
    return [math.prod(sizes[axis] for axis in jax.tree.leaves(axes)) for axes in spec]


def _map_over_shards[T](
    placement: Placement, function: Callable[..., T], inputs: object, outputs: object
) -> Callable[..., T]:
    return function if placement.single_device else placement.shard_map(function, inputs, outputs)


def _run_reference(call: _Call) -> _Results:
    return call.x, normalize(call.x, call.weight, call.bias, call.eps)


def _make_sample(call: _Call) -> _Call:
    rng = np.random.default_rng(0)
    width = call.x.shape[-1]
    parameters: Any = rng.standard_normal((2, width), np.float32)
    x: Any = (rng.standard_normal((1, _SAMPLE_TOKENS, width), np.float32) + 1).astype(call.x.dtype)
    return _Call(x, parameters[0], None if call.bias is None else parameters[1], call.eps)


def _compute_results(run: Callable[[_Call], _Results], call: _Call) -> list[jax.Array]:
    (_, y), backward = jax.vjp(run, call)
    return [y, *jax.tree.leaves(backward((jnp.flip(call.x, 1), jnp.flip(call.x, 2).astype(y.dtype))))]


NORM = dispatch.Operation("Normalisation", _run_reference, _make_sample, _compute_results, tolerance=0.01)
