"""Deciding on the host which examples of a step share a packed row."""

import math
from collections.abc import Sequence

import numpy as np

from jaxmp.data.examples import Extent
from jaxmp.nn.arrangement import Arrangement
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.schedule import count_passes, usual_microbatches


class Packer:
    """Each microbatch gets one packed row for each data shard. A pass through `stages` takes several microbatches."""

    def __init__(self, batch_size: int, placement: Placement, microbatches: int, stages: int = 1) -> None:
        self.batch_size = batch_size
        shards = placement.ways("batch")
        passes = count_passes(microbatches, stages)
        examples_per_shard = math.ceil(batch_size / (passes * shards))
        in_a_pass = min(microbatches // passes, examples_per_shard)
        if stages > 1 and microbatches == 1:
            in_a_pass = usual_microbatches(examples_per_shard, stages)
        self.examples_in_a_pass = batch_size // passes
        self.rows = shards * in_a_pass
        self.examples_per_row = math.ceil(batch_size / (passes * self.rows))
        # Rows p, p + passes, ... of a batch make pass p, and each packed row has consecutive ones of those.
        index, of_pass = np.divmod(np.arange(batch_size), passes)
        packed_row = of_pass * self.rows + index // self.examples_per_row
        # For each packed row, the rows of the padded batch that go into it.
        self._members = [np.flatnonzero(packed_row == row).tolist() for row in np.unique(packed_row)]

    def arrange(self, extents: Sequence[Extent], sizes: tuple[int, ...]) -> Arrangement | None:
        """The batch in packed rows of `sizes` tokens, one size for each stack, or None if it does not fit them."""
        order, required_sizes = self._distribute(extents)
        if (required_sizes > sizes).any():
            return None
        return Arrangement(
            examples=order,
            lengths=tuple(extent.lengths[order].astype(np.int32) for extent in extents),
            sizes=sizes,
            rows=self.rows,
            examples_in_a_call=self.examples_in_a_pass,
        )

    def compute_sizes(self, extents: Sequence[Extent]) -> np.ndarray:
        """For each stack, the tokens of the batch's fullest packed row."""
        if len(self._members) == 1:
            return np.array([extent.lengths.sum() for extent in extents])
        return self._distribute(extents)[1]

    def _distribute(self, extents: Sequence[Extent]) -> tuple[np.ndarray, np.ndarray]:
        """The example for each row of the batch, and for each stack the smallest size that then holds them.

        The longest examples are placed first, each in the packed row that is emptiest.
        """
        tokens = np.stack([extent.lengths.reshape(self.batch_size, -1).sum(1) for extent in extents], 1)
        totals = tokens.sum(1)
        free = [list(members) for members in self._members]
        order = np.zeros(self.batch_size, np.int32)
        loads = np.zeros(len(free))  # the tokens of each packed row, or infinity once it has all its examples
        for example in np.argsort(-totals, kind="stable"):
            row = int(loads.argmin())
            order[free[row].pop(0)] = example
            loads[row] = loads[row] + totals[example] if free[row] else np.inf
        return order, np.max([tokens[order[members]].sum(0) for members in self._members], 0)
