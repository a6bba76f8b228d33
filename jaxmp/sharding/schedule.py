"""Which stage of a pipeline holds each layer, and when it runs it. This is arithmetic on the host, with no arrays.

The schedule is interleaved, or circular. A microbatch goes round the stages several times, and in each *round* a stage
applies one *chunk* of its layers. With 8 layers, 2 stages and 2 rounds, stage 0 holds the layers 0, 1, 4 and 5.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

_MOST_ROUNDS = 6  # each sends the activations round the stages once more, and keeps one more input for each microbatch
_SEND_COST = 0.1  # of one chunk's output, as a share of a layer's time
_LONGEST_PERIOD = 8  # of a pattern of unlike layers
# In multiples of the stages: the microbatches that are chosen where none are given, and the most that are in flight.
_USUAL_MICROBATCHES = 4
_MOST_IN_FLIGHT = 8


class Place(NamedTuple):
    stage: int
    row: int  # of the stage's arrays
    round: int


@dataclass(frozen=True)
class Schedule:
    """For `units` that are all alike. A unit is a layer, or one period of a pattern of layers.

    Every stage stores the same number of rows. Those of the last stages may be padding, which is skipped.
    """

    units: int
    stages: int

    @property
    def rows(self) -> int:
        return math.ceil(self.units / self.stages)

    @functools.cached_property
    def chunk(self) -> int:
        """The units that a stage applies at a time. The storage depends on it, so it cannot depend on the batch."""

        def cost(chunk: int) -> float:
            rounds = math.ceil(self.rows / chunk)
            ticks_a_round = 1 + (self.stages - 1) / (2 * self.stages * rounds)  # with two microbatches a stage
            return rounds * (chunk * ticks_a_round + _SEND_COST)

        return min(range(math.ceil(self.rows / _MOST_ROUNDS), self.rows + 1), key=cost)

    @property
    def rounds(self) -> int:
        return math.ceil(self.rows / self.chunk)

    @functools.cached_property
    def places(self) -> list[Place]:
        """Of each unit, in the order in which they are applied."""
        places = [Place(stage, row, row // self.chunk) for stage in range(self.stages) for row in range(self.rows)]
        return sorted(places[: self.units], key=lambda place: (place.round, place.stage, place.row))

    def round_length(self, microbatches: int) -> int:
        """In ticks. A microbatch cannot start a round before it has left the last stage."""
        return max(microbatches, self.stages) if self.rounds > 1 else microbatches

    def ticks(self, microbatches: int) -> int:
        """How many chunks' time one pass takes."""
        return (self.rounds - 1) * self.round_length(microbatches) + microbatches + self.stages - 1

    def slots(self, microbatches: int) -> int:
        """How many units' time one pass takes."""
        return self.ticks(microbatches) * self.chunk


class Segment(NamedTuple):
    """Consecutive layers that repeat a pattern of groups. Each segment of a stack is a pipeline of its own."""

    first: int
    period: tuple[int, ...]  # the group of each layer of the pattern
    repeats: int

    def layers_at(self, position: int) -> range:
        """The numbers of the layers at this position in the period."""
        return range(self.first + position, self.first + len(self.period) * self.repeats, len(self.period))


@functools.cache
def segments(group_of_layer: tuple[int, ...]) -> list[Segment]:
    """A dense layer and then 45 sparse ones are two segments. Dense and sparse layers that alternate are one."""
    found = []
    first = 0
    while first < len(group_of_layer):
        left = group_of_layer[first:]
        candidates = [Segment(first, left[:size], _repeats(left, size)) for size in range(1, _LONGEST_PERIOD + 1)]
        repeating = [each for each in candidates if each.repeats > 1] or candidates[:1]
        best = max(repeating, key=lambda each: len(each.period) * each.repeats)
        found.append(best)
        first += len(best.period) * best.repeats
    return found


def _repeats(groups: tuple[int, ...], size: int) -> int:
    count = 1
    while groups[count * size : (count + 1) * size] == groups[:size]:
        count += 1
    return count


class GroupRows(NamedTuple):
    """How the array of one group's layers is laid out over the stages."""

    of_layers: tuple[int, ...]  # the row of each of the group's layers
    total: int  # the number of rows, with the padding
    starts: dict[int, int]  # within a stage, the first row for each series of `Segment.layers_at`, by its first layer


@functools.cache
def group_rows(group_of_layer: tuple[int, ...], group: int, stages: int) -> GroupRows:
    starts = {}
    places = {}
    rows_a_stage = 0
    for segment in segments(group_of_layer):
        schedule = Schedule(segment.repeats, stages)
        for position, own_group in enumerate(segment.period):
            if own_group != group:
                continue
            layers = segment.layers_at(position)
            starts[layers.start] = rows_a_stage
            for layer, place in zip(layers, schedule.places, strict=True):
                places[layer] = place.stage, rows_a_stage + place.row
            rows_a_stage += schedule.rows
    of_layers = tuple(stage * rows_a_stage + row for _, (stage, row) in sorted(places.items()))
    return GroupRows(of_layers, stages * rows_a_stage, starts)


def usual_microbatches(rows: int, stages: int) -> int:
    """For `rows` examples in each shard of the batch: a number that keeps the bubble small, and pads few rows."""
    size = math.ceil(rows / (_USUAL_MICROBATCHES * stages))
    return math.ceil(rows / size)


def count_passes(microbatches: int, stages: int) -> int:
    """How often a step runs the model. A pipeline takes many microbatches at once, but too many only cost memory."""
    if stages == 1:
        return microbatches
    in_flight = [count for count in range(stages, _MOST_IN_FLIGHT * stages + 1) if microbatches % count == 0]
    return microbatches // max(in_flight, default=microbatches)


@functools.cache
def bubble(group_of_layer: tuple[int, ...], stages: int, microbatches: int) -> float:
    """The share of the stages' time in which they wait, or run padding."""
    slots = sum(
        len(each.period) * Schedule(each.repeats, stages).slots(microbatches) for each in segments(group_of_layer)
    )
    return 1 - len(group_of_layer) * microbatches / (stages * slots)
