"""Lets JAX's own cuDNN calls run on CPU devices: its two primitives get the meaning that cuDNN documents.

What cuDNN need not write, the results and gradients past a row's length, is NaN here.
"""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from jaxmp.kernels import disk_cache, dispatch
from jaxmp.kernels.attention import api
from jaxmp.nn.attention import layer

calls = []  # the shapes of each forward call's queries and bias, on one device


def _within(x, lengths, mask_type):
    if not cudnn.has_padding(mask_type):
        return x
    return jnp.where((jnp.arange(x.shape[1]) < lengths[:, None])[..., None, None], x, jnp.nan)


def _attend(queries, keys, values, bias, lengths, *, scale, mask_type, variadic_args, sliding_window_length, **_):
    dtype, repeats = queries.dtype, queries.shape[2] // keys.shape[2]
    keys, values = (jnp.repeat(x.astype(jnp.float32), repeats, 2) for x in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries.astype(jnp.float32), keys) * scale
    scores += bias if variadic_args[0] else 0
    rows, columns = jnp.arange(scores.shape[2])[:, None], jnp.arange(scores.shape[3])
    if "CAUSAL" in mask_type.name:
        scores = jnp.where(columns <= rows, scores, -jnp.inf)
    if sliding_window_length:
        assert "CAUSAL" in mask_type.name
        # A query with only padding in its window must not spread NaN to the gradients of the keys.
        scores = jnp.where(columns > rows - sliding_window_length, scores, jnp.minimum(scores, -1e30))
    if cudnn.has_padding(mask_type):
        scores = jnp.where(columns < lengths[:, None, None, None], scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values).astype(dtype), jax.nn.logsumexp(scores, -1)


def _documents(x, lengths, offsets):
    """[batch, seq]: each token's document, or -1. cuDNN takes the batch as one run of elements, cut by `offsets`."""
    tokens = jnp.arange(x.shape[0] * x.shape[1])[:, None]
    starts = offsets.ravel()[: lengths.size] // (x.shape[2] * x.shape[3])
    inside = (tokens >= starts) & (tokens < starts + lengths.ravel())
    return jnp.where(inside.any(1), inside.argmax(1), -1).reshape(x.shape[:2])


def _attend_by_offsets(queries, keys, values, lengths, offsets, *, mask_type, **options):
    asking, asked = (_documents(*each) for each in zip((queries, keys), lengths, offsets, strict=True))
    bias = jnp.where(asking[:, :, None] == asked[:, None], 0, -jnp.inf)[:, None]
    unpadded = cudnn.MaskType.CAUSAL if "CAUSAL" in mask_type.name else cudnn.MaskType.NO_MASK
    options |= {"mask_type": unpadded, "variadic_args": (True, False)}
    mixed, log_total = _attend(queries, keys, values, bias, None, **options)
    return jnp.where(asking[..., None, None] >= 0, mixed, jnp.nan), log_total


def _forward(queries, keys, values, bias, query_lengths, key_lengths, *rest, is_training, **options):
    calls.append((queries.shape, bias.shape))
    if rest[0].size:
        mixed, log_total = _attend_by_offsets(queries, keys, values, (query_lengths, key_lengths), rest[:2], **options)
        # It keeps its statistics for each document, and only its own backward pass reads them.
        return (mixed, jnp.zeros((query_lengths.size, *log_total.shape[1:])))[: 1 + is_training]
    mixed, log_total = _attend(queries, keys, values, bias, key_lengths, **options)
    return (_within(mixed, query_lengths, options["mask_type"]), log_total)[: 1 + is_training]


def _backward(queries, keys, values, bias, query_lengths, key_lengths, *rest, **options):
    if rest[0].size:
        documents = {"lengths": (query_lengths, key_lengths), "offsets": rest[:2]}
        back = jax.vjp(lambda *inputs: _attend_by_offsets(*inputs, **documents, **options)[0], queries, keys, values)[1]
        return back(rest[-1])
    back = jax.vjp(lambda *inputs: _attend(*inputs, key_lengths, **options)[0], queries, keys, values, bias)[1]
    *gradients, d_bias = back(rest[-1])
    pairs = zip(gradients, (query_lengths, key_lengths, key_lengths), strict=True)
    return [_within(*pair, options["mask_type"]) for pair in pairs] + [d_bias] * options["variadic_args"][1]


mlir.register_lowering(cudnn._dot_product_attention_fwd_p, mlir.lower_fun(_forward), platform="cpu")
mlir.register_lowering(cudnn._dot_product_attention_bwd_p, mlir.lower_fun(_backward), platform="cpu")


@contextlib.contextmanager
def without_the_library():
    """JAX asks cuDNN for its version even to lower a call, and the library is 700 MB."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
        yield patch


@contextlib.contextmanager
def imitated(*, hopper=False, first_use_checks=False):
    """Every attention takes the fused path, in float32 too, so that the tolerances can stay tight."""
    with without_the_library() as patch:
        patch.setattr(layer, "why_not_fused", lambda *_: None)
        patch.setattr(cudnn, "check_layout", lambda *_: None)
        patch.setattr(cudnn, "get_large_negative_number", lambda dtype: jnp.asarray(-(2.0**41), dtype))
        patch.setattr(cudnn, "check_compute_capability", lambda _: hopper)
        patch.setattr(api, "takes_offsets", lambda _: hopper)
        patch.setattr(dispatch, "is_present", lambda _: first_use_checks)
        patch.setattr(disk_cache, "get_cache_directory", lambda: None)
        dispatch.reset_validation()
        calls.clear()
        yield calls
