"""The shapes of a run's batches, which are fixed before its first step.

Each shape is a compilation, so a run has one for each of its two buckets. A resumed run and every process of a job
derive the same ones, and so compile the same programs.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxmp.data.examples import Examples, Extent
from jaxmp.kernels.array_ops import round_up
from jaxmp.nn.arrangement import Arrangement
from jaxmp.training.buckets import ALIGNMENT, PADDING_COST, Bucket
from jaxmp.training.packer import Packer


class BatchLayout(NamedTuple):
    examples: Examples  # padded to the widths of the batch's bucket
    arrangement: Arrangement | None  # None if the batch is not packed


class ShapePlan:
    """The padded widths and the packed sizes of each bucket.

    `batches` holds the example indices of each batch to plan for. Another batch is packed only if it fits the sizes.
    """

    def __init__(
        self, examples: Examples, buckets: Sequence[Bucket], packer: Packer | None, batches: Iterable[np.ndarray]
    ) -> None:
        self._examples = examples
        self._buckets = buckets
        self._packer = packer
        self._padded_examples = {bucket: examples.with_widths(bucket.widths) for bucket in buckets}
        self._sizes: dict[Bucket, tuple[int, ...]] = {}  # of the buckets that are packed
        first_numbers: dict[Bucket, int] = {}
        required_sizes: dict[Bucket, np.ndarray] = {}
        extents: list[Extent] = []
        for number, indices in enumerate(batches if buckets else ()):
            extents = examples.extents(indices)
            bucket = self._find_bucket(extents)
            first_numbers.setdefault(bucket, number)
            if packer is not None:
                required_sizes[bucket] = np.maximum(required_sizes.get(bucket, 0), packer.compute_sizes(extents))
            elif len(first_numbers) == len(buckets):
                break
        for bucket, required in required_sizes.items():
            self._set_sizes(bucket, required.tolist(), [extent.lengths[0].size for extent in extents])
        # The number of the first of `batches` in each bucket that has any, the largest bucket first.
        self.first_numbers = [first_numbers[bucket] for bucket in reversed(buckets) if bucket in first_numbers]

    def lay_out(self, indices: np.ndarray) -> BatchLayout:
        if not self._buckets:
            return BatchLayout(self._examples, None)
        extents = self._examples.extents(indices)
        bucket = self._find_bucket(extents)
        arrangement = None
        if self._packer is not None and bucket in self._sizes and len(indices) == self._packer.batch_size:
            arrangement = self._packer.arrange(extents, self._sizes[bucket])
        return BatchLayout(self._padded_examples[bucket], arrangement)

    def _find_bucket(self, extents: Sequence[Extent]) -> Bucket:
        return next(bucket for bucket in self._buckets if bucket.holds(extents))

    def _set_sizes(self, bucket: Bucket, required_sizes: Sequence[int], rows_per_example: Sequence[int]) -> None:
        """Pack the bucket, unless that saves less than it costs."""
        assert self._packer is not None
        sizes = tuple(round_up(size, ALIGNMENT) for size in required_sizes)
        padded_tokens = self._packer.examples_per_row * np.dot(rows_per_example, bucket.widths)
        if sum(sizes) <= (1 - PADDING_COST) * padded_tokens:
            self._sizes[bucket] = sizes
