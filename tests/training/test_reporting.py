"""Callbacks, and the trackers against their own local stores."""

import json
import sys
import types

import jax.numpy as jnp
import pytest

from jaxmp import JaxmpError, JaxmpWarning
from jaxmp.checkpoint.runs import saved_steps
from jaxmp.training import trackers
from tests.helpers import logged
from tests.processes import finish, lm_job, start
from tests.small_run import DATA, losses, trainer


def test_callbacks_get_each_logged_row_and_only_true_stops(tmp_path):
    rows = []
    result = trainer(tmp_path, steps=6, log_interval=2, eval_data=DATA, callbacks=[rows.append, len]).fit()
    assert rows == logged(tmp_path) and len(rows) == 3 and "eval_loss" in rows[-1]
    assert not result["stopped_early"]


def test_a_callback_stops_the_run_which_saves_and_resumes(tmp_path):
    result = trainer(tmp_path, callbacks=[lambda row: jnp.asarray(row["step"]) == 3, dict.clear]).fit()
    assert (result["step"], result["stopped_early"], list(saved_steps(tmp_path))) == (3, True, [3])
    trainer(tmp_path).fit()
    whole = trainer(None)
    whole.fit()
    assert losses(logged(tmp_path)) == losses(whole.history)


def test_a_callback_that_fails_costs_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        trainer(tmp_path, callbacks=[lambda row: 1 / (row["step"] - 2)]).fit()
    assert list(saved_steps(tmp_path)) == [2]
    with pytest.raises(JaxmpError, match="callbacks must be a list"):
        trainer(tmp_path, callbacks=print)


def test_an_unknown_or_missing_tracker_is_refused_before_training(monkeypatch):
    with pytest.raises(JaxmpError, match="Did you mean 'wandb'"):
        trainer(None, report_to="wand")
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(JaxmpError, match=r'pip install "\.\[trackio\]"'):
        trainer(None, report_to=["trackio"])


@pytest.mark.parametrize("fault", ["start", "log", "hang"])
def test_a_tracker_that_fails_gives_one_warning_and_stops_nothing(fault, monkeypatch):
    release, steps = trackers.threading.Event(), []

    def log(step, values):
        if fault == "hang":
            release.wait()
        if step < 3:
            raise ConnectionError("no route")
        steps.append(step)

    def client(run):
        if fault == "start":
            raise PermissionError("no key")
        return types.SimpleNamespace(log=log, finish=lambda failed: None)

    monkeypatch.setitem(trackers._CLIENTS, "json", client)  # a package that is installed
    if fault == "hang":
        monkeypatch.setattr(trackers, "_PATIENCE", 0.1)
    with pytest.warns(JaxmpWarning, match="Reporting to json failed") as caught:
        assert trainer(None, steps=4, report_to="json").fit()["step"] == 4
    assert len(caught) == 1 and steps == ([3, 4] if fault == "log" else [])
    release.set()


def read_wandb(folder):
    """{run: [(step, loss)]}, from the files that `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # LevelDB's log format: after the file's header, pieces of records with 7 bytes before each, in 32 KiB blocks.
        data, place, pieces = file.read_bytes(), 7, b""
        while place + 7 <= len(data):
            if -place % 32768 in range(1, 7):
                place += -place % 32768
            length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            pieces += data[place + 7 : place + 7 + length]
            place += 7 + length
            if kind in (1, 4):  # a whole record, or its last piece
                items, pieces = Record.FromString(pieces).history.item, b""
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
                if row:
                    runs.setdefault(file.stem, []).append((row["step"], row["loss"]))
    return runs


def read_mlflow(folder):
    import sqlite3

    runs = {}
    query = "SELECT run_uuid, step, value FROM metrics JOIN runs USING (run_uuid) WHERE key = 'loss' AND status = ?"
    for run, *point in sqlite3.connect(folder / "mlflow.db").execute(f"{query} ORDER BY step", ["FINISHED"]):
        runs.setdefault(run, []).append(tuple(point))
    return runs


def read_trackio(folder):
    import sqlite3

    runs = {}
    query = "SELECT run_id, step, metrics FROM metrics ORDER BY step"
    for run, step, values in sqlite3.connect(folder / "trackio" / "jaxmp.db").execute(query):
        runs.setdefault(run, []).append((step, json.loads(values)["loss"]))
    return runs


@pytest.mark.slow
def test_a_resumed_command_continues_one_run_at_each_tracker(tmp_path):
    from importlib.util import find_spec

    if not all(map(find_spec, ["wandb", "mlflow", "trackio"])):
        pytest.skip("the trackers are not installed")
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path)),
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TRACKIO_DIR": str(tmp_path / "trackio"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs"),
    }
    for steps in (2, 4):
        job = [*lm_job(tmp_path, steps), "--out", tmp_path / "run", "--report-to", "wandb,mlflow,trackio"]
        status, output = finish(start(job, tmp_path / "log", devices=1, **variables))
        assert status == 0 and "failed" not in output, output
    wanted = [(row["step"], row["loss"]) for row in logged(tmp_path / "run")]
    assert len(wanted) == 4
    for read in read_wandb, read_mlflow, read_trackio:
        assert list(read(tmp_path).values()) == [wanted], read.__name__
