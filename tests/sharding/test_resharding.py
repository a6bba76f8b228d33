"""`reshard`, and the storage shardings that keep XLA from replicating a weight."""

import jax
import numpy as np
import pytest

from jaxmp.sharding.placement import Placement
from jaxmp.sharding.resharding import plan_steps, reshard
from tests.helpers import assert_close, mesh, tiny
from tests.meshes import IDS, LLAMA
from tests.sharding.sweep import REMATERIALIZATION_WARNING

BY_LAYERS = jax.P("stage", "model")


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((4, 12, 5), BY_LAYERS, jax.P(None, ("stage", "model"))),  # as one constraint, this aborts
        ((4, 9, 5), BY_LAYERS, jax.P(None, ("model", "stage"))),  # and these replicate the array
        ((4, 2, 5), BY_LAYERS, jax.P(None, ("model", "stage"))),
        ((4, 20, 5), jax.P(None, "stage", "model"), jax.P(None, ("stage", "model"))),
    ],
    ids=str,
)
def test_reshard_keeps_the_values_without_rematerialization(shape, source, target, is_reversed, capfd):
    shardings = [jax.NamedSharding(mesh("stage=2,model=3"), spec) for spec in (source, target)]
    if is_reversed:
        shardings.reverse()
    replicated = shardings[0].update(spec=jax.P())
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    actual = jax.jit(lambda x: reshard(x, *shardings), out_shardings=replicated)(x)
    np.testing.assert_array_equal(actual, x)
    assert REMATERIALIZATION_WARNING not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("source", "expected_steps"),
    [
        ([["a"], ["b"], []], [[[], ["b", "a"], []]]),
        ([["a"], [], ["b"]], [[["a"], ["b"], []], [[], ["b", "a"], []]]),
        ([["b", "a"], [], []], [[[], ["b", "a"], []]]),
        ([["b"], ["a"], []], [[["b"], [], []], [[], ["b"], []], [[], ["b", "a"], []]]),
    ],
    ids=["one all-to-all", "two all-to-alls", "both axes in one all-to-all", "an all-gather frees the dimension"],
)
def test_steps_change_only_innermost_axes(source, expected_steps):
    assert list(plan_steps(source, [[], ["b", "a"], []])) == expected_steps


@pytest.mark.parametrize("vocab_size", [60, 61, 62, 63])
def test_a_vocabulary_on_stages_is_stored_in_its_compute_sharding(vocab_size):
    placement = Placement(mesh("stage=2,model=3"))
    shape, axes = (vocab_size, 30), ("vocab", "embed")
    assert placement.weight_storage(shape, axes) == placement.compute(shape, axes)


@pytest.mark.parametrize(
    ("shape", "expected_spec"),
    [((64, 32), jax.P(("model", "stage"))), ((64, 30), jax.P(None, ("model", "stage")))],
    ids=["padded", "on another dimension"],
)
def test_the_axes_of_one_dimension_are_stored_together_and_in_order(shape, expected_spec):
    placement = Placement(mesh("stage=2,model=3")).without_stages()
    assert placement.weight_storage(shape, ("mlp", "embed")).spec == expected_spec


@pytest.mark.slow
def test_uneven_logits_and_hidden_states_leave_stages_without_rematerialization(capfd):
    config = LLAMA.replace(num_layers=2)
    actual = tiny(config, "stage=2,context=2,model=2")(IDS, output_hidden_states=True)
    assert REMATERIALIZATION_WARNING not in capfd.readouterr().err
    expected = tiny(config)(IDS, output_hidden_states=True)
    jax.tree.map(assert_close, (actual.logits, actual.hidden_states), (expected.logits, expected.hidden_states))
