"""Batches on their way to the devices, read ahead by Grain. Each process reads only its own rows."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx

from jaxmp.data.examples import Draw, Examples
from jaxmp.imports import import_quietly
from jaxmp.nn.arrangement import ARRANGEMENT
from jaxmp.nn.setup import placement_of
from jaxmp.training.arranging import has_masks, list_mask_facts, select_mask_facts, wants_mask_facts, with_facts
from jaxmp.training.batch import check_batch, own_rows, place_rows, to_arrays
from jaxmp.training.counts import Counts, count_batch
from jaxmp.training.result import LossFn
from jaxmp.training.shapes import ShapePlan
from jaxmp.types import PyTree

_PREFETCHED_BATCHES = 2

Order = Callable[[int], np.ndarray]  # the indices of the examples of each batch, counted from 0


@dataclass(frozen=True)
class ReadyBatch:
    batch: PyTree  # global, on the devices
    suspect: PyTree | None  # its host copy, if it might hide a bad id
    counts: Counts


def shuffled(count: int, batch_size: int, seed: int) -> Order:
    """Every epoch has a new order, and a batch may span two."""
    grain = import_quietly("grain")
    batches = grain.MapDataset.range(count).shuffle(seed % 2**32).repeat().batch(batch_size)
    return batches.__getitem__


def in_order(count: int, batch_size: int) -> Order:
    """Every example once. The last batch stays short: padding it would need the loss's help."""

    def indices(number: int) -> np.ndarray:
        return np.arange(number * batch_size, min((number + 1) * batch_size, count))

    return indices


@contextmanager
def feed(builder: "BatchBuilder", order: Order, numbers: range, seed: int | None) -> Iterator[Iterator[ReadyBatch]]:
    """The batches with the given `numbers`, checked and on the devices. An evaluation has no `seed`."""
    grain = import_quietly("grain")

    def build(number: int) -> ReadyBatch | Exception:
        try:
            return builder.build(order(number), None if seed is None else (seed, number))
        except Exception as error:  # if it were raised here, Grain would wrap it in its own words
            return error

    def raising(items: Iterator[ReadyBatch | Exception]) -> Iterator[ReadyBatch]:
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item

    dataset = grain.MapDataset.range(numbers.start, numbers.stop).map(build)
    prefetching = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCHED_BATCHES)
    with closing(iter(dataset.to_iter_dataset(prefetching))) as items:
        yield raising(items)


class BatchBuilder:
    """Builds batches of `examples` in the shapes of `plan`."""

    def __init__(
        self, model: nnx.Module, loss_fn: LossFn, examples: Examples, plan: ShapePlan, *, training: bool
    ) -> None:
        self._model = model
        self._loss_fn = loss_fn
        self._plan = plan
        self._placement = placement_of(model)
        # Every process must find the same facts, or they would compile different programs.
        processes_agree = examples.repeatable or jax.process_count() == 1
        self._wants_mask_facts = processes_agree and wants_mask_facts(model, loss_fn, training=training)
        self._mask_facts = list_mask_facts(examples) if self._wants_mask_facts else []

    def build(self, indices: np.ndarray, draw: Draw, *, check: bool = True) -> ReadyBatch:
        size = len(indices)
        own = own_rows(size, self._placement)
        examples, arrangement = self._plan.lay_out(indices)
        own_examples = own
        if arrangement is not None:  # packing moves examples between the rows of the batch
            arrangement = jax.tree.map(lambda x: x[own], arrangement)
            own_examples = np.asarray(arrangement.examples)

        rows = to_arrays(examples.batch(indices, own_examples, draw))
        may_hide_bad_id = check and check_batch(self._model, self._loss_fn, rows)
        # Naming the id means running the loss eagerly, which one process of several cannot do alone.
        suspect = rows if may_hide_bad_id and jax.process_count() == 1 else None

        if self._wants_mask_facts and has_masks(rows):
            whole = rows if len(own) == size else to_arrays(examples.batch(indices, np.arange(size), draw))
            arrangement = with_facts(arrangement, select_mask_facts(whole, self._mask_facts))
        batch = rows if arrangement is None else {**rows, ARRANGEMENT: arrangement}
        counts = count_batch(rows, size, examples.extents(indices))
        return ReadyBatch(place_rows(batch, size, self._placement), suspect, counts)

    def build_templates(self, order: Order, steps: int, current: PyTree) -> list[PyTree]:
        """A batch of each shape in a run of `steps`, the largest first. `current` is any one of its batches.

        They are for compiling only, so their ids are not checked: a bad one raises at its own step.
        """
        numbers = [number for number in self._plan.first_numbers if number < steps]
        batches = [self.build(order(number), None, check=False).batch for number in numbers] or [current]
        if not self._mask_facts:
            return batches
        return [
            {**batch, ARRANGEMENT: with_facts(batch.get(ARRANGEMENT), facts)}
            for batch in batches
            for facts in reversed(self._mask_facts)
        ]
