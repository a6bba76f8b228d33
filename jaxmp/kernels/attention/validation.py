"""The sample input on which an attention kernel is compared with the reference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxmp.kernels.attention.call import AttentionCall
from jaxmp.kernels.attention.cudnn import keep_first
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import Bias, RelativeBias
from jaxmp.kernels.attention.reference import reference_attention
from jaxmp.kernels.attention.stripes import Stripes
from jaxmp.kernels.dispatch import Operation
from jaxmp.kernels.dropout import DropoutMask
from jaxmp.sharding.placement import Placement

_SAMPLE_LENGTH = 192  # one and a half of a kernel's tiles
_SAMPLE_MEMORY_LENGTH = 136  # the keys of cross-attention
_SAMPLE_WINDOW = 80  # or chunk


def _run_reference(call: AttentionCall) -> jax.Array:
    """In float32."""
    inputs = call.queries, call.keys, call.values, call.terms.bias
    queries, keys, values, bias = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    terms = call.terms.with_bias(bias)
    return reference_attention(
        Placement(), queries * call.scale, keys.swapaxes(1, 2), values.swapaxes(1, 2), terms, call.dropout
    )


def _compute_results(attend: Callable[[AttentionCall], jax.Array], call: AttentionCall) -> list[jax.Array]:
    """The output and, in training, the gradients of its inputs."""
    terms = call.terms

    def compute_output(queries: jax.Array, keys: jax.Array, values: jax.Array, bias: Bias | None) -> jax.Array:
        inputs = dataclasses.replace(call, queries=queries, keys=keys, values=values, terms=terms.with_bias(bias))
        output = attend(inputs).astype(jnp.float32)
        if terms.query_lengths is None:
            return output
        lengths = terms.query_lengths if terms.stripes is None else terms.stripes.count_below(terms.query_lengths)
        return keep_first(output, lengths)

    output, backward = jax.vjp(compute_output, call.queries, call.keys, call.values, terms.bias)
    # The queries have the output's shape, so they can serve as its gradient.
    gradients = backward(call.queries.astype(jnp.float32)) if call.training else ()
    return [output, *jax.tree.leaves(gradients)]


def _make_sample(call: AttentionCall) -> AttentionCall:
    """A small call of the same kind in NumPy arrays, with two sequences and two key/value heads.

    It has the same dtype, head_dim and query heads for each key/value head, and the same parts of mask and bias.
    """
    terms = call.terms
    mask = terms.mask
    rng = np.random.default_rng(0)
    _, length, all_heads, head_dim = call.queries.shape
    heads = 2 * all_heads // call.keys.shape[2]
    query_count = _SAMPLE_LENGTH
    stripes = terms.stripes

    def copy_if_given(original: object, value: ArrayLike) -> Any:
        return None if original is None else np.asarray(value)

    def draw_normal(*shape: int, dtype: np.dtype = call.queries.dtype) -> Any:
        return rng.normal(size=shape).astype(dtype)

    if stripes is not None:  # the second of two
        length = stripes.length
        query_count //= 2
        stripes = Stripes(numbers=copy_if_given(stripes, [1]), count=2, rows=query_count // 2, length=_SAMPLE_LENGTH)
    key_count = _SAMPLE_LENGTH if length == terms.token_slots else _SAMPLE_MEMORY_LENGTH
    slots = key_count + terms.adapter_slots
    bias: Bias | None = None
    if isinstance(terms.bias, RelativeBias):
        bias = RelativeBias(draw_normal(heads, terms.bias.values.shape[1], dtype=terms.bias.values.dtype))
    elif terms.bias is not None:
        bias = draw_normal(1, heads, _SAMPLE_LENGTH, key_count)
    dropout = call.dropout
    if dropout is not None:
        seeds: Any = rng.integers(2**32, size=(2, 2), dtype=np.uint32)
        dropout = DropoutMask(seeds[0], seeds[1], dropout.rate)
    lengths = np.array([key_count, 101], np.int32)
    index = np.arange(key_count)
    sample_terms = dataclasses.replace(
        terms,
        mask=Mask(
            causal=mask.causal,
            prefix_length=copy_if_given(mask.prefix_length, [7, 70]),
            keys=copy_if_given(mask.keys, index < lengths[:, None]),
            segments=copy_if_given(mask.segments, index // np.array([[50], [131]])),
            dense=copy_if_given(mask.dense, rng.random((2, _SAMPLE_LENGTH, key_count)) < 0.5),
        ),
        bias=bias,
        slots=slots,
        key_lengths=copy_if_given(terms.key_lengths, lengths),
        query_lengths=copy_if_given(terms.query_lengths, lengths),
        reach=None if terms.reach is None else dataclasses.replace(terms.reach, size=_SAMPLE_WINDOW),
        stripes=stripes,
    )
    return dataclasses.replace(
        call,
        # With scores of unit variance at any scale: a softmax that is nearly one-hot would magnify rounding.
        queries=(draw_normal(2, query_count, heads, head_dim) / (call.scale * head_dim**0.5)).astype(
            call.queries.dtype
        ),
        keys=draw_normal(2, slots, 2, head_dim),
        values=draw_normal(2, slots, 2, head_dim),
        terms=sample_terms,
        dropout=dropout,
        head_indices=copy_if_given(call.head_indices, np.arange(heads)),
    )


ATTENTION = Operation("Attention", _run_reference, _make_sample, _compute_results, tolerance=0.03)
