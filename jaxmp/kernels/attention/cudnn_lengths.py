"""Masks that cuDNN takes as lengths or offsets, and so skips: causal masks, windows, padding, prefixes and documents.

These functions see one device's arrays, each [batch, seq, heads, head_dim]. An empty row is given the length 1,
and its output is zeroed afterwards.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import move_rows, pad_to, round_up, segment_starts
from jaxmp.kernels.attention.cudnn import Kernel, keep_first
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import MaskAndBias
from jaxmp.types import Array


def attend_with_offsets(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, terms: MaskAndBias
) -> jax.Array:
    """Attention within each of a row's documents."""
    assert terms.most_segments is not None and terms.mask.segments is not None
    batch, length, heads, _ = queries.shape
    segments = jnp.broadcast_to(terms.mask.segments, (batch, length))
    document = jnp.cumsum(segment_starts(segments), 1)  # numbered from 0 in each row
    lengths = jnp.sum(document[:, None] == jnp.arange(terms.most_segments)[:, None], 2, dtype=jnp.int32)
    offsets = jnp.cumsum(lengths, 1) - lengths
    # -1 marks what is not used. JAX ends each row's last document where the next row starts.
    offsets = pad_to(jnp.where(lengths > 0, offsets, -1), 1, terms.most_segments + 1, fill=-1)
    lengths = jnp.where(lengths > 0, lengths, -1)
    # JAX scales the keys' offsets by the number of query heads, so grouped heads must be repeated.
    keys = jnp.repeat(keys, heads // keys.shape[2], 2)
    values = jnp.repeat(values, heads // values.shape[2], 2)
    padded = map(_pad_to_even, (queries, keys, values))
    kernel = _with_window(kernel, terms)
    return kernel(*padded, offsets=offsets, lengths=lengths, is_causal=terms.mask.causal)[:, :length]


def attend_in_chunks(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, terms: MaskAndBias
) -> jax.Array:
    """Causal attention within chunks that start at the first slot. Each chunk becomes a row of its own."""
    assert terms.reach is not None
    size = terms.reach.size
    batch, length, heads, head_dim = queries.shape
    starts = jnp.arange(0, length, size)

    def as_rows(x: jax.Array) -> jax.Array:
        return pad_to(x, 1, round_up(length, size)).reshape(-1, size, *x.shape[2:])

    def of_chunks(lengths: jax.Array | None) -> jax.Array:
        of_rows = jnp.broadcast_to(length if lengths is None else lengths, batch)
        return (of_rows[:, None] - starts).clip(0, size).ravel().astype(jnp.int32)

    key_lengths = of_chunks(terms.key_lengths)
    query_lengths = of_chunks(terms.query_lengths)
    terms = replace(terms, slots=size, key_lengths=key_lengths, query_lengths=query_lengths, reach=None)
    output = attend_with_lengths(kernel, as_rows(queries), as_rows(keys), as_rows(values), terms)
    return output.reshape(batch, -1, heads, head_dim)[:, :length]


def attend_with_lengths(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, terms: MaskAndBias
) -> jax.Array:
    """Attention under any of a causal mask, a sliding window, GLM's prefix and padding."""
    kernel = partial(_at_even_lengths, _with_window(kernel, terms))
    mask = terms.mask
    if terms.key_lengths is not None:
        return _right_padded(kernel, queries, keys, values, terms)
    if mask.keys is not None:
        return _padded_anywhere(kernel, queries, keys, values, mask)
    output = kernel(queries, keys, values, is_causal=mask.causal)
    if mask.causal and mask.prefix_length is not None:
        return _with_prefix(kernel, queries, keys, values, output, mask.prefix_length, mask.prefix_length)
    return output


def _with_window(kernel: Kernel, terms: MaskAndBias) -> Kernel:
    return kernel if terms.reach is None else partial(kernel, window=terms.reach.size)


def _right_padded(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, terms: MaskAndBias
) -> jax.Array:
    assert terms.key_lengths is not None
    mask = terms.mask
    batch, length, _, _ = queries.shape
    key_lengths = jnp.broadcast_to(terms.key_lengths, batch)
    query_lengths = jnp.broadcast_to(length if terms.query_lengths is None else terms.query_lengths, batch)
    if terms.reach is not None:  # later queries have only padding in their window
        query_lengths = jnp.minimum(query_lengths, key_lengths + terms.reach.size - 1)
    queries = keep_first(queries, query_lengths)
    keys = keep_first(keys, key_lengths)
    values = keep_first(values, key_lengths)
    output = kernel(
        queries,
        keys,
        values,
        is_causal=mask.causal,
        query_seq_lengths=query_lengths.astype(jnp.int32).clip(1),
        key_value_seq_lengths=key_lengths.clip(1),
    )
    output = keep_first(output, jnp.where(key_lengths > 0, query_lengths, 0))
    if not mask.causal or mask.prefix_length is None:
        return output
    prefix_keys = jnp.minimum(mask.prefix_length, key_lengths)
    return _with_prefix(kernel, queries, keys, values, output, mask.prefix_length, prefix_keys)


def _padded_anywhere(kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: Mask) -> jax.Array:
    """cuDNN knows only padding on the right, so the real tokens move to the front, in their order."""
    assert mask.keys is not None
    real = jnp.broadcast_to(mask.keys.astype(bool), keys.shape[:2])
    order = jnp.argsort(~real, axis=1, stable=True)
    inverse = jnp.argsort(order, axis=1)
    count = real.sum(1, dtype=jnp.int32)
    keys = keep_first(move_rows(keys, order, inverse), count)
    values = keep_first(move_rows(values, order, inverse), count)
    attend = partial(kernel, key_value_seq_lengths=count.clip(1))
    if not mask.causal:
        has_keys = (count > 0)[:, None, None, None]
        return jnp.where(has_keys, attend(queries, keys, values), 0)

    output = attend(move_rows(queries, order, inverse), keys, values, is_causal=True)
    output = move_rows(output, inverse, order)
    # Each padding token has now seen every real token. That is right only if it came after all of them anyway.
    follows_all_real = (real.cumsum(1) == count[:, None]) & (count[:, None] > 0)
    output = jnp.where((real | follows_all_real)[..., None, None], output, 0)
    if mask.prefix_length is None:
        return output
    prefix_keys = jnp.sum(real & (jnp.arange(real.shape[1]) < mask.prefix_length[:, None]), 1)
    return _with_prefix(kernel, queries, keys, values, output, mask.prefix_length, prefix_keys)


def _with_prefix(
    kernel: Kernel,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    causal_output: jax.Array,
    prefix_queries: Array,
    prefix_keys: Array,
) -> jax.Array:
    """`causal_output`, but each row's first `prefix_queries` queries see all its first `prefix_keys` keys."""

    def as_lengths(counts: Array) -> jax.Array:
        return jnp.broadcast_to(counts, len(keys)).astype(jnp.int32).clip(1, keys.shape[1])

    query_lengths = as_lengths(prefix_queries)
    key_lengths = as_lengths(prefix_keys)
    bidirectional = kernel(
        keep_first(queries, query_lengths),
        keep_first(keys, key_lengths),
        keep_first(values, key_lengths),
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=key_lengths,
    )
    return keep_first(bidirectional, jnp.where(prefix_keys > 0, query_lengths, 0), rest=causal_output)


def _at_even_lengths(
    kernel: Kernel, queries: jax.Array, keys: jax.Array, values: jax.Array, **options: jax.Array | bool
) -> jax.Array:
    """The kernel on sequences that are padded to an even length, since JAX refuses odd ones in training."""
    if keys.shape[1] % 2 and not options.get("is_causal"):  # a causal mask hides the added key by itself
        options.setdefault("key_value_seq_lengths", jnp.full(len(keys), keys.shape[1], jnp.int32))
    padded = map(_pad_to_even, (queries, keys, values))
    return kernel(*padded, **options)[:, : queries.shape[1]]


def _pad_to_even(x: jax.Array) -> jax.Array:
    return pad_to(x, 1, round_up(x.shape[1], 2))
