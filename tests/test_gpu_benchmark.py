"""`python -m benchmarks.gpu`, on the CPU: its scheduling with mock workers, its table, and tiny jobs."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import STEP_BENCHMARKS, create_tasks, format_step_row
from benchmarks.harness import Clock
from benchmarks.waves import Task, group_into_waves, run_waves

ROOT = Path(__file__).parents[1]
MOCK_WORKER = """
import json, os, sys, threading
from benchmarks.harness import pause

_, _, name, log_path = sys.argv
fraction = float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"])

def log(event):
    with open(log_path, "a") as file:
        print(name, event, file=file)

pause()
if name == "crash":
    sys.exit("ValueError")
if name == "large" and fraction < 0.9:
    sys.exit("RESOURCE_EXHAUSTED: Out of memory")
log("compiled")
pause()
if name == "hang":
    threading.Event().wait()
log("timed")
print(json.dumps({"fraction": fraction}))
"""


@pytest.fixture
def run_mock_waves(tmp_path, monkeypatch):
    (tmp_path / "mock_worker.py").write_text(MOCK_WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log_path = tmp_path / "log"

    def run(*names_by_wave, clock):
        waves = [[Task(name, ["mock_worker", name, log_path], 1) for name in names] for names in names_by_wave]
        results = {}
        for task, result in run_waves(waves, clock, tmp_path):
            results[task.name] = result
            if task.name == "shortens_timeout":
                monkeypatch.setattr(clock, "allowance", iter([0.1, *[60] * 9]).__next__)
        return results, log_path.read_text().splitlines()

    return run


def run_benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--timeout=900", "--total-timeout=1800", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return [line for line in result.stdout.splitlines() if line.startswith("|")][2:]


def test_waves_fit_the_memory_budget():
    tasks = create_tasks(STEP_BENCHMARKS, memory_limit=0)
    waves = group_into_waves(tasks, 78e9)
    assert sorted(task.name for wave in waves for task in wave) == sorted(task.name for task in tasks)
    assert len(waves) < len(tasks) and all(sum(task.memory for task in wave) <= 78e9 for wave in waves)
    assert group_into_waves(tasks, 0) == [[task] for task in tasks]


def test_a_wave_compiles_before_any_job_is_timed(run_mock_waves):
    results, events = run_mock_waves(["a", "b"], ["c"], clock=Clock(60))
    assert sorted(events[:2]) == ["a compiled", "b compiled"]
    assert events[2:] == ["a timed", "b timed", "c compiled", "c timed"]
    assert results == {"a": {"fraction": 0.46}, "b": {"fraction": 0.46}, "c": {"fraction": 0.92}}


def test_failures_do_not_lose_other_results(run_mock_waves):
    results, _ = run_mock_waves(["crash", "large", "shortens_timeout", "hang"], ["last"], clock=Clock(60))
    assert results["crash"] == {"skipped": "failed", "failed": True}
    assert results["hang"] == {"skipped": "stopped after 0 s", "failed": True}
    assert results["large"] == results["last"] == {"fraction": 0.92}  # "large" was retried alone


def test_a_row_compares_with_the_baseline_and_the_targets():
    ours, theirs = {"seconds": 0.2, "first": 25.0, "memory": 40e9}, {"seconds": 0.4, "first": 13.0, "memory": 42e9}
    assert format_step_row(STEP_BENCHMARKS["lora"], ours, theirs)[1:] == [
        *("20,480 tokens/s", "25.0 s", "40.0 GB"),
        "10,240 tokens/s (PEFT, compiled; first step 13.0 s; 42.0 GB)",
        *("2.00x", "17,000: met; first step 20 s: MISSED"),
    ]
    assert format_step_row(STEP_BENCHMARKS["glm"], {"skipped": "failed"}, {"skipped": "none"})[1:] == [
        *("failed", "", "", "none", "", "68,000: not measured"),
    ]


def test_a_tiny_job_runs_and_the_finetune_is_skipped_without_data():
    cold, warm, step = run_benchmark("1b", "finetune", "--no-baselines")
    assert "no --data" in cold and "no --data" in warm and "tokens/s" in step


@pytest.mark.slow
def test_the_finetune_counts_step_compilations(tmp_path):
    for suffix in ("source", "target"):
        (tmp_path / f"train.{suffix}").write_text("".join(f"The {suffix} of example {index}.\n" for index in range(8)))
    cold, warm = run_benchmark("finetune", "--no-baselines", f"--data={tmp_path}")
    assert "step compilations: 1" in cold and "step compilations: 0" in warm
