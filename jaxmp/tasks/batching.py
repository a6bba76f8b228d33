"""A task's batches for a loop of the user's own."""

from collections.abc import Iterator

import numpy as np

from jaxmp.data.examples import Examples
from jaxmp.errors import warn
from jaxmp.models.base import Model
from jaxmp.nn.arrangement import ARRANGEMENT
from jaxmp.nn.setup import placement_of
from jaxmp.nn.stack import stages_of
from jaxmp.training.arranging import can_arrange
from jaxmp.training.buckets import choose_buckets
from jaxmp.training.loss import lm_loss
from jaxmp.training.packer import Packer
from jaxmp.training.shapes import ShapePlan
from jaxmp.types import Batch

_SAMPLED_BATCHES = 1024


def one_epoch(
    model: Model, examples: Examples, batch_size: int, seed: int | None, pack: bool, microbatches: int
) -> Iterator[Batch]:
    """Every example once, if the microbatches divide them. The last batch may be short, and is then not packed."""
    order = np.arange(len(examples)) if seed is None else np.random.default_rng(seed).permutation(len(examples))
    if left_over := len(order) % microbatches:
        warn(
            f"An epoch leaves out its last {left_over} of {len(order):,} examples, so that {microbatches} microbatches "
            "divide its last batch. With a new seed for each epoch, those are other ones each time."
        )
        order = order[:-left_over]
    packer = None
    if pack and examples.packs and can_arrange(model, lm_loss):
        packer = Packer(batch_size, placement_of(model), microbatches, stages_of(model))
    # The plan is for a fixed sample, and not for this epoch's order, so that every epoch has the same shapes.
    rng = np.random.default_rng(0)
    count = len(examples)
    sample = (rng.choice(count, batch_size, replace=count < batch_size) for _ in range(_SAMPLED_BATCHES))
    plan = ShapePlan(examples, choose_buckets(examples, batch_size, packed=examples.packs), packer, sample)
    for number, start in enumerate(range(0, len(order), batch_size)):
        indices = order[start : start + batch_size]
        draw = seed or 0, number
        padded, arrangement = plan.lay_out(indices)
        if arrangement is None:
            yield padded.batch(indices, np.arange(len(indices)), draw)
        else:
            yield padded.batch(indices, np.asarray(arrangement.examples), draw) | {ARRANGEMENT: arrangement}
