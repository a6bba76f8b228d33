"""A sparse layer on a mesh: each device gets an even share of the tokens and of the experts' weights.

`shard_map` needs even shards, so both are padded here. The padding is routed nowhere, and never leaves.
"""

import math
from dataclasses import replace
from functools import partial

import jax
from jax.sharding import PartitionSpec

from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.nn.experts.exchange import NO_EXPERT, Layout, mix
from jaxmp.nn.experts.mlps import GatedMLPs, Matrices
from jaxmp.sharding.axes import EXPERTS
from jaxmp.sharding.mesh import CONTEXT
from jaxmp.sharding.placement import Placement
from jaxmp.types import PyTree


def dispatch(placement: Placement, mlps: GatedMLPs, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted sum of the chosen experts' outputs, for `x` [batch, seq, size]."""
    if placement.single_device:
        tokens = (array.reshape(-1, array.shape[-1]) for array in (x, choices, weights))
        return mix(Layout(placement, (), mlps.count), mlps, *tokens).reshape(x.shape)
    batch, length, size = x.shape
    y = _on_mesh(placement, mlps, x, choices, weights).sum(0, dtype=x.dtype)
    if _keeps_rows(placement):
        return y[:batch, :length]
    rows_per_shard = math.ceil(batch / len(y))
    return y[:, : rows_per_shard * length].reshape(-1, length, size)[:batch]


def _mlp_axes(placement: Placement) -> tuple[str, ...]:
    """The mesh axes that shard each expert's width."""
    taken = placement.mesh_axes("batch") + placement.mesh_axes(EXPERTS)
    return tuple(axis for axis in placement.mesh_axes("mlp") if axis not in taken)


def _scatters_sums(placement: Placement) -> bool:
    """Whether sequence parallelism lets a reduce-scatter add up the shards of the width. XLA would all-reduce."""
    mlp_axes = _mlp_axes(placement)
    return bool(mlp_axes) and (*_context_axes(placement), *mlp_axes) == placement.mesh_axes("seq")


def _context_axes(placement: Placement) -> tuple[str, ...]:
    return (CONTEXT,) if placement.sequence_shards > 1 else ()


def _keeps_rows(placement: Placement) -> bool:
    """Whether the sequence is sharded already, so that the tokens must keep their rows."""
    return _scatters_sums(placement) or placement.sequence_shards > 1


@partial(jax.jit, static_argnums=0)
def _on_mesh(placement: Placement, mlps: GatedMLPs, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
    """[shards of the MLPs' width, shards of the batch, tokens, size], to be summed over the first axis.

    Where the sequence is sharded, it is [shards of the width, batch, seq, size]. Sums that are scattered are made here.
    """
    mesh = placement.mesh
    assert mesh is not None
    batch_axes = placement.mesh_axes("batch")
    expert_axes = placement.mesh_axes(EXPERTS)
    # Devices that exchange tokens must start with different ones, even under a rule such as experts -> model.
    token_axes = _context_axes(placement) + tuple(axis for axis in expert_axes if axis not in batch_axes)
    mlp_axes = _mlp_axes(placement)
    scatters = _scatters_sums(placement)
    if scatters:
        token_axes += mlp_axes
    weight_axes: dict[str | None, tuple[str, ...]] = {EXPERTS: expert_axes, "mlp": mlp_axes}

    def ways(axes: tuple[str, ...]) -> int:
        return math.prod(mesh.shape[axis] for axis in axes)

    def even_tokens(array: jax.Array, fill: int = 0) -> jax.Array:
        """[batch, seq, n] as [shards of the batch, tokens, n], unless the sequence is sharded already."""
        shards = ways(batch_axes)
        array = pad_to(array, 0, round_up(len(array), shards), fill=fill)
        if not _keeps_rows(placement):
            array = array.reshape(shards, -1, array.shape[-1])
        return pad_to(array, 1, round_up(array.shape[1], ways(token_axes)), fill=fill)

    def even_weight(matrices: Matrices) -> Matrices:
        values = matrices.values
        for dim, name in enumerate(matrices.axes):
            values = pad_to(values, dim, round_up(values.shape[dim], ways(weight_axes.get(name, ()))))
        return replace(matrices, values=values)

    def spec_of(matrices: Matrices) -> PyTree:
        spec = PartitionSpec(*(weight_axes.get(name) or None for name in matrices.axes))
        scales = None if matrices.scales is None else spec_of(matrices.scales)
        specs = jax.tree.map(lambda x: spec if x.ndim else PartitionSpec(), replace(matrices, scales=None))
        return replace(specs, scales=scales)

    def on_device(own: GatedMLPs, *inputs: jax.Array) -> jax.Array:
        if scatters:
            inputs = jax.lax.all_gather(inputs, mlp_axes, axis=1, tiled=True)
        tokens = (jax.lax.collapse(array, 0, 2) for array in inputs)
        y = mix(Layout(placement, expert_axes, mlps.count), own, *tokens).reshape(inputs[0].shape)
        if scatters:
            y = jax.lax.psum_scatter(y, mlp_axes, scatter_dimension=1, tiled=True)
        return y[None]

    def is_matrices(node: object) -> bool:
        return isinstance(node, Matrices)

    tokens_spec = PartitionSpec(batch_axes or None, token_axes or None)
    return placement.shard_map(
        on_device,
        in_specs=(jax.tree.map(spec_of, mlps, is_leaf=is_matrices), tokens_spec, tokens_spec, tokens_spec),
        out_specs=PartitionSpec(None if scatters else mlp_axes or None, *tokens_spec),
    )(
        jax.tree.map(even_weight, mlps, is_leaf=is_matrices),
        even_tokens(x),
        even_tokens(choices, NO_EXPERT),
        even_tokens(weights),
    )
