"""The mask and the bias of the attention scores. They are made a window at a time, so that neither is ever whole."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import pad_to, round_up, running_maximum, segment_starts
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.stripes import Stripes
from jaxmp.kernels.attention.window import Reach
from jaxmp.types import Array

Index = jax.Array | int  # traced inside a loop over windows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RelativeBias:
    """A bias that depends on the key's index minus the query's, as T5's does.

    `values` [heads, 2 * reach + 1] is for the distances -reach to reach. Further ones count as the last.
    """

    values: jax.Array


Bias = RelativeBias | jax.Array


@dataclass(frozen=True)
class Window:
    """A rectangle of the scores: `rows` queries from the index `row`, by `columns` slots from the index `column`.

    It may overhang the ends, but no further than one that starts at a multiple of its size.
    """

    row: Index
    rows: int
    column: Index
    columns: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class MaskAndBias:
    """What hides the scores of one attention call, and what is added to them.

    slots: the number of keys.
    adapter_slots: how many of the first slots a prefix adapter has added. All queries see them, without a bias, and
        the mask and the bias describe only the slots after them.
    key_lengths: [batch]. Later keys are hidden.
    query_lengths: [batch]. The results of later queries are not used, and their gradients are zero.
    most_segments: if given, each segment is one unbroken run, and no row has more.
    reach: if given, the mask is strictly causal, and keys out of reach are hidden. Chunks start at the first slot.
    stripes: if given, the queries have been dealt into these. All else describes them in their own order.
    """

    mask: Mask
    bias: Bias | None
    slots: int = field(metadata={"static": True})
    adapter_slots: int = field(metadata={"static": True})
    key_lengths: jax.Array | None = None
    query_lengths: jax.Array | None = None
    most_segments: int | None = field(default=None, metadata={"static": True})
    reach: Reach | None = field(default=None, metadata={"static": True})
    stripes: Stripes | None = None

    @property
    def token_slots(self) -> int:
        return self.slots - self.adapter_slots

    @property
    def strictly_causal(self) -> bool:
        """Whether no query sees a later token. Under GLM's prefix, some do."""
        return self.mask.causal and self.mask.prefix_length is None

    def with_bias(self, bias: Bias | None) -> "MaskAndBias":
        return dataclasses.replace(self, bias=bias)

    def within(self, reach: Reach | None) -> "MaskAndBias":
        """The terms of a layer with a window or chunks. A whole mask that is not causal takes their place."""
        mask = self.mask
        if reach is None or (mask.dense is not None and not mask.causal):
            return self
        if not self.strictly_causal:
            raise JaxmpError(
                "Attention with a window or chunks must be causal, without a prefix_length. "
                "Call it with mask=nn.Mask(causal=True)."
            )
        if reach.chunked and (mask.keys is not None or mask.segments is not None):
            return self._with_chunks_as_segments(reach.size)
        return self if self.token_slots <= reach.size else dataclasses.replace(self, reach=reach)

    def _with_chunks_as_segments(self, size: int) -> "MaskAndBias":
        """Chunks that start at each row's or document's first real token, which is known only as the program runs."""
        mask = self.mask
        length = self.token_slots
        if length <= size and mask.segments is None:
            return self
        index = jnp.arange(length)[None]
        start = jnp.zeros_like(index)
        if mask.keys is not None:
            start = jnp.argmax(mask.keys, axis=1, keepdims=True)
        if mask.segments is not None:
            start = jnp.maximum(start, running_maximum(jnp.where(segment_starts(mask.segments), index, 0)))
        chunks = index - (index - start) % size  # each is numbered by its first token
        return dataclasses.replace(
            self,
            mask=dataclasses.replace(mask, segments=chunks),
            most_segments=None if self.most_segments is None else self.most_segments + (length - 1) // size,
            reach=Reach(size) if length > size else None,  # wherever chunks start, they lie within this window
        )

    def mask_in(self, window: Window) -> jax.Array:
        """[batch or 1, rows, columns] booleans: whether each query may see each key."""

        def of_rows(x: Array) -> jax.Array:
            return _cut(x, 1, window.row, window.rows)

        def of_columns(x: Array) -> jax.Array:
            return self._cut_columns(x, window)

        rows = window.row + jnp.arange(window.rows)[None, :, None]
        columns = window.column - self.adapter_slots + jnp.arange(window.columns)  # negative for an adapter's slots
        allowed = (columns < self.token_slots) & self.mask.allows(rows, columns, of_rows, of_columns)
        if self.reach is not None:
            allowed &= columns >= self.reach.first_key(rows)
        if self.key_lengths is not None:
            allowed &= columns < self.key_lengths[:, None, None]
        if self.adapter_slots:
            allowed |= columns < 0
        return allowed

    def bias_in(self, window: Window) -> jax.Array:
        """[batch or 1, heads, rows, columns]."""
        assert self.bias is not None
        if isinstance(self.bias, RelativeBias):
            return self._relative_bias_in(self.bias.values, window)
        return self._cut_columns(_cut(self.bias, 2, window.row, window.rows), window)

    def _relative_bias_in(self, values: jax.Array, window: Window) -> jax.Array:
        """Each diagonal of the window has one value, so each row is the list of those values, shifted by one.

        Shifted copies have a plain sum as their gradient, where a lookup for each score would have a scatter.
        """
        rows = window.rows
        span = rows + window.columns
        reach = values.shape[1] // 2
        least_distance = window.column - self.adapter_slots - window.row - (rows - 1)
        diagonals = values[:, (least_distance + jnp.arange(span)).clip(-reach, reach) + reach]
        # Cutting repeats of a list into rows that are one entry shorter shifts each row by one.
        shifted = jnp.tile(diagonals, (1, rows))[:, : rows * (span - 1)].reshape(-1, rows, span - 1)
        bias = shifted[None, ..., rows - 1 :]
        if not self.adapter_slots:
            return bias
        return jnp.where(window.column + jnp.arange(window.columns) < self.adapter_slots, 0, bias)

    def _cut_columns(self, x: Array, window: Window) -> jax.Array:
        return _cut(x, x.ndim - 1, window.column, window.columns, before=self.adapter_slots)


def tied_to[T](queries: jax.Array, starts: T) -> T:
    """The windows' `starts`, made to depend on `queries`, so that they seem different in each layer.

    JAX hoists what is the same in every layer out of their loop, and would keep the masks of all windows at once.
    """
    _, starts = jax.lax.optimization_barrier((jax.lax.stop_gradient(queries), starts))
    return starts


def _cut(x: Array, axis: int, start: Index, size: int, before: int = 0) -> jax.Array:
    """`size` entries along `axis` from `start`, after `before` zeros are put in front."""
    padded = pad_to(jnp.asarray(x), axis, round_up(before + x.shape[axis], size), before)
    if padded.shape[axis] == size:
        return padded
    return jax.lax.dynamic_slice_in_dim(padded, start, size, axis)
