"""Attention in plain JAX, a tile of scores at a time, with an online softmax as in FlashAttention.

The backward pass computes each tile again, so memory grows with the length and not with its square.

A *group* is a key/value head with its query heads. Once cut into tiles, the queries are
[tiles, batch, groups, heads of a group, rows, head_dim], and the keys and values [tiles, batch, groups, columns,
head_dim].
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxmp.kernels.attention.mask_and_bias import Bias, Index, MaskAndBias, Window
from jaxmp.kernels.attention.tiling import Tile, Tiling
from jaxmp.kernels.checkpoint_names import ATTENDED
from jaxmp.kernels.dropout import DropoutMask
from jaxmp.kernels.matmul import few_tokens
from jaxmp.kernels.matmul.api import matmul_precision
from jaxmp.sharding.mesh import CONTEXT
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.tracing import staging

RECOMPUTED = "recomputed"  # the scope of the products that the formula does not need
_LOWEST = float(jnp.finfo(jnp.float32).min)  # -inf would give NaN where a whole row is hidden


class _Softmax(NamedTuple):
    """The online softmax's state for each query, over the tiles visited so far."""

    maximum: jax.Array  # of the scores
    denominator: jax.Array  # the sum of exp(score - maximum)
    numerator: jax.Array  # the sum of exp(score - maximum) * value


class _Residuals(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    terms: MaskAndBias
    dropout: DropoutMask | None
    output: jax.Array
    logsumexp: jax.Array  # of each query's scores


class _Gradients(NamedTuple):
    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    bias: Bias | None


def reference_attention(
    placement: Placement,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    terms: MaskAndBias,
    dropout: DropoutMask | None,
    *,
    decoding: bool = False,
    unrolled: bool = False,
) -> jax.Array:
    """`queries` [batch, seq, heads, head_dim], scaled, over `keys` and `values` [batch, groups, slots, head_dim].

    A query that may see no key gives zeros. `decoding` and `unrolled` are `Tiling`'s.
    """
    stripes = terms.stripes
    if stripes is not None and stripes.numbers.ndim:

        def of_stripe(own_queries: jax.Array, number: jax.Array) -> jax.Array:
            own_terms = replace(terms, stripes=replace(stripes, numbers=number))
            return reference_attention(
                placement, own_queries, keys, values, own_terms, dropout, decoding=decoding, unrolled=unrolled
            )

        by_stripe = queries.reshape(len(queries), len(stripes.numbers), -1, *queries.shape[2:])
        mesh_axis = CONTEXT if placement.sequence_shards > 1 else None
        output = jax.vmap(of_stripe, (1, 0), 1, spmd_axis_name=mesh_axis)(by_stripe, stripes.numbers)
        return output.reshape(queries.shape)

    if not staging():
        # Outside jit, a loop could not return values that are sharded unevenly.
        placement = replace(placement, mesh=None, manual=())
    tiling = replace(Tiling.of(placement, queries.shape, terms), decoding=decoding, unrolled=unrolled)
    batch, length, _, head_dim = queries.shape
    groups = keys.shape[1]
    by_group = jnp.moveaxis(queries.reshape(batch, length, groups, -1, head_dim), 1, 3)
    tiled = tiling.cut(by_group, tiling.rows), tiling.cut(keys, tiling.columns), tiling.cut(values, tiling.columns)
    output = _attend(tiling, *_constrain_tiles(tiling, tiled), terms, dropout)
    return jnp.moveaxis(tiling.join(output), 3, 1).reshape(queries.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    tiling: Tiling,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    terms: MaskAndBias,
    dropout: DropoutMask | None,
) -> jax.Array:
    output, _ = _forward(tiling, queries, keys, values, terms, dropout)
    return output


def _forward(
    tiling: Tiling,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    terms: MaskAndBias,
    dropout: DropoutMask | None,
) -> tuple[jax.Array, _Residuals]:
    groups = keys.shape[2]

    def visit(state: _Softmax, tile: Tile) -> _Softmax:
        old = _Softmax(*(_get(x, tile.query) for x in state))
        bias = _tile_bias(terms, tile.window, groups, terms.bias)
        scores = _masked_scores(tiling, tile, _get(queries, tile.query), _get(keys, tile.key), bias, terms)
        maximum = jnp.maximum(old.maximum, _row_maximum(tiling, scores))
        weights = jnp.exp(scores - maximum[..., None])
        rescale = jnp.exp(old.maximum - maximum)  # takes the earlier sums to the new maximum
        weighted = _sum_over_keys(tiling, _dropped(tiling, terms, tile, dropout, weights), _get(values, tile.key))
        denominator = old.denominator * rescale + weights.sum(-1)
        numerator = old.numerator * rescale[..., None] + weighted
        state = _Softmax(
            _put(state.maximum, tile.query, maximum),
            _put(state.denominator, tile.query, denominator),
            _put(state.numerator, tile.query, numerator),
        )
        return _constrain_tiles(tiling, state)

    zeros = jnp.zeros_like(queries, jnp.float32)  # inside a user's shard_map, they must vary as the queries do
    start = _Softmax(maximum=zeros[..., 0] + _LOWEST, denominator=zeros[..., 0], numerator=zeros)
    end = tiling.sweep(visit, _constrain_tiles(tiling, start), queries, terms)

    denominator = jnp.where(end.denominator == 0, 1, end.denominator)  # it is 0 for a query that sees no key
    output = (end.numerator / denominator[..., None]).astype(values.dtype)
    logsumexp = end.maximum + jnp.log(denominator)
    output = checkpoint_name(output, ATTENDED)
    logsumexp = checkpoint_name(logsumexp, ATTENDED)
    return output, _Residuals(queries, keys, values, terms, dropout, output, logsumexp)


def _backward(
    tiling: Tiling, residuals: _Residuals, d_output: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, MaskAndBias, None]:
    queries, keys, values, terms, dropout, output, logsumexp = residuals
    groups = keys.shape[2]
    if tiling.unrolled:
        # XLA would recognise the forward pass's scores in the recomputed ones, and keep those of every layer.
        queries, dropout, d_output = jax.lax.optimization_barrier((queries, dropout, d_output))
    # The softmax's gradient needs each query's sum of weight * d_weight over all keys. It equals output . d_output.
    mean_d_weight = jnp.sum(output.astype(jnp.float32) * d_output.astype(jnp.float32), -1)

    def constrained(sums: _Gradients) -> _Gradients:
        return _Gradients(*_constrain_tiles(tiling, (sums.queries, sums.keys, sums.values)), sums.bias)

    def visit(sums: _Gradients, tile: Tile) -> _Gradients:
        i, j = tile.query, tile.key
        query = _get(queries, i)
        key = _get(keys, j)
        d_out = _get(d_output, i)
        bias, bias_vjp = jax.vjp(partial(_tile_bias, terms, tile.window, groups), terms.bias)
        with jax.named_scope(RECOMPUTED):
            scores = _masked_scores(tiling, tile, query, key, bias, terms)
        weights = jnp.exp(scores - _get(logsumexp, i)[..., None])

        dropped = partial(_dropped, tiling, terms, tile, dropout)
        d_weights = dropped(_dot_with_keys(tiling, d_out, _get(values, j)))
        d_scores = weights * (d_weights - _get(mean_d_weight, i)[..., None])
        d_queries = _put(sums.queries, i, _get(sums.queries, i) + _sum_over_keys(tiling, d_scores, key))
        d_keys = _put(sums.keys, j, _get(sums.keys, j) + _sum_over_queries(d_scores, query))
        d_values = _put(sums.values, j, _get(sums.values, j) + _sum_over_queries(dropped(weights), d_out))
        d_bias = sums.bias
        if bias is not None:
            broadcast_dims = tuple(dim for dim, size in enumerate(bias.shape) if size == 1)
            [from_tile] = bias_vjp(d_scores.sum(broadcast_dims, keepdims=True))
            d_bias = jax.tree.map(jnp.add, d_bias, from_tile)
        return constrained(_Gradients(d_queries, d_keys, d_values, d_bias))

    inputs = _Gradients(queries, keys, values, terms.bias)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), inputs)
    sums = tiling.sweep(visit, constrained(zeros), queries, terms)
    gradients = jax.tree.map(lambda total, x: total.astype(x.dtype), sums, inputs)
    d_terms = jax.tree.map(lambda _: None, terms).with_bias(gradients.bias)  # masks and lengths have no gradient
    return gradients.queries, gradients.keys, gradients.values, d_terms, None


_attend.defvjp(_forward, _backward)


def _masked_scores(
    tiling: Tiling, tile: Tile, queries: jax.Array, keys: jax.Array, bias: jax.Array | None, terms: MaskAndBias
) -> jax.Array:
    """One tile's scores [batch, groups, heads of a group, rows, columns], with -inf where they are hidden."""
    scores = _dot_with_keys(tiling, queries, keys)
    scores = tiling.placement.constrain(scores, ("batch", "heads", None, None, None))
    if bias is not None:
        scores += bias
    allowed = tiling.of_part(terms.with_bias(None), tile).mask_in(tile.window)
    return jnp.where(allowed[:, None, None], scores, -jnp.inf)


def _row_maximum(tiling: Tiling, scores: jax.Array) -> jax.Array:
    """On a CPU it compares integers of the same order, since LLVM does not vectorise the maximum of masked floats."""
    if not tiling.placement.is_on_cpu:
        return scores.max(-1)

    def flip_negatives(bits: jax.Array) -> jax.Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    ordered = flip_negatives(jax.lax.bitcast_convert_type(scores, jnp.int32))
    return jax.lax.bitcast_convert_type(flip_negatives(ordered.max(-1)), jnp.float32)


def _tile_bias(terms: MaskAndBias, window: Window, groups: int, bias: Bias | None) -> jax.Array | None:
    """The window's part of `bias`, in a shape that broadcasts against a tile's scores."""
    if bias is None:
        return None
    part = terms.with_bias(bias).bias_in(window).astype(jnp.float32)
    batch, heads, rows, columns = part.shape
    return part.reshape(batch, min(groups, heads), -1, rows, columns)


def _dropped(tiling: Tiling, terms: MaskAndBias, tile: Tile, dropout: DropoutMask | None, x: jax.Array) -> jax.Array:
    """Dropout on a tile. An entry's index is its place among all the scores, so the tiling does not change the mask."""
    if dropout is None:
        return x
    group, head, row, column = (jax.lax.broadcasted_iota(jnp.uint32, x.shape[1:], dim) for dim in range(4))
    length = tiling.length if terms.stripes is None else terms.stripes.length
    row += (group * x.shape[2] + head) * length + jnp.uint32(tile.window.row)
    return tiling.of_part(dropout, tile)(x, row * tiling.slots + column + jnp.uint32(tile.window.column))


def _dot_with_keys(tiling: Tiling, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
    if _is_summed(tiling, per_query):
        return _summed(per_query, per_key)
    return _product("bgqd,bgkd->bgqk", per_query, per_key).reshape(*per_query.shape[:4], -1)


def _sum_over_keys(tiling: Tiling, scores: jax.Array, per_key: jax.Array) -> jax.Array:
    if _is_summed(tiling, scores):
        return _summed(scores, per_key.mT)
    return _product("bgqk,bgkd->bgqd", scores, per_key).reshape(*scores.shape[:4], -1)


def _sum_over_queries(scores: jax.Array, per_query: jax.Array) -> jax.Array:
    return _product("bgqk,bgqd->bgkd", scores, per_query)


def _is_summed(tiling: Tiling, per_query: jax.Array) -> bool:
    _, _, heads, rows, _ = per_query.shape
    return tiling.decoding and few_tokens.is_attention_summed(tiling.placement, heads * rows)


def _summed(per_query: jax.Array, cached: jax.Array) -> jax.Array:
    return few_tokens.summed_attention_product(jax.lax.collapse(per_query, 2, 4), cached).reshape(
        *per_query.shape[:4], -1
    )


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """In `b`'s dtype, with a float32 result. A group's heads are merged with its rows, to make one larger product."""
    a = a.astype(b.dtype).reshape(*a.shape[:2], -1, a.shape[-1])
    b = b.reshape(*b.shape[:2], -1, b.shape[-1])
    return jnp.einsum(subscripts, a, b, precision=matmul_precision(b.dtype), preferred_element_type=jnp.float32)


def _constrain_tiles[T](tiling: Tiling, arrays: T) -> T:
    """Shard arrays that are [tiles, batch, groups, ...] by their batch and their groups."""

    def constrain(x: jax.Array) -> jax.Array:
        return tiling.placement.constrain(x, (None, "batch", "heads") + (None,) * (x.ndim - 3))

    return jax.tree.map(constrain, arrays)


def _get(tiles: jax.Array, index: Index) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(tiles, index, keepdims=False, allow_negative_indices=False)


def _put(tiles: jax.Array, index: Index, tile: jax.Array) -> jax.Array:
    if len(tiles) == 1:
        return tile[None]
    return jax.lax.dynamic_update_index_in_dim(tiles, tile, index, 0)
