"""Generation reads a model's weights where they are stored. Only these are copied, once a call, to lie elsewhere.

- One token at a time would leave a pipeline idle, so the stages trade their layers for a part of every layer's width.
- Experts that do not divide are padded until they do, or every step would move all of them.
- So is a vocabulary, or every step would add up the devices' parts of all logits.
"""

from dataclasses import replace

import jax
from flax import nnx

from jaxmp.decoding.protocol import Generator
from jaxmp.nn.experts.in_stack import compute_shape
from jaxmp.nn.experts.mlps import ExpertLinear
from jaxmp.nn.quantized import kind_of
from jaxmp.nn.setup import Setup, change_setup, placement_of
from jaxmp.nn.stacking import holds_layers
from jaxmp.sharding.axes import axes_of
from jaxmp.sharding.padded import pad_ends
from jaxmp.sharding.storage import as_stored, remove_stages, storage_of

Path = nnx.filterlib.PathParts


def paths_to_move(model: Generator) -> tuple[Path, ...]:
    """The variables that `moved` must copy."""
    placement = placement_of(model)
    if placement.single_device:
        return ()
    experts = _weights_of_experts(model)

    def must_move(path: Path, variable: nnx.Variable) -> bool:
        if placement.stages > 1 and holds_layers(variable):
            return True
        if path in experts:
            return compute_shape(placement, variable) != variable.shape
        axes = axes_of(variable, variable.ndim)
        if "vocab" not in axes:
            return False
        old, new = (each.weight_storage(variable.shape, axes) for each in (placement, placement.for_generation()))
        return old != new

    variables = nnx.to_flat_state(nnx.state(model, nnx.Variable))
    return tuple(path for path, variable in variables if hasattr(variable, "ndim") and must_move(path, variable))


def moved(graphdef: nnx.GraphDef[Generator], paths: tuple[Path, ...], weights: nnx.State) -> nnx.State:
    """Inside `jit`: the variables at `paths`, as generation stores them."""
    model = nnx.merge(graphdef, weights, copy=True)
    placement = placement_of(model).for_generation()
    nnx.update(model, remove_stages(weights, placement_of(model)))
    for weight in _weights_of_experts(model).values():
        value = placement.constrain(weight.get_value(), axes_of(weight, weight.ndim))
        weight.set_value(pad_ends(value, compute_shape(placement, weight)))
    chosen = as_stored(nnx.state(model, lambda path, _: path in paths), placement)
    return jax.tree.map(jax.lax.with_sharding_constraint, chosen, storage_of(chosen, placement))


def for_prompts(graphdef: nnx.GraphDef[Generator], weights: nnx.State) -> Generator:
    """Inside `jit`: a copy of the model, in eval mode, with `weights` that have been `moved`."""
    model = nnx.merge(graphdef, weights, copy=True)
    model.eval()
    change_setup(model, lambda setup: replace(setup, placement=setup.placement.for_generation()))
    return model


def for_steps(graphdef: nnx.GraphDef[Generator], weights: nnx.State) -> Generator:
    def decoding(setup: Setup) -> Setup:
        placement = setup.placement.with_rules({"seq": None})  # a step has only one token a lane
        return Setup(placement, replace(setup.execution, runner="decode"))

    model = for_prompts(graphdef, weights)
    change_setup(model, decoding)
    return model


def _weights_of_experts(model: Generator) -> dict[Path, nnx.Param]:
    """Those that may be padded. Under FSDP each layer's move anyway, and padding would shift quantised blocks."""
    if placement_of(model).fsdp:
        return {}
    layers = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, ExpertLinear)}
    return {(*path, "weight"): layer.weight for path, layer in layers.items() if kind_of(layer.weight) is None}
