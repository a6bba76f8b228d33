"""Attention in Triton, with jaxmp's own dropout masks, any described mask, and a relative bias.

The kernels see a mask as one interval of keys for each query, and one segment id for each query and key. XLA computes
those, and from them the range of tiles that each program must visit.
"""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.kernels.attention.call import AttentionCall
from jaxmp.kernels.attention.mask_and_bias import RelativeBias
from jaxmp.kernels.checkpoint_names import ATTENDED
from jaxmp.kernels.triton_launch import get_block_size, has_large_shared_memory, launch_kernel

_KERNELS = "jaxmp.kernels.attention.triton_kernels"
_MAX_TILE_SIZE = 128  # every tile size divides it
_INT32 = np.iinfo(np.int32)
_PADDING_SEGMENT = _INT32.min


@dataclass(frozen=True)
class Tiles:
    """A kernel's tile of scores, `queries` by `keys`, and its launch options."""

    queries: int
    keys: int
    warps: int = 4
    stages: int = 2


class KernelTiles(NamedTuple):
    forward: Tiles
    query_gradient: Tiles  # square, for the gradient of a bias
    key_gradient: Tiles


class _Intervals(NamedTuple):
    """The mask as int32 arrays [batch, queries or keys], padded to whole tiles. Keys count an adapter's slots too."""

    positions: jax.Array  # each query's index in the whole sequence
    starts: jax.Array  # its first key
    ends: jax.Array  # one past its last
    query_segments: jax.Array | None
    key_segments: jax.Array | None


def supports_call(call: AttentionCall) -> bool:
    """A mask or bias of one entry a score is left to cuDNN. A relative bias needs each tile's queries in order."""
    terms = call.terms
    if terms.mask.dense is not None:
        return False
    return terms.bias is None or (isinstance(terms.bias, RelativeBias) and terms.stripes is None)


def select_tiles(capability: int, head_dim: int) -> KernelTiles:
    if head_dim > 128 or (head_dim > 64 and not has_large_shared_memory(capability)):
        return KernelTiles(Tiles(64, 32), Tiles(32, 32), Tiles(32, 32))
    return KernelTiles(Tiles(64, 64), Tiles(64, 64), Tiles(32, 64))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(capability: int, call: AttentionCall) -> jax.Array:
    """One device's `call`, on a GPU of this compute `capability`."""
    output, _ = _run_forward(capability, call)
    return output


def _run_forward(capability: int, call: AttentionCall) -> tuple[jax.Array, tuple[AttentionCall, jax.Array, jax.Array]]:
    batch, length, heads, head_dim = call.queries.shape
    statistics = jax.ShapeDtypeStruct((batch, heads, round_up(length, _MAX_TILE_SIZE)), jnp.float32)
    tiles = select_tiles(capability, head_dim).forward
    results = _launch("forward_kernel", capability, call, tiles, {}, (call.queries, statistics))
    output, logsumexp = (checkpoint_name(x, ATTENDED) for x in results)
    return output, (call, output, logsumexp)


def _run_backward(
    capability: int, residuals: tuple[AttentionCall, jax.Array, jax.Array], d_output: jax.Array
) -> tuple[AttentionCall]:
    """Two kernels, since summing the queries' gradients across programs would not be deterministic."""
    call, output, logsumexp = residuals
    batch, length, heads, head_dim = call.queries.shape
    _, query_tiles, key_tiles = select_tiles(capability, head_dim)
    bias = call.terms.bias
    diagonal_count = 1
    if isinstance(bias, RelativeBias):
        _, width = _get_bias_extent(call, query_tiles.queries, query_tiles.keys)
        diagonal_count = width + query_tiles.keys
    tile_count = round_up(length, _MAX_TILE_SIZE) // query_tiles.queries
    diagonal_sums = jax.ShapeDtypeStruct((batch, heads, tile_count, diagonal_count), jnp.float32)

    inputs = {"d_output_ptr": d_output, "logsumexp_ptr": logsumexp}
    outputs = call.queries, logsumexp, diagonal_sums
    d_queries, delta, d_diagonals = _launch(
        "query_gradient_kernel", capability, call, query_tiles, inputs | {"output_ptr": output}, outputs
    )
    d_keys, d_values = _launch(
        "key_gradient_kernel", capability, call, key_tiles, inputs | {"delta_ptr": delta}, (call.keys, call.values)
    )
    d_bias = None
    if isinstance(bias, RelativeBias):
        origin, _ = _get_bias_extent(call, query_tiles.queries, query_tiles.keys)
        indices = _get_bias_indices(call, np.arange(diagonal_count) - origin - query_tiles.keys)
        one_hot = indices[:, None] == jnp.arange(bias.values.shape[1])  # a scatter-add would not be deterministic
        d_table = jnp.matmul(d_diagonals.sum((0, 2)), one_hot.astype(jnp.float32), precision="highest")
        d_bias = RelativeBias(d_table.astype(bias.values.dtype))
    no_gradients = jax.tree.map(lambda _: None, call).replace_terms(bias=d_bias)
    return (dataclasses.replace(no_gradients, queries=d_queries, keys=d_keys, values=d_values),)


attend.defvjp(_run_forward, _run_backward)


def _launch(
    kernel: str, capability: int, call: AttentionCall, tiles: Tiles, inputs: dict[str, jax.Array], outputs: tuple
) -> Any:
    """Run one of the three kernels, with the parameters that they share. The keys' has a program for each key tile."""
    batch, length, heads, head_dim = call.queries.shape
    _, slots, kv_heads, _ = call.keys.shape
    terms, dropout = call.terms, call.dropout
    by_keys = kernel == "key_gradient_kernel"
    intervals = _compute_intervals(call)
    visited = _find_visited_tiles(intervals, tiles, slots, terms.adapter_slots)
    loop_bounds = _get_loop_bounds(visited.mT if by_keys else visited)
    bias_strip, bias_origin = _make_bias_strip(call, tiles, transposed=by_keys)
    seeds = None if dropout is None else jnp.broadcast_to(jnp.stack([dropout.first, dropout.second], 1), (batch, 2))
    shared_inputs = {
        "query_ptr": call.queries,
        "key_ptr": call.keys,
        "value_ptr": call.values,
        "interval_ptr": jnp.stack([x for x in intervals[:4] if x is not None], 1),
        "key_segment_ptr": intervals.key_segments,
        "loop_bound_ptr": loop_bounds,
        "bias_ptr": bias_strip,
        "seed_ptr": seeds,
        "head_index_ptr": call.head_indices,
    }
    return launch_kernel(
        f"{_KERNELS}:{kernel}",
        capability,
        shared_inputs | inputs,
        outputs,
        (loop_bounds.shape[1], kv_heads if by_keys else heads, batch),
        query_count=length,
        key_count=slots,
        kv_head_count=kv_heads,
        sequence_length=length if terms.stripes is None else terms.stripes.length,
        GROUP_SIZE=heads // kv_heads,
        HEAD_DIM=head_dim,
        SCALE=call.scale,
        ADAPTER_SLOTS=terms.adapter_slots,
        HAS_SEGMENTS=intervals.key_segments is not None,
        BIAS_ORIGIN=bias_origin,
        BIAS_WIDTH=0 if bias_strip is None else bias_strip.shape[2],
        DROPOUT_RATE=0.0 if dropout is None else float(dropout.rate),
        DROPOUT_THRESHOLD=0 if dropout is None else dropout.threshold,
        PADDING=_MAX_TILE_SIZE,
        BLOCK_Q=tiles.queries,
        BLOCK_K=tiles.keys,
        BLOCK_D=get_block_size(head_dim, 256),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


def _compute_intervals(call: AttentionCall) -> _Intervals:
    terms = call.terms
    mask = terms.mask
    batch, length, _, _ = call.queries.shape
    positions = jnp.arange(length)
    if terms.stripes is not None:
        positions = terms.stripes.first_query(positions // terms.stripes.rows) + positions % terms.stripes.rows
    starts = jnp.zeros_like(positions) if terms.reach is None else jnp.maximum(terms.reach.first_key(positions), 0)
    ends = jnp.full((1, length), terms.token_slots)
    if mask.causal:
        prefix_length = 0 if mask.prefix_length is None else mask.prefix_length[:, None]
        ends = jnp.minimum(ends, jnp.maximum(positions + 1, prefix_length))
    if terms.key_lengths is not None:
        ends = jnp.minimum(ends, terms.key_lengths[:, None])
    if terms.query_lengths is not None:
        ends = jnp.where(positions < terms.query_lengths[:, None], ends, 0)

    def pad_to_tiles(x: jax.Array, before: int = 0, fill: int = 0) -> jax.Array:
        x = jnp.broadcast_to(x.astype(jnp.int32), (batch, x.shape[-1]))
        return pad_to(x, 1, round_up(before + x.shape[1], _MAX_TILE_SIZE), before, fill)

    query_segments = key_segments = None
    if mask.segments is not None or mask.keys is not None:
        segments = jnp.zeros((1, terms.token_slots)) if mask.segments is None else mask.segments
        segments = jnp.asarray(segments, jnp.int32)
        query_segments = pad_to_tiles(jnp.take(segments, positions, axis=1, mode="clip"))
        if mask.keys is not None:
            segments = jnp.where(mask.keys, segments, _PADDING_SEGMENT)
        key_segments = pad_to_tiles(segments, terms.adapter_slots, _PADDING_SEGMENT)
    starts, ends = (pad_to_tiles(x + terms.adapter_slots) for x in (starts, ends))
    return _Intervals(pad_to_tiles(positions), starts, ends, query_segments, key_segments)


def _find_visited_tiles(intervals: _Intervals, tiles: Tiles, slots: int, adapter_slots: int) -> jax.Array:
    """[batch, query tiles, key tiles]: False where no query of the tile sees any of its keys."""

    def get_range(low: jax.Array, high: jax.Array, is_used: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """For each tile of `size`, the least of `low` and the greatest of `high` among the entries in use."""
        low, high, is_used = (x.reshape(len(x), -1, size) for x in (low, high, is_used))
        return jnp.where(is_used, low, _INT32.max).min(2), jnp.where(is_used, high, _INT32.min).max(2)

    sees_keys = intervals.starts < intervals.ends
    first_keys = jnp.arange(0, round_up(slots, _MAX_TILE_SIZE), tiles.keys)
    start, end = get_range(intervals.starts, intervals.ends, sees_keys, tiles.queries)
    visited = (start[..., None] < first_keys + tiles.keys) & (first_keys < end[..., None])
    queries, keys = intervals.query_segments, intervals.key_segments
    if queries is not None and keys is not None:
        query_min, query_max = get_range(queries, queries, sees_keys, tiles.queries)
        key_min, key_max = get_range(keys, keys, keys != _PADDING_SEGMENT, tiles.keys)
        visited &= (query_min[..., None] <= key_max[:, None]) & (query_max[..., None] >= key_min[:, None])
    return visited | (first_keys < adapter_slots)


def _get_loop_bounds(visited: jax.Array) -> jax.Array:
    """[batch, programs, 2]: the first visited tile along the last axis, and one past the last."""
    indices = jnp.arange(visited.shape[2])
    return jnp.stack([jnp.where(visited, indices, len(indices)).min(2), jnp.where(visited, indices + 1, 0).max(2)], 2)


def _make_bias_strip(call: AttentionCall, tiles: Tiles, *, transposed: bool) -> tuple[jax.Array | None, int]:
    """[heads, rows of a tile, width], of which each tile's bias is a slice of columns; and the main diagonal's column.

    The rows are queries, or if `transposed`, keys. Tiles further from the diagonal than the strip's ends equal those.
    """
    bias = call.terms.bias
    if not isinstance(bias, RelativeBias):
        return None, 0
    rows, columns = (tiles.keys, tiles.queries) if transposed else (tiles.queries, tiles.keys)
    origin, width = _get_bias_extent(call, rows, columns)
    distances = jnp.arange(width) - origin - jnp.arange(rows)[:, None]
    return bias.values[:, _get_bias_indices(call, -distances if transposed else distances)], origin


def _get_bias_extent(call: AttentionCall, rows: int, columns: int) -> tuple[int, int]:
    """The origin and the width of a strip for tiles of `rows` by `columns`."""
    assert isinstance(call.terms.bias, RelativeBias)
    max_distance = call.terms.bias.values.shape[1] // 2 + call.terms.adapter_slots
    unit = math.gcd(rows, columns)
    origin = round_up(max_distance + columns, unit)
    return origin, origin + round_up(max_distance + rows, unit) + columns


def _get_bias_indices(call: AttentionCall, distances: jax.Array | np.ndarray) -> jax.Array:
    """The entry of the bias for each of `distances`, which are a slot's index minus a query's."""
    assert isinstance(call.terms.bias, RelativeBias)
    max_distance = call.terms.bias.values.shape[1] // 2
    return jnp.clip(distances - call.terms.adapter_slots, -max_distance, max_distance) + max_distance
