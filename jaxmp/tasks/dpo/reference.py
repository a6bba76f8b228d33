"""The model that preference tuning measures its rewards against."""

from pathlib import Path

import jax
from flax import nnx

from jaxmp.api import build_model
from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.manifest import read_manifest
from jaxmp.checkpoint.runs import saved_steps
from jaxmp.converters.resolving import resolve_source
from jaxmp.converters.source import open_resolved
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.nn.adapters import adapters_of
from jaxmp.nn.lora import LoRA
from jaxmp.nn.params import is_frozen
from jaxmp.nn.paths import places
from jaxmp.nn.provenance import provenance_of
from jaxmp.nn.quantized import quantization_of
from jaxmp.nn.setup import setup_of
from jaxmp.stores.mirror import identity_of_place


def load_reference(source: str, model: Model) -> nnx.Module:
    """It is placed and run as `model` is, and stored in the compute dtype."""
    setup = setup_of(model)
    reference = build_model(open_resolved(resolve_source(source)), setup, setup.execution.dtype, quantization_of(model))
    if reference.embedding.rows != model.embedding.rows:
        raise JaxmpError(
            f"The reference {source} has {reference.embedding.rows:,} tokens, but the model has "
            f"{model.embedding.rows:,}. Give one with the same vocabulary."
        )
    return reference


def as_it_started(model: Model, run: Path | None) -> nnx.Module:
    """A clone, of which the step copies only the weights that it trains.

    A model in memory that has been trained in this run has moved on, so its source is read again.
    """
    provenance = provenance_of(model)
    origin = provenance.origin
    if run is None or identity_of_place(run) not in provenance.runs or not origin or adapters_of(model):
        return nnx.clone(model)
    options = {name: origin.get(name) for name in ("config", "tag", "revision", "subfolder")}
    found = open_resolved(resolve_source(origin["source"], **options))
    return build_model(found, setup_of(model), model.embedding.weight.dtype, quantization_of(model))


def starts_as_its_base(model: Model, trainable: object, run: Path | None) -> bool:
    """Whether the model at the start of the run is just itself without its adapters, so that it needs no copy."""
    adapters = adapters_of(model)
    trained = [path for path, node in places(model) if isinstance(node, nnx.Param) and not is_frozen(node)]
    if trainable is not None or not all(path.rpartition(".")[0] in adapters for path in trained):
        return False
    saved = {} if run is None else saved_steps(fetched(run))
    if saved:  # a notebook that runs its cell again has adapters that have moved on
        return not read_manifest(saved[max(saved)]).get("run", {}).get("frozen_weights")
    nodes = [node for _, node in places(model) if isinstance(node, tuple(map(type, adapters.values())))]
    return all(isinstance(node, LoRA) and not any(x.any() for x in jax.tree.leaves(node.b)) for node in nodes)
