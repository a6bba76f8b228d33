"""The norms that `check` compares, against NumPy's."""

import math

import numpy as np
import pytest

from jaxmp.analysis.snapshot import SKETCH_SIZE, snapshot

SHAPE = 700, 1000
NOISE = np.random.default_rng(0).normal(size=SHAPE)
ARRAYS = {
    "noise": NOISE,
    "noise with a mean": 3 + NOISE,
    "constant": np.ones(SHAPE),
    "one row": np.zeros(SHAPE) + (np.arange(700) == 600)[:, None],
    "one column": np.zeros(SHAPE) + (np.arange(1000) == 5),
    "as long as two sketches": np.ones(2 * SKETCH_SIZE),
}


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize(("whole", "accuracy"), [(True, 1e-12), (False, 0.01)], ids=["whole", "sketched"])
def test_norms_are_numpys(name, whole, accuracy):
    array = ARRAYS[name]
    base = np.random.default_rng(1).normal(5, 1, array.shape)
    kept, before, after = (snapshot(each, whole=whole) for each in (array, base, base + array))
    assert kept.norm == pytest.approx(np.linalg.norm(array), rel=1e-12)
    assert after.distance(before) == pytest.approx(np.linalg.norm(array), rel=accuracy)
    assert kept.values.size == (array.size if whole else SKETCH_SIZE)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("masked", [-np.inf, np.nan, np.finfo(np.float32).min])
def test_masked_values_hide_no_difference_and_must_be_in_the_same_places(masked, whole):
    def kept(array, mask):
        return snapshot(np.where(mask, masked, array), whole=whole)

    mask = NOISE > 0
    reference = kept(NOISE, mask)
    assert reference.norm == pytest.approx(np.linalg.norm(NOISE[~mask]), rel=1e-12)
    assert kept(2 * NOISE, mask).distance(reference) == pytest.approx(reference.norm, rel=0.01)
    assert kept(NOISE, np.roll(mask, 1)).distance(reference) == math.inf


def test_arrays_of_other_sizes_differ():
    assert snapshot(np.zeros(1)).distance(snapshot(np.zeros(3))) == math.inf
