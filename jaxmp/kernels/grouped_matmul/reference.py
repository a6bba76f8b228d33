"""The grouped matmul in plain JAX.

`lax.ragged_dot` compiles to the work of every expert for every row. Here a loop visits tiles of rows, and only those
that hold some. So an expert without rows costs nothing, and its weights are not read.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import round_up
from jaxmp.kernels.dequantize import dequantize
from jaxmp.kernels.grouped_matmul.groups import Groups, InStack
from jaxmp.kernels.matmul.api import matmul_precision, sum_over_tokens
from jaxmp.kernels.matmul.few_tokens import is_summed, summed_product
from jaxmp.sharding.tracing import expecting_trips

# Each tile reads its expert's matrix, so tiles should be large. Past these sizes the products get no faster.
CPU_TILE = 512
GPU_TILE = 2048
_SMALL_TILES_IN_A_LARGE = 4
_SMALLEST_TILE = 16  # with fewer rows, reading the matrix takes all the time


class _Tile(NamedTuple):
    expert: jax.Array
    start: jax.Array
    is_own: jax.Array  # [rows, 1]: a tile may reach into the rows of other tiles

    def of(self, x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(x, self.start, len(self.is_own))


_Visit = Callable[[_Tile, jax.Array], jax.Array]


def multiply_few_rows(x: jax.Array, weight: InStack, scales: InStack | None, groups: Groups) -> jax.Array:
    """`multiply` for a decoding step. With `scales`, the weight holds codes."""

    def multiply_tile(rows: jax.Array, expert: jax.Array) -> jax.Array:
        stored = weight.matrix(expert)
        matrix = stored.astype(x.dtype) if scales is None else dequantize(stored, scales.matrix(expert), x.dtype)
        if is_summed(groups.placement, len(rows)):
            return summed_product(groups.placement, rows, matrix, inputs=1)
        return _dot(rows, matrix, over=1)

    return _by_tile(multiply_tile, x, weight.stack.shape[2], groups)


@partial(jax.jit, static_argnames="over")
def multiply(x: jax.Array, weight: InStack, groups: Groups, over: int) -> jax.Array:
    """The product of each row with its expert's matrix, summed `over` that axis of the matrix."""
    width = weight.stack.shape[3 - over]
    return _by_tile(lambda rows, expert: _dot(rows, weight.matrix(expert), over), x, width, groups)


def _dot(rows: jax.Array, matrix: jax.Array, over: int) -> jax.Array:
    return jnp.tensordot(
        rows, matrix, (1, over), precision=matmul_precision(rows.dtype), preferred_element_type="float32"
    )


def _by_tile(
    multiply: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, width: int, groups: Groups
) -> jax.Array:
    """[rows, width]: `multiply(rows, expert)` for the rows of `x` that each expert has."""

    def write(tile: _Tile, result: jax.Array) -> jax.Array:
        product = multiply(tile.of(x), tile.expert).astype(x.dtype)
        rows = jnp.where(tile.is_own, product, tile.of(result))
        return jax.lax.dynamic_update_slice_in_dim(result, rows, tile.start, axis=0)

    return _for_each_tile(write, jnp.zeros((len(x), width), x.dtype), groups, len(x))


@jax.jit
def compute_weight_gradient(gradient: jax.Array, x: jax.Array, groups: Groups) -> jax.Array:
    """Every expert's matrix must be written. One batched product takes the first rows of each, and tiles the rest."""
    size, _ = _tile_sizes(groups, len(x))
    ends = jnp.cumsum(groups.sizes)
    starts = ends - groups.sizes
    first_rows = starts[:, None] + jnp.arange(size)

    def firsts(rows: jax.Array) -> jax.Array:
        return jnp.where((first_rows < ends[:, None])[..., None], jnp.take(rows, first_rows, axis=0, mode="clip"), 0)

    def add(tile: _Tile, sums: jax.Array) -> jax.Array:
        own = jnp.where(tile.is_own, tile.of(gradient), 0)
        (product,) = sum_over_tokens(own[None], tile.of(x)[None])
        return jax.lax.dynamic_update_index_in_dim(
            sums, jax.lax.dynamic_index_in_dim(sums, tile.expert, keepdims=False) + product, tile.expert, axis=0
        )

    sums = sum_over_tokens(firsts(gradient), firsts(x))
    return _for_each_tile(add, sums, groups, len(x), skipped=size).astype(x.dtype)


def _for_each_tile(visit: _Visit, carry: jax.Array, groups: Groups, rows: int, skipped: int = 0) -> jax.Array:
    """Cover each expert's rows, after its first `skipped`, with large tiles and then small ones, which waste less."""
    large, small = _tile_sizes(groups, rows)
    experts = len(groups.sizes)
    sizes = jnp.maximum(groups.sizes - skipped, 0)
    ends = jnp.cumsum(groups.sizes)
    starts = ends - sizes
    mean_size = left_on_average = max(groups.mean_size - skipped, 0)

    if large > small:
        # A large tile that is over half full is quicker than small ones, each of which reads the matrix.
        in_large_tiles = (sizes + (large - 1) // 2) // large * large
        middles = jnp.minimum(starts + in_large_tiles, ends)
        large_tiles = round(mean_size / large)
        left_on_average = max(mean_size - large_tiles * large, 0)
        with expecting_trips(experts * large_tiles):
            carry = _loop(visit, carry, starts, middles, large, rows)
        starts = middles

    # An expert's last tile is half empty on average. With few rows, most experts have no tile.
    small_tiles = min(left_on_average / small + 0.5, mean_size)
    with expecting_trips(experts * small_tiles):
        return _loop(visit, carry, starts, ends, small, rows)


def _tile_sizes(groups: Groups, rows: int) -> tuple[int, int]:
    most = CPU_TILE if groups.placement.platform == "cpu" else GPU_TILE
    # Under an even load, one large tile holds nearly any expert's rows: the mean, and two standard deviations.
    usual = groups.mean_size + 2 * math.sqrt(groups.mean_size)
    large = min(round_up(math.ceil(usual), _SMALLEST_TILE), most, rows)
    if large < _SMALL_TILES_IN_A_LARGE * _SMALLEST_TILE:
        return large, large
    return large, round_up(large // _SMALL_TILES_IN_A_LARGE, _SMALLEST_TILE)


def _loop(visit: _Visit, carry: jax.Array, starts: jax.Array, ends: jax.Array, size: int, rows: int) -> jax.Array:
    """Visit the tiles of `size` rows that cover each expert's rows from its start to its end."""
    counts = (ends - starts + size - 1) // size
    counts_so_far = jnp.cumsum(counts)
    # Tile number i of the loop begins at origins[its expert] + i * size.
    origins = starts - (counts_so_far - counts) * size

    def step(number: jax.Array, carry: jax.Array) -> jax.Array:
        expert = (number >= counts_so_far).sum()
        first = origins[expert] + number * size
        start = jnp.minimum(first, rows - size)
        indices = start + jnp.arange(size)[:, None]
        return visit(_Tile(expert, start, (first <= indices) & (indices < ends[expert])), carry)

    return jax.lax.fori_loop(0, counts_so_far[-1], step, carry)
