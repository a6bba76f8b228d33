import dataclasses
import errno
import io
import logging
import os
import signal
import sys
import threading
import tomllib
import warnings
from functools import partial

import filelock
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
from jaxmp import AdamW, JaxmpError, JaxmpWarning
from jaxmp.checkpoint import format as checkpoint_format
from jaxmp.checkpoint.runs import saved_steps
from jaxmp.gpus import GPU, gpu_of
from jaxmp.training import progress
from jaxmp.training.feed import shuffled
from jaxmp.training.flops import count_step
from tests.helpers import TINY_LLAMA, arrays, assert_close, assert_same_bits, logged, mesh, random_ids, snapshot, tiny
from tests.small_run import DATA, Small, X, interrupted_at, losses, squared_error, trainer


@pytest.fixture(scope="module")
def whole():
    (plain := trainer(None)).fit()
    assert np.mean(losses(plain.history[-3:])) < plain.history[0]["loss"] / 2
    return losses(plain.history)


def test_each_epoch_has_every_example_once_in_a_new_order():
    order = shuffled(10, 4, seed=0)
    first, second = np.concatenate([order(number) for number in range(5)]).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert first[:4] != shuffled(10, 4, seed=1)(0).tolist()


def test_it_is_the_plain_loop_over_that_order(whole):
    step, order = jaxmp.train_step(jaxmp.init(Small), AdamW(0.03).build(12), squared_error), shuffled(27, 8, 0)
    assert [float(step({k: v[order(n)] for k, v in DATA.items()})["loss"]) for n in range(12)] == whole


@pytest.mark.parametrize(
    "options",
    [
        {"data": [{"x": x, "y": list(y)} for x, y in zip(*DATA.values(), strict=True)]},
        {"data": range(27), "collate": lambda rows: {key: value[rows].tolist() for key, value in DATA.items()}},
        {"shape": "3x2", "microbatches": 2},
    ],
    ids=["examples", "collate", "mesh"],
)
def test_the_curve_depends_on_neither_the_form_of_the_data_nor_the_mesh(options, whole):
    (other := trainer(None, **options)).fit()
    assert_close(losses(other.history), whole, atol=1e-5)


def test_a_run_resumes_on_another_mesh_and_logs_each_step_once(whole, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer(tmp_path, steps=10, keep=None).fit()
    # As a kill leaves it: rows after the last checkpoint, half a row, and half a checkpoint.
    (tmp_path / "checkpoints" / "10").rename(tmp_path / "checkpoints" / ".10.partial")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')
    again = trainer(tmp_path, "4x2", shard_optimizer=True, offload=True)
    assert again.fit()["step"] == 12 and again.history == logged(tmp_path)
    assert [row["step"] for row in logged(tmp_path)] == list(range(1, 13))
    assert_close(losses(logged(tmp_path)), whole, atol=1e-5)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["12", "8"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(row["step"], row["loss"]) for row in logged(tmp_path)]

    before = snapshot(tmp_path / "checkpoints"), logged(tmp_path)
    for model in (again.model, jaxmp.restore(Small, tmp_path), None):  # a notebook's cell, run again
        assert trainer(tmp_path, model=model).fit()["loss"] == before[1][-1]["loss"]
    assert (snapshot(tmp_path / "checkpoints"), logged(tmp_path)) == before


def test_the_mean_loss_of_a_row_spans_a_restart(whole, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        interrupted_at(trainer(tmp_path, log_interval=5), 7, signal.SIGINT).fit()
    trainer(tmp_path, log_interval=5).fit()
    rows = logged(tmp_path)
    assert [row["step"] for row in rows] == [5, 10, 12] and losses(rows) == [whole[4], whole[9], whole[11]]
    assert [row["mean_loss"] for row in rows] == pytest.approx([np.mean(whole[a : a + 5]) for a in (0, 5, 10)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {**DATA, "y": np.where(np.arange(27)[:, None] == 13, 0, DATA["y"])}}, "different data: the examples"),
        ({"batch_size": 4}, "different data: batch_size was 8, not 4"),
        ({"seed": 1}, "seed was 0, not 1"),
        ({"model": 1}, "different model: params.mlp.down.weight started from other values"),
        ({"optimizer": optax.sgd(0.1, 0.9)}, "lacks optimizer"),
    ],
)
def test_resuming_something_else_is_refused(change, message, tmp_path):
    trainer(tmp_path, steps=1).fit()
    before = snapshot(tmp_path)
    with pytest.raises(JaxmpError, match=message):
        trainer(tmp_path, **change | ({"model": jaxmp.init(Small, seed=1)} if "model" in change else {})).fit()
    assert snapshot(tmp_path) == before


@pytest.fixture
def hangup():
    """Sets what SIGHUP does, since the tests may run under nohup."""
    previous = signal.getsignal(signal.SIGHUP)
    yield partial(signal.signal, signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)]
)
def test_a_signal_saves_first(number, error, whole, tmp_path, hangup):
    hangup(signal.SIG_DFL)
    handler = signal.getsignal(number)
    with pytest.raises(error):
        interrupted_at(trainer(tmp_path), 6, number).fit()
    assert list(saved_steps(tmp_path)) == [4, 6] and signal.getsignal(number) is handler
    trainer(tmp_path).fit()
    assert losses(logged(tmp_path)) == whole


def test_under_nohup_a_hangup_changes_nothing(whole, tmp_path, hangup):
    hangup(signal.SIG_IGN)
    interrupted_at(trainer(tmp_path), 6, signal.SIGHUP).fit()
    assert losses(logged(tmp_path)) == whole


def test_a_terminal_that_has_gone_does_not_cost_the_save(tmp_path, monkeypatch, hangup):
    class Gone(io.StringIO):
        def write(self, _):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    hangup(signal.SIG_DFL)
    monkeypatch.setattr(sys, "stderr", Gone())
    with pytest.raises(SystemExit, match="129"):
        interrupted_at(trainer(tmp_path), 6, signal.SIGHUP).fit()
    assert max(saved_steps(tmp_path)) == 6


def test_a_signal_in_the_last_step_still_ends_the_program(tmp_path):
    with pytest.raises(SystemExit):
        interrupted_at(trainer(tmp_path), 12, signal.SIGTERM).fit()
    assert max(saved_steps(tmp_path)) == 12


def test_any_error_in_the_data_saves_first(tmp_path):
    def collate(rows):
        if rows == shuffled(27, 8, 0)(2).tolist():
            raise KeyError("broken")
        return {key: value[rows] for key, value in DATA.items()}

    with pytest.raises(KeyError, match="broken"):
        trainer(tmp_path, data=range(27), collate=collate).fit()
    assert list(saved_steps(tmp_path)) == [2]


def test_an_interrupted_evaluation_is_done_after_the_restart(tmp_path):
    options = {"eval_data": DATA, "eval_interval": 3}
    with pytest.raises(SystemExit):
        interrupted_at(trainer(tmp_path, **options), 6, signal.SIGTERM).fit()
    assert logged(tmp_path)[-1]["step"] == 5 and max(saved_steps(tmp_path)) == 6
    trainer(tmp_path, **options).fit()
    (plain := trainer(None, **options)).fit()
    assert [row.get("eval_loss") for row in logged(tmp_path)] == [row.get("eval_loss") for row in plain.history]


@pytest.mark.parametrize(("shape", "size"), [("1x1", 27), ("4x2", 8), ("2x1", 50)])
def test_evaluation_counts_every_example_once_without_dropout(shape, size):
    model = jaxmp.init(Small)
    wanted = np.square(model.mlp(X) - DATA["y"]).mean()
    assert trainer(None, shape, eval_data=DATA, eval_batch_size=size).evaluate() == {"eval_loss": pytest.approx(wanted)}


def test_the_best_checkpoint_stays_and_training_stops_early(tmp_path):
    scores, weights = iter([0.5, 0.9, float("nan"), 0.9, 0.1, 1.0]), []

    def evaluate(model):
        weights.append(arrays(model))
        return {"accuracy": next(scores)}

    options = {"evaluate": evaluate, "eval_interval": 2, "best": "accuracy", "maximize": True, "patience": 3, "keep": 1}
    for _ in range(2):
        result = trainer(tmp_path, **options).fit()
        assert [result[key] for key in ("step", "best_step", "best_value", "stopped_early")] == [10, 4, 0.9, True]
    assert list(saved_steps(tmp_path)) == [4, 10] and logged(tmp_path)[5]["eval_accuracy"] is None
    assert_same_bits(arrays(jaxmp.restore(Small, tmp_path)), weights[1])


def test_scores_from_another_evaluation_do_not_count_as_the_best(tmp_path):
    trainer(tmp_path, steps=2, eval_data=DATA).fit()
    harder = {**DATA, "y": DATA["y"] + 10}
    with pytest.warns(JaxmpWarning, match="step 2 no longer counts as the best"):
        assert trainer(tmp_path, steps=3, eval_data=harder).fit()["best_step"] == 3
    with warnings.catch_warnings(action="error", category=JaxmpWarning):
        trainer(tmp_path, steps=4, eval_data=harder).fit()


def test_a_run_records_its_options_and_notices_an_edited_log(tmp_path):
    trainer(tmp_path, steps=np.int64(2), microbatches=2, record={"note": tmp_path, "unwritable": object()}).fit()
    assert tomllib.loads((tmp_path / "options.toml").read_text()) == {
        **{"steps": 2, "batch_size": 8, "save_interval": 4, "keep": 2, "log_interval": 1, "seed": 0, "microbatches": 2},
        **dataclasses.asdict(AdamW(0.03, betas=[0.9, 0.999])),
        "note": str(tmp_path),
    }
    (tmp_path / "metrics.jsonl").write_text("")
    with pytest.warns(JaxmpWarning, match="metrics.jsonl has changed since step 2 was saved"):
        trainer(tmp_path, steps=3).fit()


def test_training_goes_on_during_a_save_which_keeps_its_own_step(tmp_path, monkeypatch):
    reached, write, weights = threading.Event(), checkpoint_format.write_store, {}

    def evaluate(model):
        weights[job.step.count] = arrays(model)
        if job.step.count == 7:
            reached.set()
        return {}

    def late(*arguments):
        assert reached.wait(60)
        return write(*arguments)

    monkeypatch.setattr(checkpoint_format, "write_store", late)
    (job := trainer(tmp_path, steps=8, evaluate=evaluate, eval_interval=1)).fit()
    assert_same_bits(arrays(jaxmp.restore(Small, tmp_path / "checkpoints" / "4")), weights[4])


def test_a_full_disk_is_reported_and_the_last_checkpoint_survives(whole, tmp_path, monkeypatch):
    trainer(tmp_path, steps=4, keep=1).fit()
    before, write = snapshot(tmp_path / "checkpoints"), checkpoint_format.write_store

    def full(*arguments):
        write(*arguments)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"checkpoints/8: the disk is full"):
        patch.setattr(checkpoint_format, "write_store", full)
        trainer(tmp_path, keep=1).fit()
    assert snapshot(tmp_path / "checkpoints") == before
    trainer(tmp_path).fit()
    assert losses(logged(tmp_path)) == whole


def test_a_bad_example_does_not_cost_the_steps_before_it(tmp_path):
    ids = random_ids((12, 6))
    ids[shuffled(12, 2, 0)(3)[1], 2] = 251
    with pytest.raises(JaxmpError, match="is id 251"):
        jaxmp.Trainer(tiny(TINY_LLAMA), {"input_ids": ids, "labels": ids}, out=tmp_path, batch_size=2).fit()
    assert list(saved_steps(tmp_path)) == [3] and jaxmp.load(tmp_path).config == TINY_LLAMA


def test_skipped_steps_are_counted_and_left_out_of_the_mean():
    x = np.where(np.arange(27)[:, None] == shuffled(27, 8, 0)(1)[0], np.nan, X)
    with pytest.warns(JaxmpWarning, match="Step 2 was skipped"):
        result = trainer(None, data={**DATA, "x": x}, steps=3, log_interval=3, optimizer=AdamW(0.4, warmup=4)).fit()
    assert result["skipped"] == 1 and result["mean_loss"] > 0 and result["learning_rate"] == pytest.approx(0.1)


def test_a_model_that_is_a_list_trains_and_resumes(tmp_path):
    def loss_fn(model, batch):
        return squared_error(model[0], batch)

    model = jaxmp.init(lambda rngs: nnx.List([Small(rngs)]))
    for steps in (2, 3):
        assert jaxmp.Trainer(model, DATA, out=tmp_path, steps=steps, loss_fn=loss_fn).fit()["step"] == steps


def test_a_folder_belongs_to_one_run_at_a_time(tmp_path):
    jaxmp.save(jaxmp.init(Small), tmp_path / "model")
    with pytest.raises(FileExistsError, match="something other than a jaxmp run"):
        trainer(tmp_path / "model").fit()
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(JaxmpError, match="Another process is training"):
        trainer(tmp_path).fit()
    with pytest.raises(JaxmpError, match="saved no checkpoint yet"):
        jaxmp.load(tmp_path)


def test_the_bar_the_profile_and_the_root_logger(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "gpu_of", lambda kind: GPU("test", "test", 1, 1e9))
    handlers = logging.root.handlers[:]
    row = trainer(tmp_path, "2x1", profile=True).fit()
    assert all(
        part in sys.stderr.getvalue() for part in ("12/12", f"loss {row['loss']:.4f}", "examples/s", "GiB", "MFU")
    )
    # Each example costs two products forward and three backward, since the input needs no gradient.
    assert row["mfu"] == pytest.approx(row["examples_per_second"] * 5 * 2 * 4 * 16 / 2e9, abs=1e-4)
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")) and logging.root.handlers == handlers


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_flops_are_the_textbook_count_whatever_the_mesh_repeats():
    ids, config = random_ids((2, 8)), TINY_LLAMA
    model = jaxmp.init(config.build, mesh=mesh("1x8"), remat=True)
    matrices = sum(x.size for path, x in arrays(model).items() if x.ndim > 1 and "embedding" not in path)
    wanted = ids.size * (6 * matrices + 12 * config.num_layers * config.hidden_size * 8)
    flops = count_step(model, jaxmp.lm_loss, nnx.Param, {"input_ids": ids, "labels": ids})
    assert flops.total == wanted
    assert flops.with_labels(4) == wanted - 12 * 6 * config.vocab_size * config.hidden_size  # 12 of 16 have none
    kinds = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA RTX A3000", "cpu"]
    assert [gpu and gpu.name for gpu in map(gpu_of, kinds)] == ["A100-80GB", "H100-PCIe", "H100", None, None]


@pytest.mark.slow
def test_adamw_decays_matrices_only():
    model = tiny(jaxmp.models.preset("t5-small", vocab_size=9, num_layers=1, hidden_size=8, mlp_size=8))
    model.glm = tiny(jaxmp.models.GLMConfig(vocab_size=9, hidden_size=8, num_layers=2, num_heads=2))
    nnx.update(model, optax.tree.ones_like(nnx.state(model, nnx.Param)))
    jaxmp.train_step(model, AdamW(0.5, weight_decay=1).build(1), lambda model, batch: (0.0, 1))(())
    for path, value in arrays(model).items():
        assert set(value.flat) == {1 if "norm" in path or path.endswith("bias") else 0.5}, path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, "steps or epochs, not both"),
        ({"microbatches": 3}, "A batch of 8 cannot be cut"),
        ({"fsdp": True}, "options of jaxmp.load"),
        ({"patience": 2}, "need something to evaluate"),
        ({"patience": 2, "eval_data": DATA}, "needs an eval_interval"),
        ({"eval_data": DATA, "best": "accuracy"}, "Unknown metric for best 'eval_accuracy'"),
        ({"data": iter([])}, "A stream cannot be resumed"),
        ({"data": []}, "has no examples"),
        ({"data": {"x": X, "y": X[1:]}}, "one row an example"),
        ({"data": [{"x": [1.0]}, {"x": [1.0, 2.0]}]}, "'x' differs in shape.*collate"),
        ({"data": ["text"]}, "Tokenise them"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(JaxmpError, match=message):
        trainer(None, **options).fit()
