"""How far back a causal query sees: a sliding window, or the chunk that it is in."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxmp.errors import JaxmpError, whole_number


@dataclass(frozen=True)
class Reach:
    """A query sees at most `size` keys, its own included. If `chunked`, it sees only those in its chunk of `size`."""

    size: int
    chunked: bool = False

    @classmethod
    def of(cls, window: int | None, chunk: int | None) -> "Reach | None":
        if window is not None and chunk is not None:
            raise JaxmpError(f"An attention layer has both window={window} and chunk={chunk}. Give it one of them.")
        if window is not None:
            return cls(whole_number("The attention window", window))
        if chunk is not None:
            return cls(whole_number("The attention chunk", chunk), chunked=True)
        return None

    def first_key[Indices: (np.ndarray, jax.Array)](self, queries: Indices) -> Indices:
        """The index of the earliest key that each of `queries` sees. Chunks are counted from the index 0."""
        if self.chunked:
            return queries - queries % self.size
        return queries - (self.size - 1)
