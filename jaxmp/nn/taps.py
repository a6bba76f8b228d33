"""Recording what passes in and out of each module while a model is traced, for `check`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.internals import current_trace
from jaxmp.types import Array, PyTree

_PATH = "_jaxmp_path"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Event:
    """The arrays that `module` returned. With `callee`, they are those that it computed and passed to that module."""

    arrays: Sequence[Array]
    module: str = field(metadata={"static": True})
    callee: str | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Repeated:
    """The events of a `Stack`'s block. Their arrays have a leading axis of layers."""

    events: list["Event | Repeated"]
    count: int = field(metadata={"static": True})
    first: int = field(metadata={"static": True})  # the number of the first layer


@dataclass
class _Recording:
    trace: object  # the JAX transformation in which it began
    callers: list[str]  # the paths of the modules whose methods are running, the innermost last
    events: list[Event | Repeated] = field(default_factory=list)
    recorded: list[jax.Array] = field(default_factory=list)

    def record(self, tree: PyTree, module: str, callee: str | None = None) -> None:
        """Add an event with the floating-point arrays of `tree` that no earlier event holds."""
        leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | nnx.Module))
        new = [x for x in leaves if _is_float_array(x) and not any(x is old for old in self.recorded)]
        self.recorded += new
        if new:
            self.events.append(Event(new, module, callee))


_current: ContextVar[_Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording(on: bool = True) -> Iterator[list[Event | Repeated]]:
    """Yields the list that the events go to."""
    outer = _current.get()
    callers = ["loss_fn"] if outer is None else list(outer.callers)
    inner = _Recording(current_trace(), callers)
    token = _current.set(inner if on else None)
    try:
        yield inner.events
    finally:
        _current.reset(token)


def active() -> _Recording | None:
    """The recording under way. Inside a user's own scan, vmap or shard_map there is none, as no value can leave."""
    current = _current.get()
    if current is not None and current.trace == current_trace():
        return current
    return None


def tap(modules: Mapping[str, object]) -> None:
    """Make the public methods of these modules, by path, record their events. Give it a copy of the model."""
    for path, module in modules.items():
        if isinstance(module, nnx.Module) and not isinstance(module, nnx.List | nnx.Dict):
            setattr(module, _PATH, path)
            object.__setattr__(module, "__class__", _tapped_class(type(module)))


@functools.cache
def _tapped_class(cls: type) -> type:
    """A subclass with the same name, whose methods record."""
    members: dict[str, object] = {"__module__": cls.__module__}
    for name in filter(_is_public_method_name, dir(cls)):
        method = inspect.getattr_static(cls, name)
        if inspect.isfunction(method):
            members[name] = _with_recording(method)
    metaclass = type(cls)
    return metaclass(cls.__name__, (cls,), members)


def _is_public_method_name(name: str) -> bool:
    if name == "__call__":
        return True
    return not name.startswith(("_", "set_")) and not hasattr(nnx.Module, name)


def _with_recording(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def call(self: nnx.Module, *args: object, **kwargs: object) -> object:
        current = active()
        if current is None:
            return method(self, *args, **kwargs)
        path = getattr(self, _PATH)
        current.record((args, kwargs), current.callers[-1], callee=path)
        current.callers.append(path)
        try:
            result = method(self, *args, **kwargs)
        finally:
            current.callers.pop()
        current.record(result, path)
        return result

    return call


def _is_float_array(x: object) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
