"""The operands of a grouped matmul."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from jaxmp.sharding.placement import Placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Groups:
    """How many of the sorted rows each expert has. Any rows after the last expert's belong to none."""

    sizes: jax.Array
    mean_size: float = field(metadata={"static": True})  # under an even load
    placement: Placement = field(metadata={"static": True})


class InStack(NamedTuple):
    """One layer of `stack` [layers, experts, outputs, inputs]. Slicing it out would copy all its experts."""

    stack: jax.Array
    layer: jax.Array | int

    def matrix(self, expert: jax.Array) -> jax.Array:
        index = self.layer * self.stack.shape[1] + expert
        return jax.lax.dynamic_index_in_dim(jax.lax.collapse(self.stack, 0, 2), index, keepdims=False)
