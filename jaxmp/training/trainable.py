"""Which of a model's weights a step trains."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.filterlib import Filter
from flax.typing import PathParts

from jaxmp.dtypes import is_float
from jaxmp.errors import JaxmpError, unknown
from jaxmp.nn.params import freeze, is_frozen
from jaxmp.nn.provenance import note_changed
from jaxmp.nn.quantized import kind_of
from jaxmp.nn.stacking import is_group_name


class ModelParts(NamedTuple):
    graphdef: nnx.GraphDef[nnx.Module]
    params: nnx.State  # the trainable weights
    frozen: nnx.State  # the other weights
    rest: nnx.State  # all other state


def split_model(model: nnx.Module, trainable: Filter) -> ModelParts:
    graphdef, *states = nnx.split(model, trainable, nnx.Param, ...)
    return ModelParts(graphdef, *states)


def choose_trainable(model: nnx.Module, wanted: object, allow_16_bit: bool) -> Filter:
    """The filter for `split_model`, from the user's `trainable` argument.

    The weights that it matches are unfrozen and, if the others are frozen, widened from 16 bits to float32.
    """
    chosen = nnx.All(nnx.Param, _as_filter(model, wanted))
    parts = split_model(model, chosen)
    paths = {path for path, _ in nnx.to_flat_state(parts.params)}
    weights = {path: node for path, node in nnx.iter_graph(model) if path in paths}
    if not weights:
        raise JaxmpError("No parameter is trainable. Check that the `trainable` filter matches some nnx.Param.")

    for path, weight in weights.items():
        if kind := kind_of(weight):
            raise JaxmpError(
                f"{_dotted(path[:-1])} is quantised to {kind}, and such weights cannot be trained. Train an adapter, "
                "with jaxmp.add_lora or --lora-rank, or load the model without quantize."
            )
    for path, weight in weights.items():
        if allow_16_bit or not _is_16_bit(weight):
            continue
        if not parts.frozen:
            raise JaxmpError(
                f"{_dotted(path)} is stored in {weight.dtype}, where most small updates round to nothing. Load with "
                'param_dtype="float32" (dtype="bfloat16" still computes in 16 bits), or pass allow_16_bit=True.'
            )
        _widen(weight)
    for weight in weights.values():
        freeze(weight, False)  # or an adapter-only save would leave it out
    note_changed(model, weights.values())
    return chosen


def names_in(trainable: object) -> list[str]:
    """The names that a `trainable` argument lists; none if it is an NNX filter."""
    if isinstance(trainable, str):
        return [trainable]
    if isinstance(trainable, list | tuple) and all(isinstance(name, str) for name in trainable):
        return list(trainable)
    return []


def _as_filter(model: nnx.Module, wanted: object) -> Filter:
    if wanted is None:
        return _is_not_frozen
    names = names_in(wanted)
    return _by_names(model, names) if names else cast(Filter, wanted)  # NNX refuses what is not a filter


def _by_names(model: nnx.Module, names: Sequence[str]) -> Filter:
    """A name is one or more whole parts of a path, such as "mlp" or "attention.query". Adapters are trained too."""
    weights = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    for name in names:
        if not any(_has_name(path, name) for path in weights):
            known = {str(part) for path in weights for part in path if not is_group_name(str(part))}
            raise unknown("trainable name", name, known)

    # Adding an adapter freezes all the other weights.
    has_adapters = any(is_frozen(weight) for weight in weights.values())
    adapters = {path for path, weight in weights.items() if has_adapters and not is_frozen(weight)}

    def is_trainable(path: PathParts, _: object) -> bool:
        return path in adapters or any(_has_name(path, name) for name in names)

    return is_trainable


def _has_name(path: PathParts, name: str) -> bool:
    return f".{name}." in f".{_dotted(path)}."


def _dotted(path: PathParts) -> str:
    return ".".join(map(str, path))


def _is_not_frozen(_: PathParts, variable: object) -> bool:
    return not is_frozen(variable)


def _is_16_bit(weight: nnx.Variable) -> bool:
    return any(is_float(x.dtype) and x.dtype.itemsize == 2 for x in jax.tree.leaves(weight))


def _widen(weight: nnx.Variable) -> None:
    def widened(x: jax.Array | jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct):  # as in a model that is being planned
            return x.update(dtype=jnp.float32)
        return x.astype(jnp.float32)

    weight.set_value(jax.tree.map(widened, weight.get_value()))
