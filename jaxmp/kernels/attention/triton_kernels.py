"""FlashAttention's three kernels. `triton.py` prepares their inputs.

Queries, keys, values and their gradients are [batch, seq, heads, HEAD_DIM]. The other arrays are padded to a multiple
of PADDING along the sequence. Scores and their logsumexp are in base 2.

interval_ptr: [batch, 3 or 4, queries]: each query's position, first key, end of keys and, with HAS_SEGMENTS, segment.
loop_bound_ptr: [batch, programs, 2]: the range of tiles that a program visits.
bias_ptr: if BIAS_WIDTH is not 0, [heads, rows of a tile, BIAS_WIDTH], with the main diagonal at BIAS_ORIGIN.
seed_ptr: [batch, 2], the words of a `DropoutMask`.
"""

import triton
import triton.language as tl

from jaxmp.kernels.dropout import GOLDEN_RATIO, MURMUR_MULTIPLIERS

_LOG2_E = tl.constexpr(1.4426950408889634)
_GOLDEN_RATIO = tl.constexpr(GOLDEN_RATIO)
_FIRST_MULTIPLIER = tl.constexpr(MURMUR_MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(MURMUR_MULTIPLIERS[1])

# fmt: off


@triton.jit
def forward_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor, interval_ptr: tl.tensor,
    key_segment_ptr: tl.tensor, loop_bound_ptr: tl.tensor, bias_ptr: tl.tensor, seed_ptr: tl.tensor,
    head_index_ptr: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, kv_head_count: tl.tensor,
    sequence_length: tl.tensor, output_ptr: tl.tensor, logsumexp_ptr: tl.tensor,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr, ADAPTER_SLOTS: tl.constexpr,
    HAS_SEGMENTS: tl.constexpr, BIAS_ORIGIN: tl.constexpr, BIAS_WIDTH: tl.constexpr, DROPOUT_RATE: tl.constexpr,
    DROPOUT_THRESHOLD: tl.constexpr, PADDING: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The grid is (query tiles, heads, batch)."""
    tile, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    head_count, padded_queries = kv_head_count * GROUP_SIZE, tl.num_programs(0) * BLOCK_Q
    first_query = tile * BLOCK_Q
    rows = first_query + tl.arange(0, BLOCK_Q)
    q_offsets, is_query = _locate_tile(batch, head, first_query, query_count, head_count, HEAD_DIM, BLOCK_Q, BLOCK_D)
    queries = tl.load(query_ptr + q_offsets, is_query, 0.0)
    position, start, end, segment = _load_intervals(interval_ptr, batch, rows[:, None], padded_queries, HAS_SEGMENTS)
    key_segment_ptr += batch * tl.cdiv(key_count, PADDING) * PADDING
    if DROPOUT_RATE > 0:
        head_state, seed = _load_seeds(seed_ptr, head_index_ptr, batch, head, sequence_length, key_count)
        row_state = head_state + (position * key_count).to(tl.uint32)

    row_max = tl.full([BLOCK_Q], -1e30, tl.float32)  # -inf would give NaN where a query sees no key
    row_sum = tl.zeros([BLOCK_Q], tl.float32)
    accumulator = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    first_tile, end_tile = _load_loop_bounds(loop_bound_ptr)
    for key_tile in range(first_tile, end_tile):
        first_key = key_tile * BLOCK_K
        columns = first_key + tl.arange(0, BLOCK_K)[None, :]
        offsets, is_key = _locate_tile(
            batch, head // GROUP_SIZE, first_key, key_count, kv_head_count, HEAD_DIM, BLOCK_K, BLOCK_D)
        scores = tl.dot(queries, tl.trans(tl.load(key_ptr + offsets, is_key, 0.0))) * (SCALE * _LOG2_E)
        scores = _add_bias(
            scores, bias_ptr, head, first_key - first_query, columns, ADAPTER_SLOTS, BIAS_ORIGIN, BIAS_WIDTH)
        scores = _mask_scores(scores, columns, start, end, segment, key_segment_ptr, ADAPTER_SLOTS, HAS_SEGMENTS)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max
        if DROPOUT_RATE > 0:
            weights = tl.where(_is_kept(row_state, columns, seed, DROPOUT_THRESHOLD), weights, 0.0)
        values = tl.load(value_ptr + offsets, is_key, 0.0)
        accumulator = tl.dot(weights.to(values.dtype), values, accumulator * rescale[:, None])

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    output = accumulator * (1 / (row_sum * (1 - DROPOUT_RATE)))[:, None]
    tl.store(output_ptr + q_offsets, output.to(output_ptr.dtype.element_ty), is_query)
    tl.store(logsumexp_ptr + (batch * head_count + head) * padded_queries + rows, row_max + tl.log2(row_sum))


@triton.jit
def query_gradient_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor, interval_ptr: tl.tensor,
    key_segment_ptr: tl.tensor, loop_bound_ptr: tl.tensor, bias_ptr: tl.tensor, seed_ptr: tl.tensor,
    head_index_ptr: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, kv_head_count: tl.tensor,
    sequence_length: tl.tensor, d_output_ptr: tl.tensor, logsumexp_ptr: tl.tensor, output_ptr: tl.tensor,
    d_query_ptr: tl.tensor, delta_ptr: tl.tensor, d_diagonal_ptr: tl.tensor,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr, ADAPTER_SLOTS: tl.constexpr,
    HAS_SEGMENTS: tl.constexpr, BIAS_ORIGIN: tl.constexpr, BIAS_WIDTH: tl.constexpr, DROPOUT_RATE: tl.constexpr,
    DROPOUT_THRESHOLD: tl.constexpr, PADDING: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The grid is (query tiles, heads, batch).

    It also writes each query's delta, the sum of weight * d_weight over its keys; and with a bias, the sums of the
    scores' gradients along each diagonal: [batch, heads, query tiles, BLOCK_K + BIAS_WIDTH].
    """
    tile, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    head_count, padded_queries = kv_head_count * GROUP_SIZE, tl.num_programs(0) * BLOCK_Q
    first_query = tile * BLOCK_Q
    rows = first_query + tl.arange(0, BLOCK_Q)
    q_offsets, is_query = _locate_tile(batch, head, first_query, query_count, head_count, HEAD_DIM, BLOCK_Q, BLOCK_D)
    queries = tl.load(query_ptr + q_offsets, is_query, 0.0)
    d_output = tl.load(d_output_ptr + q_offsets, is_query, 0.0)
    delta = tl.sum(d_output.to(tl.float32) * tl.load(output_ptr + q_offsets, is_query, 0.0).to(tl.float32), 1)
    statistic_offsets = (batch * head_count + head) * padded_queries + rows
    tl.store(delta_ptr + statistic_offsets, delta)
    logsumexp = tl.load(logsumexp_ptr + statistic_offsets)
    position, start, end, segment = _load_intervals(interval_ptr, batch, rows[:, None], padded_queries, HAS_SEGMENTS)
    key_segment_ptr += batch * tl.cdiv(key_count, PADDING) * PADDING
    if DROPOUT_RATE > 0:
        head_state, seed = _load_seeds(seed_ptr, head_index_ptr, batch, head, sequence_length, key_count)
        row_state = head_state + (position * key_count).to(tl.uint32)
    if BIAS_WIDTH > 0:
        program = (batch * head_count + head) * tl.num_programs(0) + tile
        d_diagonal_ptr += program.to(tl.int64) * (BLOCK_K + BIAS_WIDTH)
        for offset in tl.static_range(0, BLOCK_K + BIAS_WIDTH, BLOCK_K):
            tl.store(d_diagonal_ptr + offset + tl.arange(0, BLOCK_K), 0.0)
        tl.debug_barrier()

    d_queries = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    first_tile, end_tile = _load_loop_bounds(loop_bound_ptr)
    for key_tile in range(first_tile, end_tile):
        first_key = key_tile * BLOCK_K
        columns = first_key + tl.arange(0, BLOCK_K)[None, :]
        offsets, is_key = _locate_tile(
            batch, head // GROUP_SIZE, first_key, key_count, kv_head_count, HEAD_DIM, BLOCK_K, BLOCK_D)
        keys = tl.load(key_ptr + offsets, is_key, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * (SCALE * _LOG2_E)
        scores = _add_bias(
            scores, bias_ptr, head, first_key - first_query, columns, ADAPTER_SLOTS, BIAS_ORIGIN, BIAS_WIDTH)
        scores = _mask_scores(scores, columns, start, end, segment, key_segment_ptr, ADAPTER_SLOTS, HAS_SEGMENTS)
        d_weights = tl.dot(d_output, tl.trans(tl.load(value_ptr + offsets, is_key, 0.0)))
        if DROPOUT_RATE > 0:
            is_kept = _is_kept(row_state, columns, seed, DROPOUT_THRESHOLD)
            d_weights = tl.where(is_kept, d_weights * (1 / (1 - DROPOUT_RATE)), 0.0)
        d_scores = tl.exp2(scores - logsumexp[:, None]) * (d_weights - delta[:, None])
        d_queries = tl.dot(d_scores.to(keys.dtype), keys, d_queries)
        if BIAS_WIDTH > 0:
            if ADAPTER_SLOTS > 0:
                d_scores = tl.where(columns < ADAPTER_SLOTS, 0.0, d_scores)
            first_diagonal = _locate_bias(first_key - first_query, BIAS_ORIGIN, BIAS_WIDTH, BLOCK_K)
            _add_diagonals(d_diagonal_ptr + first_diagonal, d_scores, BLOCK_K)
    tl.store(d_query_ptr + q_offsets, (d_queries * SCALE).to(d_query_ptr.dtype.element_ty), is_query)


@triton.jit
def key_gradient_kernel(
    query_ptr: tl.tensor, key_ptr: tl.tensor, value_ptr: tl.tensor, interval_ptr: tl.tensor,
    key_segment_ptr: tl.tensor, loop_bound_ptr: tl.tensor, bias_ptr: tl.tensor, seed_ptr: tl.tensor,
    head_index_ptr: tl.tensor, query_count: tl.tensor, key_count: tl.tensor, kv_head_count: tl.tensor,
    sequence_length: tl.tensor, d_output_ptr: tl.tensor, logsumexp_ptr: tl.tensor, delta_ptr: tl.tensor,
    d_key_ptr: tl.tensor, d_value_ptr: tl.tensor,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr, ADAPTER_SLOTS: tl.constexpr,
    HAS_SEGMENTS: tl.constexpr, BIAS_ORIGIN: tl.constexpr, BIAS_WIDTH: tl.constexpr, DROPOUT_RATE: tl.constexpr,
    DROPOUT_THRESHOLD: tl.constexpr, PADDING: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The grid is (key tiles, key/value heads, batch). Its tiles of scores are transposed: [keys, queries]."""
    tile, kv_head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    head_count, padded_queries = kv_head_count * GROUP_SIZE, tl.cdiv(query_count, PADDING) * PADDING
    first_key = tile * BLOCK_K
    columns = first_key + tl.arange(0, BLOCK_K)[:, None]
    key_offsets, is_key = _locate_tile(batch, kv_head, first_key, key_count, kv_head_count, HEAD_DIM, BLOCK_K, BLOCK_D)
    keys = tl.load(key_ptr + key_offsets, is_key, 0.0)
    values = tl.load(value_ptr + key_offsets, is_key, 0.0)
    key_segment_ptr += batch * tl.num_programs(0) * BLOCK_K

    d_keys = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    d_values = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    first_tile, end_tile = _load_loop_bounds(loop_bound_ptr)
    for head in range(kv_head * GROUP_SIZE, (kv_head + 1) * GROUP_SIZE):
        if DROPOUT_RATE > 0:
            head_state, seed = _load_seeds(seed_ptr, head_index_ptr, batch, head, sequence_length, key_count)
        for query_tile in range(first_tile, end_tile):
            first_query = query_tile * BLOCK_Q
            rows = first_query + tl.arange(0, BLOCK_Q)[None, :]
            offsets, is_query = _locate_tile(
                batch, head, first_query, query_count, head_count, HEAD_DIM, BLOCK_Q, BLOCK_D)
            queries = tl.load(query_ptr + offsets, is_query, 0.0)
            d_output = tl.load(d_output_ptr + offsets, is_query, 0.0)
            position, start, end, segment = _load_intervals(interval_ptr, batch, rows, padded_queries, HAS_SEGMENTS)
            statistic_offsets = (batch * head_count + head) * padded_queries + rows
            scores = tl.dot(keys, tl.trans(queries)) * (SCALE * _LOG2_E)
            scores = _add_bias(
                scores, bias_ptr, head, first_query - first_key, columns, ADAPTER_SLOTS, BIAS_ORIGIN, BIAS_WIDTH)
            scores = _mask_scores(scores, columns, start, end, segment, key_segment_ptr, ADAPTER_SLOTS, HAS_SEGMENTS)
            weights = tl.exp2(scores - tl.load(logsumexp_ptr + statistic_offsets))
            kept_weights = weights
            if DROPOUT_RATE > 0:
                row_state = head_state + (position * key_count).to(tl.uint32)
                is_kept = _is_kept(row_state, columns, seed, DROPOUT_THRESHOLD)
                kept_weights = tl.where(is_kept, weights * (1 / (1 - DROPOUT_RATE)), 0.0)
            d_values = tl.dot(kept_weights.to(d_output.dtype), d_output, d_values)
            delta = tl.load(delta_ptr + statistic_offsets)
            d_scores = kept_weights * tl.dot(values, tl.trans(d_output)) - weights * delta
            d_keys = tl.dot(d_scores.to(queries.dtype), queries, d_keys)
    tl.store(d_key_ptr + key_offsets, (d_keys * SCALE).to(d_key_ptr.dtype.element_ty), is_key)
    tl.store(d_value_ptr + key_offsets, d_values.to(d_value_ptr.dtype.element_ty), is_key)


@triton.jit
def _locate_tile(
    batch: tl.tensor, head: tl.tensor, first_token: tl.tensor, length: tl.tensor, head_count: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets [BLOCK, BLOCK_D] of one head's tokens in [batch, length, heads, HEAD_DIM], and their mask."""
    tokens, channels = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_D)[None, :]
    base = ((batch.to(tl.int64) * length + first_token) * head_count + head) * HEAD_DIM
    is_valid = tokens < length - first_token
    if HEAD_DIM < BLOCK_D:
        is_valid &= channels < HEAD_DIM
    return base + (tokens * head_count * HEAD_DIM + channels), is_valid


@triton.jit
def _load_loop_bounds(loop_bound_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    loop_bound_ptr += 2 * (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))
    return tl.load(loop_bound_ptr), tl.load(loop_bound_ptr + 1)


@triton.jit
def _load_intervals(
    interval_ptr: tl.tensor, batch: tl.tensor, rows: tl.tensor, padded_queries: tl.tensor, HAS_SEGMENTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The position, first key, end of keys and segment of the queries at `rows`."""
    pointers = interval_ptr + batch * (4 if HAS_SEGMENTS else 3) * padded_queries + rows
    segment = rows
    if HAS_SEGMENTS:
        segment = tl.load(pointers + 3 * padded_queries)
    return tl.load(pointers), tl.load(pointers + padded_queries), tl.load(pointers + 2 * padded_queries), segment


@triton.jit
def _mask_scores(
    scores: tl.tensor, columns: tl.tensor, start: tl.tensor, end: tl.tensor, segment: tl.tensor,
    key_segment_ptr: tl.tensor, ADAPTER_SLOTS: tl.constexpr, HAS_SEGMENTS: tl.constexpr,
) -> tl.tensor:
    is_allowed = (columns >= start) & (columns < end)
    if HAS_SEGMENTS:
        is_allowed &= tl.load(key_segment_ptr + columns) == segment
    if ADAPTER_SLOTS > 0:
        is_allowed |= columns < ADAPTER_SLOTS
    return tl.where(is_allowed, scores, -float("inf"))


@triton.jit
def _locate_bias(
    distance: tl.tensor, BIAS_ORIGIN: tl.constexpr, BIAS_WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The strip's first column for a tile whose first column is `distance` after its first row."""
    return tl.multiple_of(tl.minimum(tl.maximum(distance + BIAS_ORIGIN, 0), BIAS_WIDTH - COLUMNS), 16)


@triton.jit
def _add_bias(
    scores: tl.tensor, bias_ptr: tl.tensor, head: tl.tensor, distance: tl.tensor, key_indices: tl.tensor,
    ADAPTER_SLOTS: tl.constexpr, BIAS_ORIGIN: tl.constexpr, BIAS_WIDTH: tl.constexpr,
) -> tl.tensor:
    if BIAS_WIDTH > 0:
        ROWS: tl.constexpr = scores.shape[0]
        COLUMNS: tl.constexpr = scores.shape[1]
        bias_ptr += head * ROWS * BIAS_WIDTH + _locate_bias(distance, BIAS_ORIGIN, BIAS_WIDTH, COLUMNS)
        bias = tl.load(bias_ptr + tl.arange(0, ROWS)[:, None] * BIAS_WIDTH + tl.arange(0, COLUMNS)[None, :])
        if ADAPTER_SLOTS > 0:
            bias = tl.where(key_indices < ADAPTER_SLOTS, 0.0, bias)
        scores += bias.to(tl.float32) * _LOG2_E
    return scores


@triton.jit
def _add_diagonals(sum_ptr: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr) -> None:
    """Add the sums of a square tile's diagonals, from -SIZE to SIZE - 1, to memory that only this program writes."""
    indices = tl.arange(0, SIZE)
    shifted = indices[:, None] + indices[None, :]
    rotated = tl.gather(tile, shifted % SIZE, 1)  # each column is now an upper diagonal, and then a lower one
    tl.atomic_add(sum_ptr + indices, tl.sum(tl.where(shifted < SIZE, 0.0, rotated), 0), sem="relaxed")
    tl.atomic_add(sum_ptr + SIZE + indices, tl.sum(tl.where(shifted < SIZE, rotated, 0.0), 0), sem="relaxed")


@triton.jit
def _load_seeds(
    seed_ptr: tl.tensor, head_index_ptr: tl.tensor, batch: tl.tensor, head: tl.tensor, sequence_length: tl.tensor,
    key_count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The hash's input for the head's first score, and the sequence's second word."""
    first_index = (tl.load(head_index_ptr + head) * sequence_length * key_count).to(tl.uint32)
    return tl.load(seed_ptr + 2 * batch) * _GOLDEN_RATIO + first_index, tl.load(seed_ptr + 2 * batch + 1)


@triton.jit
def _is_kept(row_state: tl.tensor, columns: tl.tensor, seed: tl.tensor, THRESHOLD: tl.constexpr) -> tl.tensor:
    """The mask of `DropoutMask`, bit for bit."""
    return _finalise(_finalise(row_state + columns.to(tl.uint32)) * _GOLDEN_RATIO + seed) >= THRESHOLD


@triton.jit
def _finalise(state: tl.tensor) -> tl.tensor:
    state = (state ^ (state >> 16)) * _FIRST_MULTIPLIER
    state = (state ^ (state >> 13)) * _SECOND_MULTIPLIER
    return state ^ (state >> 16)
