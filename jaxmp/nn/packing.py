"""Running a padded batch without its padding.

The real tokens of each data shard's examples are laid end to end in one packed row. Every layer that treats tokens
one by one runs on those rows. Attention alone sees the padded rows again, so its masks, biases and dropout are those
of the unpacked batch, and it skips the padding by the examples' lengths.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import move_rows, pad_to, take_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Packing:
    """Where each token is in the padded batch [batch, width], and in the packed one [rows, size].

    A packed row holds an equal number of consecutive padded rows, so no token leaves its data shard.
    """

    examples: jax.Array  # [batch]: each padded row's place in the global batch, which decides its dropout
    lengths: jax.Array  # [batch]
    to_packed: jax.Array  # [rows, padded tokens of a row]: the index in the packed row, or -1 for padding
    to_padded: jax.Array  # [rows, size]: the opposite, with -1 past the row's last token
    width: int = field(metadata={"static": True})

    @classmethod
    def of(
        cls, examples: jax.Array, lengths: jax.Array, *, width: int, rows: int, per_row: int, size: int
    ) -> "Packing":
        """For `rows` packed rows of `size` tokens, each made of `per_row` padded rows."""
        by_row = pad_to(lengths, 0, rows * per_row).reshape(rows, per_row)
        ends = jnp.cumsum(by_row, 1)
        starts = ends - by_row
        columns = jnp.arange(width)
        tokens = jnp.arange(size)
        to_packed = jnp.where(columns < by_row[..., None], starts[..., None] + columns, -1)
        owners = (tokens[:, None] >= ends[:, None]).sum(2)  # each packed token's padded row, or per_row for none
        to_padded = jnp.where(owners < per_row, owners * width + tokens - take_rows(starts, owners), -1)
        return cls(
            examples=examples, lengths=lengths, to_packed=to_packed.reshape(rows, -1), to_padded=to_padded, width=width
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.to_padded.shape

    def pack(self, x: jax.Array) -> jax.Array:
        """[batch, width, ...] as [rows, size, ...], with zeros after each row's tokens."""
        x = pad_to(x, 0, self.to_packed.size // self.width).reshape(*self.to_packed.shape, *x.shape[2:])
        return move_rows(x, self.to_padded, self.to_packed)

    def unpack(self, x: jax.Array) -> jax.Array:
        """The opposite of `pack`, with zeros for the padding."""
        x = move_rows(x, self.to_packed, self.to_padded)
        return x.reshape(-1, self.width, *x.shape[2:])[: len(self.lengths)]

    def origins(self) -> tuple[jax.Array, jax.Array]:
        """Each packed token's example, and its index in that example."""
        examples = jnp.broadcast_to(self.examples[:, None], (len(self.examples), self.width))
        return self.pack(examples), self.to_padded % self.width


_current: ContextVar[Packing | None] = ContextVar("packing", default=None)


@contextmanager
def packed_as(packing: Packing | None) -> Iterator[None]:
    """Tell the layers called inside how their input is packed. Only dropout and attention need to know."""
    token = _current.set(packing)
    try:
        yield
    finally:
        _current.reset(token)


def current_packing() -> Packing | None:
    return _current.get()
