"""The estimated step time, beside the steps measured on one H100. Nothing is compiled or timed."""

import pytest

from benchmarks.plan import MEASURED_STEPS, estimate_step_seconds


@pytest.mark.parametrize("name", MEASURED_STEPS)
def test_the_estimate_is_within_15_percent_of_the_measurement(name):
    step = MEASURED_STEPS[name]
    assert estimate_step_seconds(step) == pytest.approx(step.seconds, rel=0.15)
