"""Memory and time by arithmetic alone. The search ranks by them, and the time in a plan is this estimate too."""

import math
from dataclasses import replace
from types import SimpleNamespace

from jaxmp.analysis.counting import StateBytes
from jaxmp.analysis.flow import Flow
from jaxmp.analysis.links import Communication
from jaxmp.analysis.options import Options
from jaxmp.analysis.sending import replicated
from jaxmp.dtypes import FLOATS
from jaxmp.gpus import GPU, PCIE
from jaxmp.kernels.attention.api import why_not_fused

# Shares of the data sheet's FLOP/s in training. These and the passes below are fitted to the steps in docs/plan.md.
_MATMUL_EFFICIENCY = 0.73
_GROUPED_MATMUL_EFFICIENCY = 0.5
_FUSED_ATTENTION_EFFICIENCY = 0.3
_PREFILL_EFFICIENCY = 0.45  # the same in decoding
_READ_EFFICIENCY = 0.7  # of the data sheet's bandwidth, in decoding
_LATENCY = 2e-5  # seconds for each collective
# How often a training step reads or writes each byte.
_ACTIVATION_PASSES = 10
_WEIGHT_PASSES = 4  # casts and copies, in each forward and backward pass
_UPDATE_PASSES = 3  # of the gradients and the optimizer state
_SCORE_PASSES = 18  # of the portable attention's float32 scores
_PIPELINE_WEIGHT_PASSES = 6  # each tick copies its chunk's weights, and adds to their gradients
_REMAT_TRAFFIC = 1.25  # recomputing adds this factor to the activations' traffic
_FORWARD_SHARE = 1 / 3  # of the FLOPs of both passes
_ATTENTION_MATMULS = 6  # two forward and four backward, each with the FLOPs of the scores
_SCORE_BYTES = 4

_DECODING_OVERHEAD = 1.05  # the memory of generation, over its weights and KV cache
_LIVE_BLOCKS = 2.5  # the activations of the block at work and their gradients, in units of one block's
_TABLE_BYTES = 6  # of scratch for each weight of the embedding table: a 16-bit copy and a float32 gradient
_STREAM_COPIES = 6  # of a whole pass's activations, before and after a pipeline


def estimate_memory(flow: Flow, state: StateBytes) -> float:
    """The bytes on a device at the peak."""
    work, options = flow.work, flow.options
    if work.generation is not None:
        return _DECODING_OVERHEAD * state.on_device
    table = work.axis_lengths.get("vocab", 0) * work.hidden_size * _TABLE_BYTES / (options.model * options.stage)
    saved = _saved_activations(flow) * flow.chunk / work.blocks
    one_block = _activations(flow, replace(options, remat=False)) / work.blocks
    activations = (saved + _LIVE_BLOCKS * one_block) / flow.microbatches
    if flow.stages > 1:
        return state.on_device + table + activations + _pipeline_memory(flow, state)
    # FSDP holds the all-gathered weights of two blocks: the one at work and the next.
    gathered = 2 * _unsharded_weights(options, state) / work.blocks if options.fsdp else 0
    return state.on_device + table + activations + gathered


def _pipeline_memory(flow: Flow, state: StateBytes) -> float:
    """A stage's cast weights and their float32 gradients, a chunk's copies, and the activations that wait."""
    options = flow.options
    cast = _unsharded_weights(options, state) * FLOATS[options.dtype].itemsize / flow.work.param_dtype(options).itemsize
    gradients = 0.0
    if options.fsdp or options.shard_optimizer:
        gradients = sum(each.gradients * each.copies for each in replicated(options, state))
    if flow.passes > 1:
        gradients += state.gradients
    chunk = 2 * cast * flow.chunk * flow.stages / flow.work.blocks
    of_a_pass = flow.stream_bytes / flow.passes
    inputs = of_a_pass / options.model * flow.ticks / flow.in_flight
    around = _STREAM_COPIES * of_a_pass / (options.model if options.sequence_parallel else 1)
    return cast + gradients + chunk + inputs + around


def _unsharded_weights(options: Options, state: StateBytes) -> float:
    """The bytes of a device's weights without FSDP's split."""
    return sum(each.weights * (each.copies if options.fsdp else 1) for each in replicated(options, state))


def estimate_seconds(flow: Flow, gpu: GPU, state: StateBytes, communication: Communication) -> float:
    """Collectives, matrix products and memory traffic, one after the other: nothing is taken to overlap."""
    work, options = flow.work, flow.options
    seconds = communication.collectives * _LATENCY + communication.seconds(gpu, options.mesh_sizes)
    peak_flops = gpu.flops_float32 if options.dtype == "float32" else gpu.flops_16_bit

    if work.generation is not None:
        # Each new token reads the weights and the KV cache. Each token of the prompt costs two FLOPs a weight.
        sharing_rows = math.ceil(work.rows / options.data)
        unread = state.expert_weights * (1 - work.chosen_share) ** sharing_rows  # the experts that no row chooses
        reading = work.new_tokens * (state.weights - unread + state.cache) / (_READ_EFFICIENCY * gpu.bandwidth)
        prompt_tokens = work.tokens * flow.share_of_a_block * flow.width_shards
        used = state.weights + state.expert_weights * (options.expert * work.chosen_share - 1)
        prefill_flops = 2 * prompt_tokens * used / work.param_dtype(options).itemsize
        return seconds + reading + prefill_flops / (_PREFILL_EFFICIENCY * peak_flops)

    is_fused = _has_fused_attention(flow, gpu)
    own_share = flow.own_blocks / work.blocks
    flops = _flops(flow) * flow.share_of_a_block * own_share
    moved = _estimate_activation_traffic(flow, is_fused) * own_share + _estimate_state_traffic(flow, state)
    offloading = 2 * state.host / PCIE  # to the device and back
    return seconds + flops / (_estimate_efficiency(flow, is_fused) * peak_flops) + moved / gpu.bandwidth + offloading


def _has_fused_attention(flow: Flow, gpu: GPU) -> bool:
    if flow.options.attention == "portable":
        return False
    device = SimpleNamespace(compute_capability="{}.{}".format(*gpu.capability), device_kind=gpu.name)
    return why_not_fused(device, FLOATS[flow.options.dtype], flow.work.axis_lengths.get("head_dim", 0)) is None


def _estimate_efficiency(flow: Flow, is_fused: bool) -> float:
    """The share of the peak FLOP/s over all matmuls. What is recomputed is taken to have the same mix of kernels."""
    work, options = flow.work, flow.options
    passes = work.passes(replace(options, remat=False))
    total = max(passes.flops, 1)
    attention = _ATTENTION_MATMULS * passes.score_flops / total if is_fused else 0
    expert_weights = sum(each.parameters * each.per_token / each.experts for each in work.sparse)
    flops_per_weight = 4 if options.lora_rank else 6  # a frozen weight has no gradient
    grouped = min(flops_per_weight * work.tokens * expert_weights / total, 1 - attention)
    dense = 1 - attention - grouped
    return 1 / (
        dense / _MATMUL_EFFICIENCY + grouped / _GROUPED_MATMUL_EFFICIENCY + attention / _FUSED_ATTENTION_EFFICIENCY
    )


def _estimate_activation_traffic(flow: Flow, is_fused: bool) -> float:
    """The bytes of activations that the busiest device would read and write outside matmuls, over all blocks."""
    work, options = flow.work, replace(flow.options, remat=False)
    # A sparse layer copies each token once for each chosen expert. Those rows are not among the saved activations.
    routed = work.tokens * sum(each.layers * each.per_token * each.size for each in work.sparse)
    routed_bytes = routed * FLOATS[options.dtype].itemsize * flow.share_of_a_block
    moved = _ACTIVATION_PASSES * (_activations(flow, options) + routed_bytes)
    if not is_fused:
        score_count = work.passes(options).score_flops / (2 * work.axis_lengths.get("head_dim", 1))
        moved += _SCORE_PASSES * _SCORE_BYTES * score_count * flow.share_of_a_block
    return moved * _REMAT_TRAFFIC if flow.options.remat or flow.stages > 1 else moved


def _estimate_state_traffic(flow: Flow, state: StateBytes) -> float:
    """The bytes of weights, gradients and optimizer state that a device reads and writes outside matmuls."""
    moved: float = _WEIGHT_PASSES * state.weights * flow.passes
    moved += _UPDATE_PASSES * (state.gradients + state.optimizer + state.host)
    if flow.stages > 1:
        weights = _unsharded_weights(flow.options, state)
        moved += _PIPELINE_WEIGHT_PASSES * weights * flow.microbatches / (1 - flow.bubble)
    return moved


def _flops(flow: Flow) -> float:
    """Of a step on all devices, with what is recomputed."""
    work, options = flow.work, flow.options
    if flow.stages > 1 and flow.chunk == 1:  # recomputing the chunk is recomputing the block
        options = replace(options, remat=False)
    flops: float = work.passes(options).flops
    if flow.stages > 1:
        flops += _FORWARD_SHARE * work.passes(replace(options, remat=False)).flops
    if options.expert > 1 and not options.remat:
        # Where tokens travel, the experts' first two products are recomputed even without remat.
        flops += (
            2 * work.tokens * sum(2 * each.layers * each.per_token * each.size * each.width for each in work.sparse)
        )
    return flops


def _saved_activations(flow: Flow) -> float:
    """The bytes that the busiest device would save for the backward pass, over all microbatches and all blocks."""
    options = flow.options
    recomputed = flow.work.passes(options).inside_experts if options.expert > 1 else 0
    return _activations(flow, options) - recomputed * flow.share_of_a_block


def _activations(flow: Flow, options: Options) -> float:
    passes = flow.work.passes(options)
    copies = 1 if options.sequence_parallel else options.model  # of the residual stream
    return (passes.between_blocks * copies + passes.inside_blocks) * flow.share_of_a_block
