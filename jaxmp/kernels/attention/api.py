"""Selects the GPU kernel for an attention call."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxmp.kernels import dispatch
from jaxmp.kernels.attention import triton
from jaxmp.kernels.attention.call import AttentionCall
from jaxmp.kernels.attention.cudnn import Kernel, cudnn_attention, takes_offsets
from jaxmp.kernels.attention.cudnn_bias import attend_with_bias
from jaxmp.kernels.attention.cudnn_lengths import attend_in_chunks, attend_with_lengths, attend_with_offsets
from jaxmp.kernels.attention.validation import ATTENTION
from jaxmp.kernels.devices import AMPERE, HOPPER, get_compute_capability
from jaxmp.kernels.triton_launch import has_triton
from jaxmp.sharding.placement import Placement
from jaxmp.types import Device

MIN_QUERIES = 64  # with fewer, the scores are small and a kernel's tiles mostly empty


def why_not_fused(device: Device | None, dtype: np.dtype, head_dim: int) -> str | None:
    """What keeps the fused kernels from a layer, in words that follow "because"; or None."""
    capability = get_compute_capability(device)
    if device is None or not capability:
        return "the model is not on NVIDIA GPUs"
    if capability < AMPERE:
        return f"the fused kernels need an Ampere GPU or a later one, not {device.device_kind}"
    if dtype.itemsize != 2:
        return 'the fused kernels need dtype="bfloat16" or "float16"'
    max_head_dim = 256 if capability == HOPPER else 128
    if head_dim % 8 or head_dim > max_head_dim:
        return f"the fused kernels need heads whose width is a multiple of 8 up to {max_head_dim}, not {head_dim}"
    return None


def try_fused_attention(
    placement: Placement, call: AttentionCall, *, rounds_bias: bool, cudnn_kernel: Kernel | None = None
) -> jax.Array | None:
    """The result of the fastest kernel that supports `call` and passes validation; or None if there is none.

    Args:
        placement: on whose devices `why_not_fused` has no objection.
        call: the arguments, for all devices.
        rounds_bias: whether cuDNN may round a bias to the dtype of the queries, which is the only one that it takes.
        cudnn_kernel: replaces cuDNN's call, in a program for GPUs that are not present.
    """
    local_call = call.get_local_shapes(placement)
    candidates = _list_candidates(placement.device, local_call, rounds_bias, cudnn_kernel or cudnn_attention)
    selected = dispatch.select_implementation(ATTENTION, candidates, local_call, placement)
    return None if selected is None else call.run_sharded(placement, selected.run)


def _list_candidates(
    device: Device | None, call: AttentionCall, rounds_bias: bool, cudnn_kernel: Kernel
) -> list[dispatch.Implementation[AttentionCall]]:
    """Those that support one device's `call`, the fastest first."""

    def wrap_cudnn(name: str, method: Callable[..., jax.Array]) -> dispatch.Implementation[AttentionCall]:
        def run(call: AttentionCall) -> jax.Array:
            return method(partial(cudnn_kernel, scale=call.scale), call.queries, call.keys, call.values, call.terms)

        return dispatch.Implementation(name, run, variant=method.__name__)

    candidates = []
    if has_triton(device) and triton.supports_call(call):
        candidates.append(dispatch.Implementation("Triton", partial(triton.attend, get_compute_capability(device))))
    has_other_dtype = any(x.dtype != call.queries.dtype for x in jax.tree.leaves(call.terms.bias))
    if call.dropout is not None or (has_other_dtype and not rounds_bias):  # cuDNN draws its own dropout masks
        return candidates
    if _supports_offsets(device, call):
        candidates.insert(0, wrap_cudnn("cuDNN with document offsets", attend_with_offsets))
    method = _select_cudnn_method(call)
    candidates.insert(len(candidates) if method is attend_with_bias else 0, wrap_cudnn("cuDNN", method))
    return candidates


def _supports_offsets(device: Device | None, call: AttentionCall) -> bool:
    terms = call.terms
    mask = terms.mask
    if mask.segments is None or terms.most_segments is None or terms.adapter_slots or terms.stripes:
        return False
    if any(x is not None for x in (terms.bias, terms.key_lengths, mask.prefix_length, mask.keys, mask.dense)):
        return False
    return call.queries.size < 2**30 and takes_offsets(device)  # JAX counts the offsets in elements, as int32


def _select_cudnn_method(call: AttentionCall) -> Callable[..., jax.Array]:
    """The cheapest way to express the mask and the bias in cuDNN's terms, apart from offsets."""
    terms = call.terms
    mask = terms.mask
    if mask.segments is not None or mask.dense is not None or terms.bias is not None or terms.adapter_slots:
        return attend_with_bias
    if terms.stripes is not None or (mask.causal and call.queries.shape[1] != call.keys.shape[1]):
        return attend_with_bias
    if terms.reach is None:
        return attend_with_lengths
    if mask.keys is not None:  # moving the real tokens together would bring others into the window
        return attend_with_bias
    return attend_in_chunks if terms.reach.chunked else attend_with_lengths
