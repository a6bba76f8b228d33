"""Lookup tables, and the logits against one."""

import jax
import jax.numpy as jnp
from flax import nnx
from numpy.typing import ArrayLike

from jaxmp.kernels.matmul import few_tokens
from jaxmp.nn.ids import check_ids, check_positions
from jaxmp.nn.linear import DEFAULT_INIT, leading_axes, project
from jaxmp.nn.params import Initializer, constrain, param, read, true_value
from jaxmp.nn.setup import setup_of


class Embedding(nnx.Module):
    """A table of `rows` vectors. With `axis="vocab"` it is split; with `axis="positions"` it stays whole.

    An id outside the table is an error, or a row of NaN inside `jit`, where nothing can raise.
    """

    def __init__(
        self, rows: int, size: int, *, axis: str = "vocab", init: Initializer = DEFAULT_INIT, rngs: nnx.Rngs
    ) -> None:
        self.weight = param([(axis, rows), ("embed", size)], init, rngs=rngs)
        self.axis = axis

    @property
    def rows(self) -> int:
        return self.weight.shape[-2]

    def __call__(self, ids: ArrayLike) -> jax.Array:
        ids = check_positions(ids, self.rows) if self.axis == "positions" else check_ids(ids, self.rows)
        setup = setup_of(self)
        axes = (self.axis, "embed")
        # Read where it is stored: moving the rows found is cheaper than moving the table.
        table = setup.stored(true_value(self.weight), axes)
        if setup.execution.decoding:
            found = few_tokens.lookup(setup.placement, table, axes, jnp.asarray(ids))
        else:
            found = few_tokens.table_rows(setup.placement, setup.gathered(table, axes), jnp.asarray(ids))
        found = found.astype(setup.execution.dtype)
        in_table = (ids >= 0) & (ids < self.rows)
        found = jnp.where(in_table[..., None], found, jnp.nan)
        return constrain(self, found, (*leading_axes(ids.ndim), "embed"))

    def attend(self, x: jax.Array) -> jax.Array:
        """The float32 logits of `x` against this table, for a tied output."""
        return logits_of(self, x, self.weight)


def logits_of(module: nnx.Module, x: jax.Array, table: nnx.Param, bias: nnx.Param | None = None) -> jax.Array:
    """The float32 logits of `x` against `table` [vocab, embed]."""
    offset = None if bias is None else read(module, bias, jnp.float32)
    return project(module, x, table, offset, ("vocab",), jnp.float32)
