"""Modules that a loss function calls but the step never trains, such as a reference model or a teacher."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
from flax import nnx

from jaxmp.errors import JaxmpError
from jaxmp.nn.building import shard
from jaxmp.nn.experts.layer import leave_out_of_usage
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.storage import as_stored, storage_of
from jaxmp.sharding.tracing import abstract_array
from jaxmp.training.result import LossFn
from jaxmp.training.state_cache import StateCache

Modules = Mapping[str, nnx.Module]  # by the keywords under which the loss function gets them


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    """The modules as an argument of a compiled program."""

    states: dict[str, nnx.State] = field(default_factory=dict)
    graphdefs: tuple[tuple[str, nnx.GraphDef[nnx.Module]], ...] = field(default=(), metadata={"static": True})

    @classmethod
    def of(cls, modules: Modules) -> "Frozen":
        parts = {name: nnx.split(module) for name, module in modules.items()}
        graphdefs = tuple((name, graphdef) for name, (graphdef, _) in parts.items())
        return cls({name: state for name, (_, state) in parts.items()}, graphdefs)

    @classmethod
    def abstract(cls, modules: Modules) -> "Frozen":
        """With shapes and shardings in place of the arrays."""
        frozen = cls.of(modules)
        for name, module in modules.items():
            placement = placement_of(module)
            stored = as_stored(frozen.states[name], placement)
            frozen.states[name] = jax.tree.map(abstract_array, stored, storage_of(stored, placement))
        return frozen

    def modules(self) -> dict[str, nnx.Module]:
        """Copies in eval mode. Whatever a call changes in them is dropped."""
        copies = {name: nnx.merge(graphdef, self.states[name], copy=True) for name, graphdef in self.graphdefs}
        for module in copies.values():
            module.eval()
            leave_out_of_usage(module)
        return copies


class FrozenModules:
    """A step's frozen modules. They follow the trained model to its mesh, and are split again only if they change."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self._caches: list[StateCache] = []
        self._argument = Frozen()

    def follow(self, model: nnx.Module, params: nnx.State) -> None:
        """Call it when `model` has changed or moved. `params` are its trainable weights."""
        for name, module in self.modules.items():
            shard(module, placement_of(model).mesh)
            _separate(name, module, params)
        self._caches = [StateCache(module, nnx.Nothing()) for module in self.modules.values()]
        for cache in self._caches:
            cache.take_snapshot()
        self._argument = Frozen.of(self.modules)

    def are_current(self) -> bool:
        return all(cache.is_current() for cache in self._caches)

    @property
    def argument(self) -> Frozen:
        return self._argument


def checked_frozen(frozen: object, loss_fn: LossFn | None) -> dict[str, nnx.Module]:
    """The user's `frozen`, once it is known that `loss_fn` can take it."""
    if frozen is None:
        return {}
    if not isinstance(frozen, Mapping) or not all(isinstance(name, str) for name in frozen):
        raise JaxmpError(f'frozen must be a dict of modules, such as {{"ref": ref}}, not {type(frozen).__name__}.')
    for name, module in frozen.items():
        if not isinstance(module, nnx.Module):
            raise JaxmpError(f"frozen[{name!r}] must be an nnx.Module, not {type(module).__name__}.")
    if frozen and (loss_fn is None or not _takes(loss_fn, list(frozen))):
        raise JaxmpError(
            f"With frozen, give a loss function that takes it: loss_fn(model, batch, {', '.join(frozen)})."
        )
    return dict(frozen)


def _takes(loss_fn: LossFn, keywords: list[str]) -> bool:
    try:
        inspect.signature(loss_fn).bind(None, None, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _separate(name: str, module: nnx.Module, params: nnx.State) -> None:
    """A step uses up the buffers of the trainable weights, which a clone of the model still shares."""
    trained = {id(weight): path for path, weight in nnx.to_flat_state(params)}
    buffers = set(map(_buffer, jax.tree.leaves(params)))
    for _, variable in nnx.iter_graph(module):
        if id(variable) in trained:
            raise JaxmpError(
                f"frozen[{name!r}] holds the very weight {'.'.join(map(str, trained[id(variable)]))} that is being "
                "trained. To keep the present weights as a reference, give nnx.clone(model)."
            )
        if isinstance(variable, nnx.Param) and buffers.intersection(map(_buffer, jax.tree.leaves(variable))):
            variable.set_value(jax.tree.map(lambda x: x.copy(), variable.get_value()))


def _buffer(array: jax.Array) -> int:
    return array.addressable_shards[0].data.unsafe_buffer_pointer()
