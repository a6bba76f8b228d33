"""A run that goes wrong says so and keeps what was good. One that is started again says what has changed."""

import os

import numpy as np
import optax
import pytest

import jaxmp
from jaxmp import AdamW, JaxmpError, JaxmpWarning
from jaxmp.checkpoint.runs import saved_steps
from jaxmp.cli.main import main
from jaxmp.training.feed import shuffled
from tests.helpers import TINY_T5, arrays, assert_same_bits, logged, random_ids, run, snapshot
from tests.marks import slow
from tests.processes import lm_job
from tests.small_run import Small, X, losses, trainer

pytestmark = pytest.mark.filterwarnings("ignore::jaxmp.JaxmpWarning")


@pytest.mark.parametrize("steps", [7, slow(60)])
def test_the_command_stops_at_a_rate_that_is_far_too_high(steps, tmp_path):
    job = ["--mesh", "model=1", "--out", tmp_path / "run", "--keep", 1]
    run(main, *lm_job(tmp_path, 4), *job)
    good = snapshot(tmp_path / "run" / "checkpoints" / "4")
    said = run(main, *lm_job(tmp_path, steps), *job, "--lr", 1e4, "--save-interval", 10, code=1).output
    assert "Training has diverged" in said and "checkpoint of step 4, from before that, is kept" in said
    assert "Lower the learning rate" in said and len(logged(tmp_path / "run")) < 30
    assert list(saved_steps(tmp_path / "run")) == [4] and snapshot(tmp_path / "run" / "checkpoints" / "4") == good


@pytest.mark.parametrize("rate", [1e4, slow(1e30)])
@pytest.mark.parametrize(("steps", "save_interval"), [(5, 4), slow(6, 1), (40, 1), slow(40, 10)])
def test_a_checkpoint_from_before_the_divergence_is_kept_and_resumed(rate, steps, save_interval, tmp_path):
    (plain := trainer(None, steps=6)).fit()
    trainer(tmp_path, steps=4, keep=1).fit()
    with pytest.raises(JaxmpError, match=r"diverged.*checkpoint of step 4"):
        trainer(tmp_path, steps=steps, keep=1, save_interval=save_interval, optimizer=AdamW(rate)).fit()
    assert list(saved_steps(tmp_path)) == [4]
    trainer(tmp_path, steps=6).fit()
    assert losses(logged(tmp_path)) == losses(plain.history)


@pytest.mark.slow
def test_a_model_that_overflows_float16_fails_and_saves_nothing(tmp_path):
    model, ids = jaxmp.init(TINY_T5.build, dtype="float16"), random_ids((4, 4))
    mlp = model.encoder.layers.block.mlp
    mlp.up.weight[...] *= 1e3
    mlp.down.weight[...] *= 1e3
    with pytest.raises(JaxmpError, match=r"No step succeeded.*overflow float16: use bfloat16"):
        jaxmp.Trainer(model, {"input_ids": ids, "labels": ids}, out=tmp_path, steps=3, batch_size=2).fit()
    assert not os.listdir(tmp_path / "checkpoints")


def test_a_run_in_which_no_step_succeeds_fails_and_saves_nothing(tmp_path):
    with pytest.raises(JaxmpError, match=r"No step succeeded.*steps 1 to 5.*the run will start again"):
        trainer(tmp_path, data={"x": X * np.nan, "y": X}, steps=5).fit()
    assert not os.listdir(tmp_path / "checkpoints")


def with_bad_batches(numbers, value):
    """Data for 30 steps of one example, which holds `value` in these steps."""
    x = np.resize(X, (30, 4))
    data = {"x": x.copy(), "y": x[:, ::-1]}
    for number in numbers:
        data["x"][shuffled(30, 1, 0)(number - 1)] = value
    return {"data": data, "batch_size": 1, "steps": 30, "optimizer": AdamW(1e-3)}


@pytest.mark.parametrize("value", [np.nan, 1e4])
def test_bad_batches_are_no_divergence(value, tmp_path):
    assert trainer(tmp_path, **with_bad_batches([*range(5, 19), 30], value)).fit()["step"] == 30
    assert max(saved_steps(tmp_path)) == 30


def test_a_run_that_ends_in_skipped_steps_fails_but_keeps_its_weights(tmp_path):
    job = trainer(tmp_path, **with_bad_batches(range(26, 31), np.nan))
    with pytest.raises(JaxmpError, match="The last 5 steps were skipped"):
        job.fit()
    assert_same_bits(arrays(jaxmp.restore(Small, tmp_path)), arrays(job.model))


def test_other_trainable_weights_are_named(tmp_path):
    trainer(tmp_path, steps=1, trainable=["up"]).fit()
    before = snapshot(tmp_path)
    with pytest.raises(
        JaxmpError, match=r"no longer trained: mlp\.up.*newly trained: mlp\.down.*start afresh"
    ) as caught:
        trainer(tmp_path, trainable=["down"]).fit()
    assert not any(word in str(caught.value).lower() for word in ("remove", "delete", "damaged"))
    assert snapshot(tmp_path) == before


def test_another_rate_is_named_with_its_effect(tmp_path):
    model = jaxmp.init(Small)
    trainer(tmp_path, steps=2, model=model).fit()
    change = "learning_rate was 0.03, and is now 0.01"
    with pytest.warns(JaxmpWarning, match=f"{change}. That has no effect.*start afresh"):
        trainer(tmp_path, steps=2, model=model, optimizer=AdamW(0.01)).fit()
    with pytest.warns(JaxmpWarning, match=f"{change}. That applies from step 3"):
        trainer(tmp_path, steps=3, optimizer=AdamW(0.01)).fit()


def test_a_finished_run_says_that_nothing_is_trained(tmp_path, capsys):
    for rate in (0.1, 0.2):
        trainer(tmp_path, steps=1, optimizer=optax.sgd(rate)).fit()
    said = capsys.readouterr().err
    assert "has finished, at step 1, so nothing is trained. To start afresh" in said and "Resuming" not in said
