"""Products and lookups for the few tokens of a decoding step: the weight stays where it is stored, and they go to it.

A step reads every weight once. So a copy of one, or a move to its compute sharding, would cost more than the step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxmp.kernels.array_ops import pad_to
from jaxmp.kernels.matmul.api import matmul_precision
from jaxmp.sharding.axes import Axes
from jaxmp.sharding.placement import Placement

# In a loop over layers, XLA copies a matrix product's weight out of its stack, but not a plain sum's. A sum keeps up
# with the memory for this many tokens.
_MOST_SUMMED_ON_CPU = 16
_MOST_SUMMED_ON_GPU = 4
_MOST_SUMMED_OUTSIDE_STACK = 7  # on a CPU. With more, a matrix product that need not copy is faster.
_MOST_SUMMED_QUERIES = 32  # of one key/value head


def is_summed(placement: Placement, tokens: int) -> bool:
    """Whether the products of a step with this many tokens are sums."""
    if placement.platform == "cpu":
        return tokens <= _MOST_SUMMED_ON_CPU
    return tokens <= _MOST_SUMMED_ON_GPU and placement.ways("batch") == 1


def is_attention_summed(placement: Placement, queries: int) -> bool:
    """Whether a step attends by `summed_attention_product`, with so many `queries` for each key/value head."""
    return placement.is_on_cpu and queries <= _MOST_SUMMED_QUERIES


def unrolls_layers(placement: Placement, tokens: int) -> bool:
    """A GPU's matrix product reads a slice in place if it is a fixed one. A CPU's copies that too."""
    return placement.platform != "cpu" and not is_summed(placement, tokens)


@dataclass(frozen=True)
class Stored:
    """Where a weight is. A quantised one has the `shape` of its codes."""

    placement: Placement
    shape: tuple[int, ...]
    axes: Axes
    needs_no_copy: bool = False  # before a matrix product: it is in no stack, and is neither cast nor dequantised

    def is_summed(self, tokens: int) -> bool:
        if self.needs_no_copy and self.placement.is_on_cpu:
            return tokens <= _MOST_SUMMED_OUTSIDE_STACK
        return is_summed(self.placement, tokens)

    def beside(self, x: jax.Array, dims: Sequence[int]) -> jax.Array:
        """`x`, whose last dimensions are these `dims` of the weight, sharded as they are."""
        placement = self.placement
        if placement.single_device:
            return x
        sharding = placement.weight_storage(self.shape, self.axes, over_data=placement.fsdp)
        of_weight = [*sharding.spec, *[None] * len(self.shape)]
        taken = jax.tree.leaves(of_weight)
        batch = tuple(axis for axis in placement.mesh_axes("batch") if axis not in taken)
        lead = [batch or None, *[None] * x.ndim][: x.ndim - len(dims)]
        spec = PartitionSpec(*lead, *(of_weight[dim] for dim in dims))
        return jax.lax.with_sharding_constraint(x, sharding.update(spec=spec))


def product(stored: Stored, x: jax.Array, weight: jax.Array, inputs: int, dtype: DTypeLike | None) -> jax.Array:
    """`x` [batch, ..., *inputs] times `weight` [*outputs, *inputs], whose last `inputs` dimensions are summed."""
    lead = x.ndim - inputs
    outputs = weight.ndim - inputs
    weight = stored.beside(weight, range(weight.ndim))
    x = stored.beside(x, range(outputs, weight.ndim))
    if stored.is_summed(math.prod(x.shape[:lead])):
        y = summed_product(stored.placement, x, weight, inputs).astype(dtype or x.dtype)
    else:
        # XLA transposes the right operand of a product with several dimensions: let that be the tokens.
        dims = tuple(range(-inputs, 0))
        y = jnp.tensordot(weight, x, (dims, dims), precision=matmul_precision(x.dtype), preferred_element_type=dtype)
        y = jnp.moveaxis(y, range(outputs), range(-outputs, 0))
    return stored.beside(y, range(outputs))


def lookup(placement: Placement, table: jax.Array, axes: Axes, ids: jax.Array) -> jax.Array:
    """The rows `ids` of `table` [rows, size]."""
    stored = Stored(placement, table.shape, axes)
    return stored.beside(table_rows(placement, table, stored.beside(ids, ())), [1])


def table_rows(placement: Placement, table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with ids clipped to the table."""
    if ids.size > 1 or placement.single_device:
        return jnp.take(table, ids, axis=0, mode="clip")
    # The GPU compiler turns the lookup of one row into a slice, for which it all-gathers the table. So look up two.
    two = jax.lax.optimization_barrier(jnp.tile(ids.ravel(), 2))
    found = jax.lax.optimization_barrier(jnp.take(table, two, axis=0, mode="clip"))
    return found[0].reshape(*ids.shape, -1)


def summed_product(placement: Placement, x: jax.Array, weight: jax.Array, inputs: int) -> jax.Array:
    """The product as a sum, in float32. XLA makes one kernel of it, the weight's slice of its stack, and its cast."""
    lead, outputs = x.shape[:-inputs], weight.shape[:-inputs]
    x, weight = x.astype(jnp.float32), weight.astype(jnp.float32)
    summed = range(-inputs, 0)
    if placement.platform != "cpu":
        # XLA joins the tokens' sums into one kernel, which reads the weight once.
        by_token = [jnp.sum(token * weight, summed) for token in jax.lax.collapse(x, 0, len(lead))]
        return jnp.stack(by_token).reshape(*lead, *outputs)
    if not placement.single_device:  # merging dimensions could lose their sharding
        x = jnp.expand_dims(x, range(len(lead), len(lead) + len(outputs)))
        return jnp.sum(x * weight, summed)

    # One reduction with a sum for each token loads the weight once.
    matrix = weight.reshape(math.prod(outputs), -1)
    tokens = _written_out(x.reshape(math.prod(lead), -1))
    sums = jax.lax.reduce([matrix * token for token in tokens], [0.0] * len(tokens), _added, (1,))
    return jnp.stack(sums).reshape(*lead, *outputs)


def summed_attention_product(x: jax.Array, cached: jax.Array) -> jax.Array:
    """`x @ cached.mT` for each row and head, in float32. It reads a layer's keys or values once, in their stack."""
    cached = cached.astype(jnp.float32)
    terms = [cached * query[:, :, None] for query in _written_out(jnp.moveaxis(x.astype(jnp.float32), 2, 0))]
    return jnp.stack(jax.lax.reduce(terms, [0.0] * len(terms), _added, (3,)), axis=2)


def _written_out(rows: jax.Array) -> list[jax.Array]:
    """XLA's CPU backend would compute them anew for every output, even behind a barrier. It never fuses a scatter."""
    padded = pad_to(rows, 0, len(rows) + 1)  # the scatter of one row would be simplified
    return list(jnp.zeros_like(padded).at[jnp.arange(len(padded))].set(padded, unique_indices=True)[:-1])


def _added(first: list[jax.Array], second: list[jax.Array]) -> list[jax.Array]:
    return [a + b for a, b in zip(first, second, strict=True)]
