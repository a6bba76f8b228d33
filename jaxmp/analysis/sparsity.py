"""What the reports need to know of a model's sparse layers."""

import math
from typing import NamedTuple

import jax
from flax import nnx

from jaxmp.nn.experts.layer import sparse_layers
from jaxmp.nn.quantized import SCALES, kind_of, true_shape
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.axes import Axes, map_arrays
from jaxmp.sharding.padded import weights_in


class SparseShape(NamedTuple):
    """The sizes of `layers` sparse layers that are alike."""

    layers: int
    experts: int
    per_token: int
    size: int
    width: int  # of one expert
    parameters: int  # of all the experts of all these layers, with their adapters


def sparse_shapes(model: nnx.Module) -> list[SparseShape]:
    shapes = []
    for layer in sparse_layers(model):
        *stacked, experts, width, size = true_shape(layer.experts.up.weight)
        per_token = layer.router.experts_per_token
        shapes.append(SparseShape(math.prod(stacked), experts, per_token, size, width, count_parameters(layer.experts)))
    return shapes


def count_parameters(module: nnx.Module) -> int:
    """A quantised weight counts as the numbers that it stands for."""
    weights = nnx.to_flat_state(nnx.state(module, nnx.Param))
    plain = sum(array.size for _, weight in weights if not kind_of(weight) for array in weights_in(weight))
    return plain + sum(
        math.prod(true_shape(weight)) for path, weight in weights if kind_of(weight) and path[-1] != SCALES
    )


def count_active_parameters(model: nnx.Module) -> int:
    """All but those of the experts that a token does not choose."""
    idle = sum(each.parameters // each.experts * (each.experts - each.per_token) for each in sparse_shapes(model))
    return count_parameters(model) - idle


def idle_expert_axis(model: nnx.Module) -> list[str]:
    """A warning, if the mesh has an `expert` axis that only splits the batch."""
    placement = placement_of(model)
    if placement.mesh is None or "expert" not in placement.mesh_axes("batch"):
        return []
    names: set[str | None] = set()

    def collect(_: jax.Array, axes: Axes) -> None:
        names.update(axes)

    map_arrays(collect, nnx.state(model, nnx.Param))
    if any("expert" in placement.mesh_axes(name) for name in names):
        return []
    size = placement.mesh.shape["expert"]
    return [f"This model has no experts to split, so expert={size} acts as data does. Give those devices to data."]
