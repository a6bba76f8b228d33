"""How a job's batch goes through its layers with some options: the sizes from which the estimates follow."""

import functools
import math
from dataclasses import dataclass

from jaxmp.analysis.counting import CountedWorkload
from jaxmp.analysis.options import Options
from jaxmp.dtypes import FLOATS
from jaxmp.sharding.schedule import Schedule, bubble, count_passes, segments, usual_microbatches


@dataclass(frozen=True)
class Flow:
    work: CountedWorkload
    options: Options

    @property
    def stages(self) -> int:
        """Of the pipeline. Generation has none: its stages split the width."""
        return self.options.stage if self.work.generation is None and self.work.stacks else 1

    @property
    def width_shards(self) -> int:
        return self.options.model * (1 if self.work.generation is None else self.options.stage)

    @property
    def passes(self) -> int:
        """How often a step runs the model."""
        return count_passes(self.options.microbatches, self.stages)

    @property
    def own_rows(self) -> int:
        """The examples of the busiest shard of the batch, in one pass."""
        return math.ceil(self.work.rows / self.passes / self.options.batch_shards)

    @functools.cached_property
    def in_flight(self) -> int:
        """The microbatches of one pass."""
        if self.stages > 1 and self.options.microbatches == 1:
            return usual_microbatches(self.own_rows, self.stages)
        return min(self.options.microbatches // self.passes, self.own_rows)

    @property
    def microbatches(self) -> int:
        return self.passes * self.in_flight

    @property
    def own_tokens(self) -> float:
        """The tokens that the busiest device takes through the layers in a step."""
        rows = self.microbatches * math.ceil(self.own_rows / self.in_flight)
        return rows * (self.work.tokens / self.work.rows / self.options.context + self.work.new_tokens)

    @property
    def stream_bytes(self) -> float:
        """Those tokens' activations between two blocks."""
        return self.own_tokens * self.work.hidden_size * FLOATS[self.options.dtype].itemsize

    @functools.cached_property
    def bubble(self) -> float:
        """The share of the layers' time in which a stage waits or runs padding."""
        if self.stages == 1:
            return 0
        times = [len(stack) / (1 - bubble(stack, self.stages, self.in_flight)) for stack in self.work.stacks]
        return 1 - self.work.blocks / sum(times)

    @property
    def own_blocks(self) -> float:
        """The blocks that a device runs for each microbatch, counting those whose results it throws away."""
        return self.work.blocks / self.stages / (1 - self.bubble)

    @functools.cached_property
    def ticks(self) -> int:
        """Of all pipelines in one pass."""
        return sum(schedule.ticks(self.in_flight) for schedule, _ in self._schedules)

    @functools.cached_property
    def chunk(self) -> int:
        """The most blocks whose activations the backward pass needs at once."""
        return max((schedule.chunk * period for schedule, period in self._schedules), default=self.work.blocks)

    @property
    def share_of_a_row(self) -> float:
        """The busiest device's share of a block's work on one token. Heads that do not divide leave some more."""
        heads = self.work.axis_lengths.get("heads")
        of_split_work = math.ceil(heads / self.width_shards) / heads if heads else 1 / self.width_shards
        return self.work.split_share * of_split_work + 1 - self.work.split_share

    @property
    def share_of_a_block(self) -> float:
        """The same for all the tokens of the batch."""
        rows = self.microbatches * math.ceil(self.own_rows / self.in_flight)
        return rows / self.work.rows / self.options.context * self.share_of_a_row

    @property
    def _schedules(self) -> list[tuple[Schedule, int]]:
        """That of each pipeline, with the blocks in one of its units."""
        if self.stages == 1:
            return []
        found = (segment for stack in self.work.stacks for segment in segments(stack))
        return [(Schedule(segment.repeats, self.stages), len(segment.period)) for segment in found]
