"""Reading what `TrainStep.save` wrote into a live model and its optimiser state."""

from collections.abc import Container, Iterable
from pathlib import Path
from typing import TypedDict

import optax
from flax import nnx

from jaxmp.checkpoint.base import check_model_is_base, state_with
from jaxmp.checkpoint.manifest import read_manifest
from jaxmp.checkpoint.reader import read_tensors
from jaxmp.checkpoint.weights import check_readable, check_tensors, fill_tree, released, slots, stored_slots
from jaxmp.errors import JaxmpError, some
from jaxmp.nn.paths import general_path
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.hosts import Hosts
from jaxmp.sharding.storage import storage_of
from jaxmp.types import PyTree


class Counters(TypedDict):
    """Stored in `jaxmp.json` under "training", so the names are permanent."""

    step: int
    seed: int
    skipped: int
    loss_scale: float
    steps_at_this_scale: int


class SavedStep:
    """The checkpoint in `folder`.

    The devices may have no room for both the old state and the new. So call `verify`, which changes nothing, and then
    drop the old optimiser state for `released`, before loading the weights and the new one.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest = read_manifest(folder)
        if self._manifest.get("training") is None:
            raise JaxmpError(f"{folder} has no optimiser state: step.save did not write it. Open it with jaxmp.load.")
        self.counters: Counters = self._manifest["training"]
        self._tensors = read_tensors(folder)

    def verify(self, model: nnx.Module, optimizer_state: optax.OptState, optimizer_shardings: PyTree) -> None:
        """Raise unless the checkpoint fits, and every process can read its shards."""
        self._check_same_trainable(model, optimizer_state)
        if "base" in self._manifest:
            check_model_is_base(self._manifest, model, self._folder)
        state = self._saved_part_of(model)
        check_tensors(state, self._tensors, self._folder)
        check_tensors(optimizer_state, self._tensors, self._folder, "optimizer")
        placement = placement_of(model)

        def read() -> None:
            check_readable(state, storage_of(state, placement), self._tensors)
            check_readable(optimizer_state, optimizer_shardings, self._tensors, "optimizer")

        Hosts(placement.mesh).together(read)

    def released(self, optimizer_state: optax.OptState) -> optax.OptState:
        """`optimizer_state` with shapes in place of its arrays."""
        return released(optimizer_state, self._tensors, "optimizer")

    def load_weights(self, model: nnx.Module) -> None:
        state = self._saved_part_of(model)
        shardings = storage_of(state, placement_of(model))
        state = released(state, self._tensors)
        nnx.update(model, state)
        nnx.update(model, fill_tree(state, shardings, self._tensors))

    def load_optimizer_state(self, shapes: optax.OptState, shardings: PyTree) -> optax.OptState:
        return fill_tree(shapes, shardings, self._tensors, "optimizer")

    def _saved_part_of(self, model: nnx.Module) -> nnx.State:
        if "base" not in self._manifest:
            return nnx.state(model)
        return state_with(model, {general_path(path) for path in self._tensors})

    def _check_same_trainable(self, model: nnx.Module, optimizer_state: optax.OptState) -> None:
        weights = {path.removeprefix("params.") for slot in slots(model) for path in slot.paths}
        old = _trained_weights(self._tensors, weights)
        new = _trained_weights(stored_slots(optimizer_state, "optimizer"), weights)
        if not old or not new or old == new:  # an optimiser without state, such as SGD, shows nothing
            return
        changes = []
        if old - new:
            changes.append(f"no longer trained: {some(sorted(old - new))}")
        if new - old:
            changes.append(f"newly trained: {some(sorted(new - old))}")
        raise JaxmpError(f"{self._folder} was saved with other trainable weights (--trainable); {'; '.join(changes)}.")


def _trained_weights(paths: Iterable[str], weights: Container[str]) -> set[str]:
    """The general paths of those `weights` that have optimiser state among the checkpoint `paths`.

    The path of a weight's state ends in the weight's own: "optimizer.0.mu.norm.weight" is for "norm.weight".
    """
    trained = set()
    for path in paths:
        if not path.startswith("optimizer."):
            continue
        ending = path
        while ending and ending not in weights:
            ending = ending.partition(".")[2]
        if ending:
            trained.add(general_path(f"params.{ending}"))
    return trained
