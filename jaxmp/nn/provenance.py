"""Where a model's weights came from, which saving an adapter and resuming a run need to know."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
from flax import nnx

from jaxmp.nn.paths import general_path, places
from jaxmp.tensor import Tensor
from jaxmp.types import Json


class Sources(NamedTuple):
    """The folders and files that a model was read from."""

    base: tuple[Path, ...] = ()  # what an adapter-only checkpoint of it would need
    others: tuple[Path, ...] = ()  # its adapter and its tokenizer

    def __bool__(self) -> bool:
        return bool(self.base or self.others)

    @property
    def paths(self) -> tuple[Path, ...]:
        return *self.base, *self.others


@dataclass
class Provenance:
    sources: Sources = field(default_factory=Sources)
    # The arguments with which `load` would find the base again. Empty unless `load` made the model.
    origin: dict[str, Json] = field(default_factory=dict)
    # The source's generation_config.json, which checkpoints keep for exports.
    generation: dict[str, Json] = field(default_factory=dict)
    # The base's lazy tensors, by checkpoint path, for those weights that have not changed since.
    base_tensors: Mapping[str, Tensor] = field(default_factory=dict)
    # The runs that it has been trained in. When a notebook cell runs again, its weights have moved on.
    runs: set[Path] = field(default_factory=set)
    # Hashing a whole base takes a while, and a run saves often, so the results are kept by checkpoint path.
    base_checksums: dict[str, dict[str, str]] = field(default_factory=dict)
    identities: dict[str, tuple[weakref.ref[jax.Array], list[Json]]] = field(default_factory=dict)


class _Attributes(dict[str, object]):
    """A module's `__dict__`, with a place beside its items.

    NNX puts every attribute into the graph definition. As an attribute, a provenance would make equal models compile
    apart; and if all compared equal, `nnx.jit` would hand one model's to another from its cache. NNX refills this
    dict in place after a transformation, so the provenance stays, and copies take only the items, so they have none.
    """

    provenance: Provenance


def provenance_of(model: nnx.Module) -> Provenance:
    """The record to read or change. It belongs to this object: a copy of the model starts with an empty one."""
    attributes = vars(model)
    if not isinstance(attributes, _Attributes):
        attributes = _Attributes(attributes)
        attributes.provenance = Provenance()
        object.__setattr__(model, "__dict__", attributes)
    return attributes.provenance


def sources_of(model: nnx.Module) -> Sources:
    """Those of `model`, and of the loaded models that it wraps."""
    found = [provenance.sources for _, provenance in _recorded(model)]
    base = tuple(path for sources in found for path in sources.base)
    others = tuple(path for sources in found for path in sources.others)
    return Sources(base, others)


def note_changed(model: nnx.Module, variables: Iterable[nnx.Variable]) -> None:
    """These no longer have the values that they were loaded with, so an adapter-only save must hold them."""
    changed = set(map(id, variables))  # a variable's own == compares its values
    for module, provenance in _recorded(model):
        paths = {path for path, node in places(module) if id(node) in changed}
        tensors = provenance.base_tensors
        provenance.base_tensors = {path: tensors[path] for path in tensors if general_path(path) not in paths}


def _recorded(model: nnx.Module) -> list[tuple[nnx.Module, Provenance]]:
    """The modules of `model` that have a provenance."""
    modules = (module for _, module in nnx.iter_modules(model))
    return [(module, provenance_of(module)) for module in modules if isinstance(vars(module), _Attributes)]
