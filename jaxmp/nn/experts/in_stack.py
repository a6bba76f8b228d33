"""Reading a layer's experts where they lie in a `Stack`'s arrays. Slicing the layer out would copy them all.

They are sliced out all the same if they must move: under FSDP, or if they do not divide.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
from flax import nnx
from flax.typing import PathParts

from jaxmp.nn.experts.mlps import ExpertLinear, Matrices
from jaxmp.nn.params import true_value
from jaxmp.nn.quantized import SCALES, scales_of
from jaxmp.nn.setup import execution_of, placement_of
from jaxmp.sharding.axes import EXPERTS, axes_of
from jaxmp.sharding.padded import even_shape
from jaxmp.sharding.placement import Placement

Origins = dict[PathParts, Matrices]  # by the path of an `ExpertLinear` in its block


def keep_experts_stacked(block: nnx.Module, stacked: nnx.State, row: jax.Array) -> None:
    """For decoding, give a block that is `row` of `stacked` the whole stack in place of its own experts."""
    variables = dict(nnx.to_flat_state(stacked))
    for path, module in _expert_linears(block):
        own = {name: variables[*path, name] for name in ("weight", SCALES) if (*path, name) in variables}
        if all(_stays_put(placement_of(module), each) for each in own.values()):
            for name, variable in own.items():
                setattr(module, name, variable)
            module.layer = nnx.data(row)


def origins_in(group: nnx.Module) -> Origins:
    """The group's stacks of experts whose slices any other pass would use as they are, with no cast."""
    origins: Origins = {}
    for path, module in _expert_linears(group):
        weight = module.weight
        placement = placement_of(module)
        is_plain = scales_of(module, weight) is None and weight.dtype == execution_of(module).dtype
        # The rounds of an exchange sum a gradient for all that they read, which would be a whole stack of zeros.
        if is_plain and placement.ways(EXPERTS) == 1 and _stays_put(placement, weight):
            origins[path] = Matrices(jax.lax.stop_gradient(true_value(weight)), axes_of(weight, weight.ndim))
    return origins


@contextmanager
def reading_from(origins: Origins, row: jax.Array | None, block: nnx.Module) -> Iterator[None]:
    """Have a block that is `row` of its group read its experts from `origins`. Its own slices take the gradients."""
    modules = {path: module for path, module in _expert_linears(block) if path in origins} if origins else {}
    for path, module in modules.items():
        module.origin = nnx.data(replace(origins[path], layer=row))
    yield
    for module in modules.values():
        del module.origin


def compute_shape(placement: Placement, weight: nnx.Variable) -> tuple[int, ...]:
    """The weight's shape, rounded up until its compute sharding divides it."""
    if placement.single_device:
        return tuple(weight.shape)
    return even_shape(weight.shape, placement.compute(weight.shape, axes_of(weight, weight.ndim)))


def _stays_put(placement: Placement, weight: nnx.Variable) -> bool:
    return not placement.fsdp and compute_shape(placement, weight) == weight.shape


def _expert_linears(block: nnx.Module) -> list[tuple[PathParts, ExpertLinear]]:
    return [(path, module) for path, module in nnx.iter_modules(block) if isinstance(module, ExpertLinear)]
