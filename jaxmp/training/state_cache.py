"""A model's state, cached between steps. Splitting a model and writing it back takes NNX several milliseconds."""

import operator
from collections.abc import Iterator

import jax
from flax import nnx

from jaxmp.training.trainable import split_model


class StateCache:
    """`params`, `frozen` and `rest` share the model's own variables. They are valid until the model changes."""

    def __init__(self, model: nnx.Module, trainable: nnx.filterlib.Filter) -> None:
        self.model = model
        _, self.params, self.frozen, self.rest = split_model(model, trainable)
        self._nodes = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree | list | dict)]
        self._variables = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable)]
        self._outputs = _entries((self.params, self.rest))  # where a step's results go
        self._snapshot: list[object] = []

    def is_current(self) -> bool:
        """Whether every attribute, value and piece of metadata is still the object that it was at the last snapshot."""
        now = list(self._contents())
        return len(now) == len(self._snapshot) and all(map(operator.is_, now, self._snapshot))

    def write(self, params: nnx.State, rest: nnx.State) -> None:
        """Put a step's results into the model."""
        if not all(isinstance(entry, nnx.Variable) for entry in self._outputs):
            nnx.update(self.model, params, rest)  # bare arrays are attributes, which only NNX can find
            return
        for variable, new in zip(self._outputs, _entries((params, rest)), strict=True):
            variable.set_raw_value(new.get_raw_value())
        self.take_snapshot()

    def take_snapshot(self) -> None:
        self._snapshot = list(self._contents())

    def _contents(self) -> Iterator[object]:
        for node in self._nodes:
            yield type(node)
            yield from _items(node if isinstance(node, list | dict) else vars(node))
        for variable in self._variables:
            yield from _items(variable.get_metadata())
            yield from _items([variable.get_raw_value()])


def _items(container: list[object] | dict[str, object]) -> Iterator[object]:
    """Its keys and values, and those of the lists and dicts among them."""
    items = [*container, *container.values()] if isinstance(container, dict) else container
    for item in items:
        yield item
        if isinstance(item, list | dict):
            yield from _items(item)


def _entries(states: tuple[nnx.State, ...]) -> list[nnx.Variable]:
    return jax.tree.leaves(states, is_leaf=lambda node: isinstance(node, nnx.Variable))
