"""Cutting a stack's input and arguments into microbatches, and joining the results."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.kernels.array_ops import round_up
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.mask_and_bias import RelativeBias
from jaxmp.nn.block_call import Arguments
from jaxmp.nn.packing import Packing
from jaxmp.nn.rotary import Rotation
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.schedule import usual_microbatches
from jaxmp.types import PyTree

Leaves = dict[int, jax.Array]  # some arrays of a tree, by the indices of their leaves


@dataclass(frozen=True)
class Cutting:
    """Each shard of the batch gives consecutive rows to every microbatch, so no row leaves its devices."""

    rows: int
    microbatches: int = 1
    data_axes: tuple[str, ...] = ()  # along which copies of the pipeline run on their own
    copies: int = 1
    shards_a_copy: int = 1  # of the batch, by its other mesh axes

    @classmethod
    def of(cls, placement: Placement, rows: int, microbatches: int | None) -> "Cutting":
        shards = placement.ways("batch")
        most = math.ceil(rows / shards)
        count = min(microbatches, most) if microbatches else usual_microbatches(most, placement.stages)
        # On their own, the copies add up their gradients once a pass. Left to XLA, they would do so in every tick.
        users_of_data = [name for name, axes in placement.rules.table if "data" in axes]
        if users_of_data != ["batch"] or placement.mesh_axes("batch")[:1] != ("data",):
            return cls(rows, count, shards_a_copy=shards)
        assert placement.mesh is not None
        copies = placement.mesh.shape["data"]
        return cls(rows, count, ("data",), copies, shards // copies)

    @property
    def parts(self) -> int:
        return self.copies * self.shards_a_copy * self.microbatches

    def pad_rows(self, x: jax.Array, padded_rows: int | None = None) -> jax.Array:
        """`x` with equally many rows for each part. The padding repeats the last row, so it stays finite."""
        missing = (padded_rows or round_up(len(x), self.parts)) - len(x)
        return jnp.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1), mode="edge") if missing else x

    def cut(self, x: jax.Array, padded_rows: int | None = None) -> jax.Array:
        """[rows, ...] as [copies, microbatches, rows, ...], after `pad_rows`."""
        x = self.pad_rows(x, padded_rows)
        x = jnp.reshape(x, (self.copies, self.shards_a_copy, self.microbatches, -1, *x.shape[1:]))
        return jax.lax.collapse(jnp.swapaxes(x, 1, 2), 2, 4)

    def join(self, x: jax.Array) -> jax.Array:
        """The opposite of `cut`."""
        x = x.reshape(self.copies, self.microbatches, self.shards_a_copy, -1, *x.shape[3:])
        return jax.lax.collapse(jnp.swapaxes(x, 1, 2), 0, 4)[: self.rows]

    def row_numbers(self) -> jax.Array:
        """[copies, microbatches, rows], with -1 for the padding."""
        numbers = np.arange(round_up(self.rows, self.parts))
        return self.cut(jnp.asarray(np.where(numbers < self.rows, numbers, -1)))


@dataclass(frozen=True)
class SortedArguments:
    """The blocks' arguments and the packing of their input, with the arrays taken out."""

    structure: jax.tree_util.PyTreeDef
    constants: list[object]  # the leaves, with None for the arrays
    own: Leaves  # cut into microbatches
    shared: Leaves

    def without_arrays(self) -> "SortedArguments":
        return replace(self, own={}, shared={})

    def rebuilt(self, own: Leaves, shared: Leaves) -> tuple[Arguments, Packing | None]:
        arrays = own | shared
        leaves = [arrays.get(index, constant) for index, constant in enumerate(self.constants)]
        return jax.tree.unflatten(self.structure, leaves)


def sortings(cutting: Cutting, arguments: Arguments, packing: Packing | None) -> Iterator[SortedArguments]:
    """The ways to tell the arguments that have a row for each example from the others, those that cut least first.

    jaxmp's own arguments are known. Any other array with as many rows as the batch may be either, such as one value for
    each of 8 heads in a batch of 8.
    """
    tree = arguments, packing
    leaves, structure = jax.tree.flatten(tree)
    arrays = {index: jnp.asarray(x) for index, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}
    constants = [None if index in arrays else leaf for index, leaf in enumerate(leaves)]
    padded_rows = _padded_rows(cutting, tree)
    has_rows = [index for index, x in arrays.items() if x.ndim and len(x) in padded_rows]

    by_example = _indices_in(tree, (Mask, Rotation, Packing), arguments.kwargs.get("memory"))
    known = [index for index in has_rows if index in by_example]
    doubtful = [index for index in has_rows if index not in by_example | _indices_in(tree, (RelativeBias,))]
    for count in range(len(doubtful) + 1):
        for chosen in itertools.combinations(doubtful, count):
            own = {index: cutting.cut(arrays[index], padded_rows[len(arrays[index])]) for index in (*known, *chosen)}
            shared = {index: x for index, x in arrays.items() if index not in own}
            yield SortedArguments(structure, constants, own, shared)


def _padded_rows(cutting: Cutting, tree: PyTree) -> dict[int, int]:
    """For each length that an array with rows can have, the length to which it is padded.

    The masks of a packed batch have a row for each example, and must be cut where its packed rows are.
    """
    lengths = {cutting.rows: round_up(cutting.rows, cutting.parts)}
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Packing)):
        if isinstance(node, Packing):
            lengths.setdefault(len(node.lengths), node.to_packed.size // node.width)
    return lengths


def _indices_in(tree: PyTree, types: tuple[type, ...], array: object = None) -> set[int]:
    """The indices of the leaves that lie inside a node of these types, or are `array`."""
    flags = []
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types)):
        flags += [isinstance(node, types) or node is array] * len(jax.tree.leaves(node))
    return {index for index, flag in enumerate(flags) if flag}
