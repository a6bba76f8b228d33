"""How the reference attention cuts its scores into tiles, and which of them it must visit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.kernels.attention.mask_and_bias import Index, MaskAndBias, Window, tied_to
from jaxmp.sharding.placement import Placement
from jaxmp.types import Array

# The side of a tile. A CPU's should stay in its cache, and a GPU's must outlast the launch of a kernel.
_CPU_SIDE = 128
_GPU_SIDE = 512
# A GPU takes this many scores as one tile: a loop over tiles reads and writes its running sums again and again.
_GPU_WHOLE = 2**25


@dataclass(frozen=True)
class Tile:
    query: Index  # among the tiles of the queries
    key: Index  # among the tiles of the keys
    part: Index  # of the batch
    window: Window


@dataclass(frozen=True)
class Tiling:
    """Tiles of `rows` queries by `columns` keys, for one of the batch's `parts` at a time.

    With several parts, each is one row of every data shard, so that a row skips its own padding and other documents.
    """

    placement: Placement
    length: int  # the number of queries
    slots: int  # the number of keys
    rows: int
    columns: int
    parts: int
    by_values: bool  # whether the mask's values decide which tiles are visited, and not only its kind
    stripes: int = 1  # of which `length` is one. All visit the same tiles.
    decoding: bool = False  # whether the keys are a KV cache that few queries read
    unrolled: bool = False  # whether the program has this call once for each layer

    @classmethod
    def of(cls, placement: Placement, shape: tuple[int, ...], terms: MaskAndBias) -> "Tiling":
        """For queries of the `shape` [batch, seq, heads, head_dim]."""
        batch, length, heads, _ = shape
        slots = terms.slots
        on_cpu = placement.platform == "cpu"
        side = _side(placement)
        shards = placement.ways("batch")

        scores_per_device = math.ceil(batch / shards) * math.ceil(heads / placement.ways("heads")) * length * slots
        small_for_a_gpu = not on_cpu and scores_per_device <= _GPU_WHOLE
        bias_is_whole = isinstance(terms.bias, jax.Array)  # then the memory is quadratic anyway
        stripes = terms.stripes
        if stripes is not None and length == stripes.rows:
            return cls(placement, length, slots, length, columns=slots, parts=1, by_values=False, stripes=stripes.count)
        if stripes is None and (length <= side or bias_is_whole or small_for_a_gpu):
            return cls(placement, length, slots, rows=length, columns=slots, parts=1, by_values=False)

        may_hide_tiles = terms.mask.keys, terms.mask.segments, terms.key_lengths, terms.query_lengths
        # A trace without devices only counts the arithmetic, for which a loop's length must be known.
        by_values = placement.device is not None and any(x is not None for x in may_hide_tiles)
        row_by_row = by_values and on_cpu and batch % shards == 0 and terms.mask.dense is None
        parts = batch // shards if row_by_row else 1
        rows, count = (_even_side(length, side), 1) if stripes is None else (stripes.rows, stripes.count)
        return cls(placement, length, slots, rows, _even_side(slots, side), parts, by_values, count)

    @property
    def span(self) -> int:
        """The queries of the whole sequence that a row of tiles covers, over all stripes."""
        return self.rows * self.stripes

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles along the queries, and along the keys."""
        return math.ceil(self.length / self.rows), math.ceil(self.slots / self.columns)

    def cut(self, x: jax.Array, side: int) -> jax.Array:
        """[batch, ..., seq, head_dim] as [parts * tiles, batch / parts, ..., side, head_dim]."""
        x = pad_to(x, x.ndim - 2, round_up(x.shape[-2], side))
        x = x.reshape(-1, self.parts, *x.shape[1:-2], x.shape[-2] // side, side, x.shape[-1])
        x = jnp.moveaxis(x, (1, -3), (0, 1))
        return x.reshape(-1, *x.shape[2:])

    def join(self, x: jax.Array) -> jax.Array:
        """The opposite of `cut`, for the queries."""
        x = x.reshape(self.parts, -1, *x.shape[1:])
        x = jnp.moveaxis(x, (0, 1), (1, -3))
        x = x.reshape(-1, *x.shape[2:-3], x.shape[-3] * self.rows, x.shape[-1])
        return x[..., : self.length, :]

    def of_part[T](self, tree: T, tile: Tile) -> T:
        """The rows of the batch that `tile` covers, from arrays that are [batch or 1, ...] or scalars."""

        def pick(x: jax.Array) -> jax.Array:
            if not x.ndim or len(x) == 1:
                return x
            return x.reshape(-1, self.parts, *x.shape[1:])[:, tile.part]

        return tree if self.parts == 1 else jax.tree.map(pick, tree)

    def sweep[T](self, visit: Callable[[T, Tile], T], state: T, queries: jax.Array, terms: MaskAndBias) -> T:
        """`state = visit(state, tile)` for each tile in which a query may see a key. `queries` are already cut."""
        if self.grid == (1, 1):
            return visit(state, self._tile(terms, 0, 0, 0))
        if self.by_values:
            return self._sweep_by_values(visit, state, queries, terms)

        def visit_place(state: T, place: Array) -> tuple[T, None]:
            return visit(state, self._tile(terms, *place)), None

        places = np.argwhere(self._possible(terms)[None]).astype(np.int32)
        state, _ = jax.lax.scan(visit_place, state, tied_to(queries, places))
        return state

    def _sweep_by_values[T](self, visit: Callable[[T, Tile], T], state: T, queries: jax.Array, terms: MaskAndBias) -> T:
        """A loop whose length is known only when it runs."""
        possible = self._possible(terms)
        needed = jnp.broadcast_to(self._needed(terms) & possible, (queries.shape[1] * self.parts, *self.grid))
        needed = needed.reshape(-1, self.parts, *self.grid).any(0)
        places = jnp.argwhere(needed, size=self.parts * int(possible.sum()))
        places, count = tied_to(queries, (places, needed.sum()))

        def visit_nth(n: jax.Array, state: T) -> T:
            return visit(state, self._tile(terms, *places[n]))

        return jax.lax.fori_loop(0, count, visit_nth, state)

    def _tile(self, terms: MaskAndBias, part: Index, row: Index, column: Index) -> Tile:
        first_query = row * self.rows if terms.stripes is None else terms.stripes.first_query(row)
        window = Window(first_query, self.rows, column * self.columns, self.columns)
        return Tile(part * self.grid[0] + row, part * self.grid[1] + column, part, window)

    def _starts(self, terms: MaskAndBias) -> tuple[np.ndarray, np.ndarray]:
        """The first query [tiles, 1] and the first key [tiles] of each tile. An adapter's keys are negative."""
        first_query = np.arange(self.grid[0])[:, None] * self.span
        first_key = np.arange(0, self.slots, self.columns) - terms.adapter_slots
        return first_query, first_key

    def _possible(self, terms: MaskAndBias) -> np.ndarray:
        """[query tiles, key tiles]: False where the kind of mask hides a whole tile, whatever its values."""
        if not terms.strictly_causal:
            return np.ones(self.grid, bool)
        first_query, first_key = self._starts(terms)
        possible = first_key < first_query + self.span
        if terms.reach is not None:
            possible &= (first_key + self.columns > terms.reach.first_key(first_query)) | (first_key < 0)
        return possible

    def _needed(self, terms: MaskAndBias) -> jax.Array:
        """[batch or 1, query tiles, key tiles]: False where the mask's values hide a whole tile."""
        mask = terms.mask
        first_query, first_key = self._starts(terms)
        needed = jnp.ones((1, *self.grid), bool)
        if mask.causal and mask.prefix_length is not None:
            needed &= (first_key < first_query + self.span) | (first_key < mask.prefix_length[:, None, None])
        if mask.keys is not None:
            needed &= _by_tile(mask.keys, self.columns, terms.adapter_slots).any(2)[:, None]
        if mask.segments is not None:
            # A tile is needed if its queries' and its keys' ranges of segment numbers overlap.
            of_queries = _by_tile(mask.segments, self.span)
            of_keys = _by_tile(mask.segments, self.columns, terms.adapter_slots)
            needed &= of_queries.min(2)[..., None] <= of_keys.max(2)[:, None]
            needed &= of_queries.max(2)[..., None] >= of_keys.min(2)[:, None]
        if terms.key_lengths is not None:
            needed &= first_key < terms.key_lengths[:, None, None]
        needed |= first_key < 0
        if terms.query_lengths is not None:
            needed &= first_query < terms.query_lengths[:, None, None]
        return needed


def block_of_stripes(placement: Placement, length: int, count: int) -> int:
    """The queries in a block, when `length` of them are dealt into `count` stripes."""
    most = math.ceil(length / count)
    if most <= _side(placement):
        return round_up(most, 2)  # cuDNN takes a bias only for an even number of queries
    return _even_side(most, _side(placement))


def _side(placement: Placement) -> int:
    return _CPU_SIDE if placement.platform == "cpu" else _GPU_SIDE


def _even_side(size: int, most: int) -> int:
    """The side that cuts `size` into the fewest tiles of up to `most`, with little padding in the last."""
    tiles = math.ceil(size / most)
    return round_up(math.ceil(size / tiles), 8)


def _by_tile(x: Array, side: int, before: int = 0) -> jax.Array:
    """[batch, seq] as [batch, tiles, side]. The first entry is repeated `before` times, and the last fills its tile."""
    after = -(before + x.shape[1]) % side
    return jnp.pad(x, [(0, 0), (before, after)], mode="edge").reshape(len(x), -1, side)
