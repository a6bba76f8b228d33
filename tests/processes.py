"""Real `jaxmp` processes, for the tests that start, signal and kill them."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

MODEL = Path(__file__).parent / "reference" / "llama2-meta-mp2" / "checkpoint"
PATIENCE = 300  # seconds; only a hang takes this long


def lm_job(folder, steps):
    """The arguments of a small run with dropout, without --mesh and --out."""
    words = ["the", "cat", "dog", "sat", "ran", "slept", "on", "under", "a", "mat", "tree", "house", "and", "then"]
    lines = [" ".join(words[(row * 7 + i * i) % len(words)] for i in range(3 + row % 11)) for row in range(60)]
    (data := folder / "data.txt").write_text("\n".join(lines))
    return [
        *("train", "--task", "lm", "--model", MODEL, "--config", "dropout=0.1", "--data", data, "--documents", "line"),
        *("--steps", steps, "--batch-size", 8, "--seq-length", 16, "--lr", 1e-3, "--log-interval", 1),
    ]


def start(arguments, log, devices=8, program=("-m", "jaxmp"), **variables):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PJRT_NPROC": "32", **variables}
    if "JAX_COMPILATION_CACHE_DIR" in variables:
        environment["JAX_ENABLE_COMPILATION_CACHE"] = "true"
    with open(log, "wb") as file:
        command = [sys.executable, *program, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=os.environ | environment)
    process.log = log
    return process


def start_two(arguments, folder):
    flags = ["--coordinator", free_address(), "--num-processes", 2, "--host-timeout", 20]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "programs")}  # which, if used, would hang the second run
    return [start([*arguments, *flags, "--process-id", rank], folder / f"{rank}.log", 2, **cache) for rank in (0, 1)]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def finish(process):
    """Its exit status and output."""
    try:
        return process.wait(PATIENCE), Path(process.log).read_text()
    finally:
        process.kill()


def wait_until(condition, process):
    """Whether the condition came true before the process ended."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if process.poll() is not None:
            return False
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(Path(process.log).read_text())
        time.sleep(0.002)
    return True


def rows_of(run):
    """The whole rows that a run has logged so far."""
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
