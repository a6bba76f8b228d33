"""Masks and biases that cuDNN takes only as an array of one entry a score.

To bound that array's size, the queries are cut into *chunks*, with a call of the kernel for each. Under a causal mask,
consecutive chunks form a few *bands*, and each band leaves out the keys that come after its last query.
Under a sliding window, each chunk gets only the keys within its reach.
"""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.kernels.attention.cudnn import Kernel, keep_first
from jaxmp.kernels.attention.mask_and_bias import Bias, Index, MaskAndBias, Window, tied_to
from jaxmp.kernels.checkpoint_names import KEEP_ATTENDED

_MOST_BIAS = 4096**2  # entries for each row of the batch, in one call
_ALIGNMENT = 128  # of the keys under a bias: at some other lengths, cuDNN's gradients can be NaN
_BANDS = 4  # each has its own shapes, and so is a kernel of its own


def attend_with_bias(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, terms: MaskAndBias
) -> jax.Array:
    """Attention under any mask and bias, for one device's arrays [batch, seq, heads, head_dim]."""
    batch, length, heads, head_dim = queries.shape
    columns = round_up(terms.slots, _ALIGNMENT)
    bias_heads = 1 if terms.bias is None else heads
    calls = math.ceil(length * columns * bias_heads / _MOST_BIAS)
    rows = round_up(length, _ALIGNMENT) if calls == 1 else round_up(math.ceil(length / calls), 8)
    stripes = terms.stripes
    stride = rows  # in the whole sequence, from one chunk's start to the next one's
    if stripes is not None:
        rows, stride = stripes.rows, stripes.rows * stripes.count
    # The kernel's own causal mask lets it skip tiles, but it holds only where query i stands beside key i.
    is_causal = terms.strictly_causal and calls == 1 and rows == columns and not terms.adapter_slots and not stripes
    first_query = 0 if stripes is None else stripes.first_query(0)

    span = columns  # of the keys that one chunk can reach
    if terms.reach is not None and not terms.adapter_slots:
        span = min(round_up(rows + terms.reach.size - 1, _ALIGNMENT), columns)

    keys = pad_to(keys, 1, columns)
    values = pad_to(values, 1, columns)
    key_lengths = None
    if terms.key_lengths is not None and terms.reach is None and not jax.tree.leaves(terms.mask):
        # Only their padding tells the rows apart. With that given as lengths, all of them share one bias.
        key_lengths = jnp.broadcast_to(terms.key_lengths + terms.adapter_slots, batch)
        terms = dataclasses.replace(terms, key_lengths=None)
        keys = keep_first(keys, key_lengths)
        values = keep_first(values, key_lengths)

    @partial(jax.checkpoint, policy=KEEP_ATTENDED, prevent_cse=False)  # the backward pass makes each bias again
    def attend_chunk(
        start: Index, chunk: jax.Array, keys: jax.Array, values: jax.Array, bias: Bias | None
    ) -> jax.Array:
        first_key: Index = 0
        if span < columns:
            first_key = jnp.clip(start + rows - span, 0, columns - span)
            keys = jax.lax.dynamic_slice_in_dim(keys, first_key, span, axis=1)
            values = jax.lax.dynamic_slice_in_dim(values, first_key, span, axis=1)
        window = Window(start, rows, first_key, keys.shape[1])
        allowed = terms.mask_in(window)
        sees_a_key = allowed.any(-1, keepdims=True)
        # A query without a key could overflow in the backward pass, so it gets the first, and is zeroed below.
        allowed |= ~sees_a_key & (jnp.arange(window.columns) == 0)
        if bias is not None:
            bias = terms.with_bias(bias).bias_in(window).astype(chunk.dtype)
        lengths = {}
        if key_lengths is not None:
            lengths["key_value_seq_lengths"] = key_lengths.clip(1, window.columns)
            sees_a_key &= key_lengths[:, None, None] > 0
        output = kernel(chunk, keys, values, bias=bias, mask=allowed[:, None], is_causal=is_causal, **lengths)
        return jnp.where(sees_a_key[..., None], output, 0)

    queries = pad_to(queries, 1, round_up(length, rows))
    if length <= rows:
        return attend_chunk(first_query, queries, keys, values, terms.bias)[:, :length]
    chunks = jnp.swapaxes(queries.reshape(batch, -1, rows, heads, head_dim), 0, 1)

    def attend_band(chunk_numbers: np.ndarray) -> jax.Array:
        first = int(chunk_numbers[0])
        stop = int(chunk_numbers[-1]) + 1
        visible = columns
        if terms.strictly_causal:
            visible = min(round_up(stop * stride + terms.adapter_slots, _ALIGNMENT), columns)
        visible_keys = keys[:, :visible]
        visible_values = values[:, :visible]

        def attend_one(start_and_chunk: tuple[jax.Array, jax.Array]) -> jax.Array:
            return attend_chunk(*start_and_chunk, visible_keys, visible_values, terms.bias)

        starts = tied_to(queries, first_query + stride * chunk_numbers)
        return jax.lax.map(attend_one, (starts, chunks[first:stop]))

    band_count = min(len(chunks), _BANDS) if terms.strictly_causal and span == columns else 1
    bands = np.array_split(np.arange(len(chunks), dtype=np.int32), band_count)
    output = jnp.concatenate([attend_band(chunk_numbers) for chunk_numbers in bands])
    return jnp.swapaxes(output, 0, 1).reshape(queries.shape)[:, :length]
