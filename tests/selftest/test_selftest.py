"""`jaxmp selftest` passes on sound devices, and finds the faults that are planted here."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxmp
from jaxmp.cli.main import main
from jaxmp.nn.attention import layer
from jaxmp.nn.building import shard
from jaxmp.selftest import attention, meshes, resume, speed
from jaxmp.selftest.outcome import compare
from jaxmp.selftest.run import run_selftest
from jaxmp.selftest.tiny import TinyJob
from jaxmp.training.step import TrainStep
from tests import cudnn
from tests.helpers import mesh, run

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="on GPUs, run jaxmp selftest itself")


@pytest.fixture(scope="module")
def job():
    """On two devices. The tests share its reference run."""
    return TinyJob(list(mesh("1x2").devices.flat))


def attention_rows(monkeypatch, *names):
    chosen = {name: attention.cases()[name] for name in names}
    monkeypatch.setattr(attention, "cases", lambda: chosen)
    return run_selftest(jax.devices()[:1], ["attention"], print)


@pytest.mark.slow
def test_it_passes_on_8_cpu_devices(monkeypatch):
    mesh("1x8")
    monkeypatch.setattr(speed, "CPU", speed.Size(width=64, layers=1, vocabulary=256, rows=1, length=16, calls=1))
    report = json.loads(run(main, "selftest", "--json").stdout)

    def verdicts(part):
        return {row["check"]: row["verdict"] for row in report["rows"] if row["part"] == part}

    assert report["ok"] and report["machine"]["devices"] == ["cpu"] * 8
    assert report["machine"]["versions"]["jaxmp"] == jaxmp.__version__
    assert set(verdicts("attention").values()) == {"skipped"}
    assert all("not on NVIDIA GPUs" in row["note"] for row in report["rows"] if row["part"] == "attention")
    plain = ["data=1,model=8", "data=2,model=4", "data=4,model=2", "data=8,model=1"]
    assert verdicts("meshes") == dict.fromkeys([*plain, *(f"{name} fsdp" for name in plain[1:])], "ok")
    assert verdicts("runners") == {"unrolled against scanned": "ok"}
    assert verdicts("packing") == {"packed on data=2,model=4 against padded": "ok"}
    assert verdicts("experts") == {"grouped matmul": "skipped", "7 experts on expert=4,model=2": "ok"}
    assert verdicts("axes") == {"stage=4,model=2": "ok", "context=4,model=2": "ok"}
    assert verdicts("resume") == {"data=8,model=1 fsdp to data=1,model=8": "ok"}
    assert list(verdicts("speed").values()) == ["measured"] * 2


def test_a_check_that_raises_is_a_failed_row_and_the_others_still_run(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("NCCL operation\nfailed")

    mesh("1x8")
    monkeypatch.setattr(TinyJob, "start", broken)
    lines = run(main, "selftest", "--only", "meshes", "--only", "resume", code=1).stdout.splitlines()
    failed = [line.split()[0] for line in lines if "ERROR" in line and "RuntimeError: NCCL operation failed" in line]
    assert failed == ["meshes"] * 7 + ["resume"]
    assert lines[0].startswith(f"jaxmp {jaxmp.__version__}") and lines[-1].startswith("FAILED")


@pytest.mark.slow
def test_it_needs_none_of_the_packages_for_data_logs_and_plots():
    code = """
import sys
absent = ["grain", "rouge_score", "tensorboardX", "tomli_w", "pandas", "pyarrow", "matplotlib"]
sys.modules.update(dict.fromkeys(absent))  # importing one fails
from jaxmp.cli.main import main
main(["selftest", "--only", "meshes"])
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "PASSED" in result.stdout, result.stderr


def test_one_device_has_no_mesh_to_compare():
    (row,) = run_selftest(jax.devices()[:1], ["meshes"], print).rows
    assert (row.verdict, row.note) == ("skipped", "there is only one device")


def test_nan_is_a_mismatch():
    assert compare({"a": np.ones(2), "b": np.array(np.nan)}, {"a": np.ones(2), "b": np.array(1)}, 0.1).failed


@pytest.mark.slow
def test_a_mesh_that_gives_other_results_is_a_mismatch(job, monkeypatch):
    attend = layer.reference_attention

    def wrong_on_a_mesh(placement, *arguments, **options):
        return attend(placement, *arguments, **options) * (1 if placement.single_device else 1.01)

    monkeypatch.setattr(layer, "reference_attention", wrong_on_a_mesh)
    outcome = dict(meshes.mesh_checks(job))["data=1,model=2"]()
    assert outcome.verdict == "mismatch" and outcome.figure > outcome.limit


@pytest.mark.slow
def test_a_mesh_whose_devices_each_do_the_whole_job_is_a_mismatch(job, monkeypatch):
    start = job.start

    def unsplit(mesh, **options):
        step = start(mesh, **options)
        shard(step.model, mesh, rules={"batch": None})
        return step

    monkeypatch.setattr(job, "start", unsplit)
    outcome = dict(meshes.mesh_checks(job))["data=2,model=1"]()
    assert outcome.figure <= outcome.limit
    assert (outcome.verdict, outcome.note) == ("mismatch", "not split: no partial sums cross the data axis")


@pytest.mark.slow
def test_resuming_with_other_dropout_masks_is_a_mismatch(monkeypatch):
    restore = TrainStep.restore

    def forgetting_the_seed(step, folder):
        restore(step, folder)
        step.seed += 1

    monkeypatch.setattr(TrainStep, "restore", forgetting_the_seed)
    ((_, check),) = resume.resume_checks(TinyJob(jax.devices()[:1]))
    outcome = check()
    assert outcome.verdict == "mismatch" and outcome.figure > outcome.limit > 0


@pytest.mark.slow
def test_a_sound_kernel_passes_for_every_mask():
    with cudnn.imitated(hopper=True, first_use_checks=True):
        report = run_selftest(jax.devices()[:1], ["attention"], print)
    expected = ["skipped" if case.dropout else "ok" for case in attention.cases().values()]  # those need Triton
    assert [row.verdict for row in report.rows] == expected, report


def test_a_kernel_that_ignores_a_bias_is_a_mismatch(monkeypatch):
    attend = cudnn._attend

    def without_the_bias(queries, keys, values, bias, *rest, **options):
        return attend(queries, keys, values, 0 * bias, *rest, **options)

    monkeypatch.setattr(cudnn, "_attend", without_the_bias)
    with cudnn.imitated():
        report = attention_rows(monkeypatch, "T5's relative bias, padded")
    assert not report.ok and report.rows[0].verdict == "mismatch"


def test_a_kernel_that_is_caught_at_first_use_is_a_mismatch_and_a_missing_one_a_fallback(monkeypatch):
    attend = cudnn._attend

    def missing():
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(cudnn, "_attend", lambda queries, *rest, **options: attend(2 * queries, *rest, **options))
    with cudnn.imitated(first_use_checks=True), pytest.MonkeyPatch.context() as patch:
        wrong = attention_rows(monkeypatch, "causal", "no mask")
        patch.setattr(cudnn.cudnn, "check_cudnn_version", missing)
        absent = attention_rows(monkeypatch, "causal", "no mask")
    assert not wrong.ok and [row.verdict for row in wrong.rows] == ["mismatch"] * 2
    assert absent.ok and [row.verdict for row in absent.rows] == ["fallback"] * 2
    assert "not detected" in " ".join(str(absent).split())  # the report wraps its lines
