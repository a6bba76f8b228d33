"""The KV cache: the keys and values that attention keeps between passes. This one grows with each pass.

`jaxmp.nn.fixed_cache` has the one that generation uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxmp.errors import JaxmpError
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.window import Reach

KeysValues = tuple[jax.Array, jax.Array]  # each [batch, heads, slots, head_dim]
CACHE_AXES = ("batch", "heads", None, "head_dim")

Entries = dict[str, KeysValues]  # "self" for a layer's own tokens, and "memory" for an encoder's


@dataclass
class LayerCache:
    """One layer's part of the cache."""

    entries: Entries = field(default_factory=dict)

    def extend(self, new: KeysValues, mask: Mask | None, reach: Reach | None) -> tuple[KeysValues, Mask | None]:
        """Add a pass's keys and values. Returns those that its queries attend over, and their mask."""
        if "self" in self.entries:
            keys, values = (jnp.concatenate(parts, axis=2) for parts in zip(self.entries["self"], new, strict=True))
            if reach is not None and keys.shape[2] > reach.size:
                raise JaxmpError(
                    f"The text has {keys.shape[2]} tokens, but this model attends within {reach.size}. Shorten it."
                )
            new = keys, values
        self.entries["self"] = new
        return new, mask

    def memory(self, project: Callable[[], KeysValues], heads: int) -> KeysValues:
        """The keys and values of an encoder's output, which `project` computes in the first pass only."""
        if "memory" not in self.entries:
            self.entries["memory"] = project()
        return self.entries["memory"]


@dataclass
class Cache:
    """The entries of every layer of a `Stack`. A pass updates it in place."""

    layers: list[Entries] = field(default_factory=list)
