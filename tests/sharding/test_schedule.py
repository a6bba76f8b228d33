"""The pipeline's schedule, which is arithmetic on the host."""

import itertools

import pytest

from jaxmp.sharding.schedule import Schedule, Segment, bubble, count_passes, group_rows, segments, usual_microbatches


def test_any_number_of_layers_gets_one_row_each_in_the_order_in_which_the_stages_run():
    for units, stages in itertools.product(range(1, 130), (2, 3, 4, 7, 16)):
        schedule = Schedule(units, stages)
        rows = [place.stage * schedule.rows + place.row for place in schedule.places]
        assert sorted(rows) == list(range(units))  # so the padding is at the end
        ticks = [place.round * schedule.round_length(1) + place.stage for place in schedule.places]
        assert ticks == sorted(ticks) and ticks[-1] < schedule.ticks(1)


def test_interleaving_shrinks_the_bubble():
    assert [place.stage for place in Schedule(8, 2).places] == [0, 1] * 4
    without_interleaving = 3 / (8 + 3)
    assert (
        bubble((0,) * 80, 4, 8) == pytest.approx(3 / (5 * 8 + 3)) and bubble((0,) * 80, 4, 8) < without_interleaving / 3
    )
    assert bubble((0,) * 7, 3, 300) == pytest.approx(2 / 9, abs=0.01)  # two of nine rows are padding


def test_a_pattern_of_unlike_layers_is_one_pipeline():
    assert segments((0,) + (1,) * 45) == [Segment(0, (0,), 1), Segment(1, (1,), 45)]
    assert segments((0, 1) * 24) == [Segment(0, (0, 1), 24)]
    assert segments((0, 1, 1, 0, 1, 1, 0)) == [Segment(0, (0, 1, 1), 2), Segment(6, (0,), 1)]
    assert group_rows((0, 1, 1, 0, 1, 1, 0), 0, 2)[:2] == ((0, 2, 1), 4)


def test_the_microbatches_of_a_pass():
    assert [usual_microbatches(rows, 2) for rows in (1, 5, 8, 9, 64)] == [1, 5, 8, 5, 8]
    assert [count_passes(count, 2) for count in (1, 3, 16, 32, 17)] == [1, 1, 1, 2, 1]
    assert count_passes(4, 1) == 4
