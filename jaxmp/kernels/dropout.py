"""Dropout masks as a hash of each entry's index, so that any device or tile can compute its own part."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.types import Array

GOLDEN_RATIO = 0x9E3779B1
MURMUR_MULTIPLIERS = 0x85EBCA6B, 0xC2B2AE35


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DropoutMask:
    """One mask, as two random words for each row of the batch, or each packed token. They can make any part of it."""

    first: jax.Array
    second: jax.Array
    rate: float = field(metadata={"static": True})

    @property
    def threshold(self) -> int:
        """An entry is kept if its hash is at least this."""
        return int(self.rate * 2**32)

    def __call__(self, x: jax.Array, *index_terms: Array) -> jax.Array:
        """Dropout on `x` [batch, ...]. An entry's flat index within its row is the sum of the `index_terms`."""
        first = jnp.expand_dims(self.first, range(self.first.ndim, x.ndim))
        second = jnp.expand_dims(self.second, range(self.second.ndim, x.ndim))
        # The terms are added to the word one by one. Their own sum is the same in all layers, so it would be stored.
        state = first * np.uint32(GOLDEN_RATIO)
        for term in index_terms:
            state = state + term
        bits = hash_words(_finalise(state), second)
        return jnp.where(bits >= np.uint32(self.threshold), x / (1 - self.rate), 0)


def hash_words(state: jax.Array, *words: jax.typing.ArrayLike) -> jax.Array:
    """Fold uint32 `words` into `state`, with MurmurHash3's finaliser after each.

    Unlike Threefry it fuses with its neighbours, so masks are cheap to compile and to draw again in the
    backward pass, and are never stored.
    """
    for word in words:
        state = _finalise(state * np.uint32(GOLDEN_RATIO) + word)
    return state


def _finalise(state: jax.Array) -> jax.Array:
    state = (state ^ (state >> 16)) * np.uint32(MURMUR_MULTIPLIERS[0])
    state = (state ^ (state >> 13)) * np.uint32(MURMUR_MULTIPLIERS[1])
    return state ^ (state >> 16)
