"""Dividing a data set's batches into at most two buckets by length. Each bucket is one compiled shape.

The mask of attention dropout depends on a batch's padded width. So the buckets follow from the data and the batch size
alone, and never from the mesh, the microbatches, the number of steps or whether the run packs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxmp.data.examples import Examples, Extent

ALIGNMENT = 8  # of widths and of packed sizes
# The cost of a padded position in a packed step, relative to a token's: attention moves tokens to padded rows and back.
PADDING_COST = 0.1
_MIN_GAIN = 0.015  # the share of a run's cost that a second bucket must save, to pay for its compilation
_SAMPLED_BATCHES = 256


@dataclass(frozen=True)
class Bucket:
    """For each stack of layers: the width that rows are padded to, and the most real tokens in a batch, if limited."""

    widths: tuple[int, ...]
    max_tokens: tuple[int, ...] | None = None

    def holds(self, extents: Sequence[Extent]) -> bool:
        if any(extent.required_width > width for extent, width in zip(extents, self.widths, strict=True)):
            return False
        if self.max_tokens is None:
            return True
        return all(extent.lengths.sum() <= limit for extent, limit in zip(extents, self.max_tokens, strict=True))


def choose_buckets(examples: Examples, batch_size: int, *, packed: bool, min_gain: float = _MIN_GAIN) -> list[Bucket]:
    """The buckets that minimise the cost of a random sample of batches. The last one holds every batch.

    `packed` says which cost to minimise. Examples without `extents` have no buckets.
    """
    count = len(examples)
    if not examples.extents(np.arange(1)):
        return []
    whole = examples.extents(np.arange(count))
    stacks = len(whole)
    max_widths = np.array([min(_align(extent.required_width), extent.width) for extent in whole])
    padded_rows = np.array([batch_size * extent.lengths[0].size for extent in whole])

    def compute_cost(limits: np.ndarray) -> np.ndarray:
        """That of a batch, for `limits` [..., 2 * stacks]: the widths and then the tokens."""
        padded = limits[..., :stacks] @ padded_rows
        return np.minimum(padded, limits[..., stacks:].sum(-1) + PADDING_COST * padded) if packed else padded

    rng = np.random.default_rng(0)
    sample = []
    for _ in range(_SAMPLED_BATCHES):
        extents = examples.extents(rng.choice(count, batch_size, replace=count < batch_size))
        sample.append([extent.required_width for extent in extents] + [extent.lengths.sum() for extent in extents])
    required = _align(np.array(sample))
    required[:, :stacks] = np.minimum(required[:, :stacks], max_widths)

    # The sample may lack a rare long example, which the large bucket must hold beside average ones.
    tokens = [extent.lengths.reshape(count, -1).sum(1) for extent in whole]
    with_longest = [each.max() + (batch_size - 1) * each.mean() for each in tokens]
    large_cost = compute_cost(np.concatenate([max_widths, np.maximum(required[:, stacks:].max(0), with_longest)]))

    def compute_gain(limits: np.ndarray) -> np.ndarray:
        """The share of the sample's cost that a small bucket saves, for each row of `limits`."""
        share_held = (required <= limits[:, None]).all(2).mean(1)
        return share_held * (1 - compute_cost(limits) / large_cost)

    # Start from the best common quantile, and then improve one limit at a time.
    candidates = np.sort(required, 0)
    limits = candidates[compute_gain(candidates).argmax()]
    for column in 3 * list(range(2 * stacks)):
        varied = np.tile(limits, (len(candidates), 1))
        varied[:, column] = candidates[:, column]
        limits = varied[compute_gain(varied).argmax()]

    large = Bucket(tuple(max_widths.tolist()))
    if compute_gain(limits[None])[0] < min_gain:
        return [large]
    return [Bucket(tuple(limits[:stacks].tolist()), tuple(limits[stacks:].tolist()) if packed else None), large]


def _align[T: (int, np.ndarray)](size: T) -> T:
    return -(-size // ALIGNMENT) * ALIGNMENT
