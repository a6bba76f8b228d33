"""cuDNN's attention kernel: its call, and the arrays that it leaves unwritten."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmp.internals import cudnn_packed_attention
from jaxmp.kernels.devices import HOPPER, get_compute_capability
from jaxmp.types import Device

# `cudnn_attention`, or a stand-in with its keywords, with the scale already given.
Kernel = Callable[..., jax.Array]


def cudnn_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    *,
    scale: float,
    is_causal: bool = False,
    window: int | None = None,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    offsets: jax.Array | None = None,
    lengths: jax.Array | None = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention`, which can also be given the `offsets` of documents and their `lengths`.

    Under a causal mask, a query sees at most `window` keys, its own included.
    """
    if offsets is not None and lengths is not None:
        return cudnn_packed_attention(
            queries, keys, values, offsets=offsets, lengths=lengths, scale=scale, is_causal=is_causal, window=window
        )
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )


def keep_first(x: jax.Array, count: jax.Array, rest: jax.Array | int = 0) -> jax.Array:
    """Each row's first `count` tokens of `x` [batch, seq, heads, head_dim], and then those of `rest`.

    Past a row's length, cuDNN need not write results or gradients, so they may hold anything.
    """
    is_kept = jnp.arange(x.shape[1]) < count[:, None]
    return jnp.where(is_kept[..., None, None], x, rest)


def takes_offsets(device: Device | None) -> bool:
    """Whether cuDNN can be told where each document starts: on Hopper and later GPUs."""
    return get_compute_capability(device) >= HOPPER
