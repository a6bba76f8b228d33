"""Attention masks, kept as their description until attention needs them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxmp.types import Array

Select = Callable[[Array], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Mask:
    """Which keys a query may see. Every condition that is given must hold.

    causal: no later key, except those before `prefix_length` [batch], which every query sees.
    keys: [batch, k] booleans, False on padding.
    segments: [batch, k] integers. A query sees only the keys with its own number.
    dense: [batch, q, k] booleans.
    """

    causal: bool = field(default=False, metadata={"static": True})
    prefix_length: Array | None = None
    keys: Array | None = None
    segments: Array | None = None
    dense: Array | None = None

    def allowed(self, queries: Array, keys: int) -> jax.Array:
        """[batch or 1, q, keys] booleans for the queries at the indices `queries` [batch or 1, q]."""

        def at_queries(x: Array) -> jax.Array:
            return jnp.take_along_axis(x, queries.reshape(queries.shape + (1,) * (x.ndim - 2)), axis=1)

        def at_all_keys(x: Array) -> Array:
            return x

        return self.allows(queries[..., None], jnp.arange(keys), at_queries, at_all_keys)

    def allows(self, rows: Array, columns: jax.Array, of_rows: Select, of_columns: Select) -> jax.Array:
        """[batch or 1, q, k] booleans for the query indices `rows` [batch or 1, q, 1] and the key indices `columns`.

        `of_rows` selects those queries from an array's second axis, and `of_columns` those keys from its last.
        """
        allowed = jnp.ones((*rows.shape[:2], len(columns)), bool)
        if self.causal:
            prefix = 0 if self.prefix_length is None else self.prefix_length[:, None, None]
            allowed &= (columns <= rows) | (columns < prefix)
        if self.keys is not None:
            allowed &= of_columns(self.keys)[:, None].astype(bool)
        if self.segments is not None:
            allowed &= of_rows(self.segments)[..., None] == of_columns(self.segments)[:, None]
        if self.dense is not None:
            allowed &= of_columns(of_rows(self.dense)).astype(bool)
        return allowed
