"""What a device sends, by arithmetic alone. A compiled plan counts its program's collectives instead."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from jaxmp.analysis.collectives import sent_share
from jaxmp.analysis.counting import StateBytes
from jaxmp.analysis.flow import Flow
from jaxmp.analysis.links import Communication, Route
from jaxmp.analysis.options import Options
from jaxmp.dtypes import FLOATS
from jaxmp.nn.experts.exchange import ROOM_IN_A_ROUND

_TO_EXPERTS = Route("expert", all_to_all=True)


class Replicated(NamedTuple):
    """Weights that the devices along some mesh axes share, with their bytes on a device."""

    axes: str  # written as in `Collective.axis`
    copies: int
    weights: int
    gradients: int


def replicated(options: Options, state: StateBytes) -> list[Replicated]:
    """The experts are split over `expert`, and all other weights are replicated along it too."""
    copies = options.data * options.context
    if options.expert == 1:
        return [Replicated("data,context", copies, state.weights, state.gradients)]
    other_weights = state.weights - state.expert_weights
    other_gradients = state.gradients - state.expert_gradients
    return [
        Replicated("data,context", copies, state.expert_weights, state.expert_gradients),
        Replicated("data,expert,context", copies * options.expert, other_weights, other_gradients),
    ]


def estimate_communication(flow: Flow, state: StateBytes) -> Communication:
    options = flow.options
    training = flow.work.generation is None
    sent: dict[Route, float] = defaultdict(float)
    forward_passes = _forward_passes(flow)

    # Tensor parallelism all-reduces the residual stream after attention and after the MLP, in each pass.
    all_reduces = 2 * forward_passes + 2 * training
    per_block = all_reduces
    if options.sequence_parallel and training:
        all_reduces += 1  # the backward pass gathers the inputs of both again
        per_block = 2 * all_reduces
    width_axes = "model" if training else "stage,model"
    sent[Route(width_axes)] = (
        all_reduces * flow.own_blocks * flow.stream_bytes * sent_share("all-reduce", flow.width_shards)
    )
    if flow.width_shards == 1:
        per_block = 0

    if options.expert > 1:
        # Tokens go to their experts and back, in each pass. The backward pass sends them once more, to recompute.
        all_to_alls = 2 + 3 * training + 2 * (flow.stages > 1)
        sent[_TO_EXPERTS] = all_to_alls * ROOM_IN_A_ROUND * _one_exchange(flow)
        per_block += 2 * all_to_alls  # the routing travels beside the tokens
    if options.context > 1:
        route, count = _for_attention(flow)
        sent[route] += (forward_passes + training) * flow.own_blocks * count
        per_block += 4 * (forward_passes + training)
    if not training:
        return Communication(sent, per_block * flow.work.blocks * flow.work.new_tokens)

    if flow.stages > 1:
        _add_pipeline(sent, flow, state)
    elif options.batch_shards * options.context > 1:
        per_block += 3  # two all-gathers and a reduce-scatter
    for each in replicated(options, state):
        sent[Route(each.axes)] += _for_weights(flow, each)
    return Communication(sent, per_block * flow.own_blocks * flow.microbatches + 2 * flow.ticks * flow.passes)


def least_sent(flow: Flow, state: StateBytes) -> float:
    """The bytes that a device must send on paper with these options: nothing is padded, or sent again to recompute."""
    sent = estimate_communication(Flow(flow.work, replace(flow.options, remat=False)), state).bytes
    all_to_alls = 4 if flow.work.generation is None else 2
    return sum(count for route, count in sent.items() if route != _TO_EXPERTS) + all_to_alls * _one_exchange(flow)


def _forward_passes(flow: Flow) -> float:
    """How often a block's collectives run forwards. Remat repeats only attention's, which is half of them."""
    count = 2 if flow.stages > 1 else 1
    recomputes = flow.options.remat in ("projections", True) and (flow.stages == 1 or flow.chunk > 1)
    return count + 0.5 * recomputes


def _one_exchange(flow: Flow) -> float:
    """The bytes that a device sends to take its tokens to their experts in each sparse layer, under an even load."""
    work = flow.work
    values_per_token = sum(each.layers * each.per_token * each.size for each in work.sparse)
    row_bytes = flow.own_tokens * values_per_token * FLOATS[flow.options.dtype].itemsize
    return row_bytes * flow.own_blocks / work.blocks * sent_share("all-to-all", flow.options.expert)


def _for_attention(flow: Flow) -> tuple[Route, float]:
    """What one pass of one block sends over `context`."""
    options = flow.options
    lengths = flow.work.axis_lengths
    heads = lengths.get("heads", 1)
    queries = flow.stream_bytes / options.model * sent_share("all-to-all", options.context)
    ways = options.model * options.context
    if heads % ways == 0:
        key_heads = max(lengths.get("kv_heads", heads), ways)
        return Route("context", all_to_all=True), 2 * queries * (1 + key_heads / heads)
    key_heads = max(lengths.get("kv_heads", heads), options.model)
    return Route("context"), 2 * queries * (2 + options.context * key_heads / heads)


def _add_pipeline(sent: dict[Route, float], flow: Flow, state: StateBytes) -> None:
    options = flow.options
    own_part = flow.stream_bytes / options.model
    sent[Route("stage")] += 2 * own_part * flow.ticks / flow.in_flight
    # All stages get the embeddings, the last block's output, and the gradient of each.
    sent[Route("stage")] += 4 * own_part * sent_share("all-reduce", options.stage)
    sent[Route("stage,model")] += 2 * flow.stream_bytes * sent_share("all-reduce", options.stage * options.model)
    # Along these axes, each tick adds up its chunk's gradients.
    copies = options.expert * options.context
    sharded = options.fsdp or options.shard_optimizer
    gradients = (state.gradients - state.expert_gradients) * (options.data * copies if sharded else 1)
    per_microbatch = gradients * FLOATS[options.dtype].itemsize / 4 * sent_share("all-reduce", copies)
    sent[Route("expert,context")] += per_microbatch * flow.microbatches / (1 - flow.bubble)


def _for_weights(flow: Flow, held: Replicated) -> float:
    options = flow.options
    itemsize = FLOATS[options.dtype].itemsize
    scattered = options.fsdp or options.shard_optimizer
    gradients = held.gradients * held.copies if scattered else held.gradients
    # Gradients are counted in float32, but are sent in the compute dtype.
    per_pass = gradients * itemsize / 4
    if not scattered:
        per_pass *= 2  # an all-reduce sends twice what a reduce-scatter does
    if options.fsdp:
        gathers = 2 if flow.stages == 1 else 1  # a pipeline keeps them for its backward pass
        per_pass += gathers * held.weights * held.copies * itemsize / flow.work.param_dtype(options).itemsize
    total = per_pass * flow.passes
    if options.shard_optimizer:  # the updated weights are all-gathered
        total += gradients
    return total * sent_share("all-gather", held.copies)
