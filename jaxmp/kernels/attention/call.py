"""The arguments of one attention call, and how a GPU kernel runs them on each device's sequences and heads."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax

from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.kernels.attention.mask_and_bias import MaskAndBias, RelativeBias
from jaxmp.kernels.dropout import DropoutMask
from jaxmp.sharding.axes import Axes
from jaxmp.sharding.mesh import CONTEXT
from jaxmp.sharding.placement import Placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """`queries`, `keys` and `values` are [batch, seq, heads, head_dim]. A query that sees no key gives zeros.

    head_indices: [heads], each query head's index among those of all devices, on which its dropout depends.
    training: whether the gradients will be needed.
    """

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    terms: MaskAndBias
    dropout: DropoutMask | None
    head_indices: jax.Array | None
    scale: float = field(metadata={"static": True})
    training: bool = field(metadata={"static": True})

    def run_sharded(self, placement: Placement, attend: Callable[["AttentionCall"], jax.Array]) -> jax.Array:
        """`attend` on each device's shard of the call."""
        if placement.single_device:
            return attend(self)
        placement = self._restrict(placement)
        leaves = []
        specs = []
        for x, axes in self._list_leaves_with_axes():
            # shard_map needs even shards. XLA holds an uneven sharding with this same padding, so nothing moves.
            for dim, name in enumerate(axes):
                x = pad_to(x, dim, round_up(x.shape[dim], placement.ways(name)))
            leaves.append(x)
            specs.append(placement.compute(x.shape[: len(axes)], axes).spec)
        structure = jax.tree.structure(self)

        def attend_on_device(*shards: jax.Array) -> jax.Array:
            return attend(jax.tree.unflatten(structure, shards))

        output = placement.shard_map(attend_on_device, in_specs=tuple(specs), out_specs=specs[0])(*leaves)
        batch, _, heads, _ = self.queries.shape
        return output[:batch, :, :heads]

    def get_local_shapes(self, placement: Placement) -> "AttentionCall":
        """The call that one device makes, with shapes in place of arrays."""
        placement = self._restrict(placement)

        def get_shard_shape(x: jax.Array, axes: Axes) -> jax.ShapeDtypeStruct:
            shape = list(x.shape)
            for dim, name in enumerate(axes):
                shape[dim] = math.ceil(shape[dim] / placement.ways(name))
            return jax.ShapeDtypeStruct(tuple(shape), x.dtype)

        shards = [get_shard_shape(x, axes) for x, axes in self._list_leaves_with_axes()]
        return jax.tree.unflatten(jax.tree.structure(self), shards)

    def replace_terms(self, **changes: object) -> "AttentionCall":
        return dataclasses.replace(self, terms=dataclasses.replace(self.terms, **changes))  # type: ignore[arg-type]

    def _restrict(self, placement: Placement) -> Placement:
        """Of the sequence, only the stripes are sharded."""
        return placement.apart_from_batch("heads").with_rules({"seq": None if self.terms.stripes is None else CONTEXT})

    def _list_leaves_with_axes(self) -> list[tuple[jax.Array, Axes]]:
        """Its leaves in their order, each with the names of its leading axes."""
        terms = self.terms
        bias_axes = ("heads",) if isinstance(terms.bias, RelativeBias) else ("batch", "heads")
        return [
            (self.queries, ("batch", "seq", "heads")),
            *((x, ("batch", None, "heads")) for x in (self.keys, self.values)),
            *_name_axes(terms.mask, ("batch",)),
            *_name_axes(terms.bias, bias_axes),
            *_name_axes((terms.key_lengths, terms.query_lengths), ("batch",)),
            *_name_axes(terms.stripes, ("seq",)),
            *_name_axes(self.dropout, ("batch",)),
            *_name_axes(self.head_indices, ("heads",)),
        ]


def _name_axes(tree: object, axes: Axes) -> list[tuple[jax.Array, Axes]]:
    """A dimension of size 1 is broadcast, so every device needs it, and it gets no name."""
    named = []
    for x in jax.tree.leaves(tree):
        leaf_axes = tuple(name if size > 1 else None for name, size in zip(axes, x.shape, strict=False))
        named.append((x, leaf_axes))
    return named
