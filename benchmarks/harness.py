"""Running each contestant in a process of its own, and printing a table."""

import contextlib
import json
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import IO, Any

import psutil

_PAUSED = "<paused>"


class WorkerError(Exception):
    """A worker ended with an error."""


class Clock:
    """The time limits, in seconds: for each process, and for all of them from now on."""

    def __init__(self, each: float, total: float = math.inf) -> None:
        self._each, self._deadline = each, time.monotonic() + total

    def allowance(self) -> float:
        """For a process that starts now."""
        return max(min(self._each, self._deadline - time.monotonic()), 0)


class Process:
    """A subprocess that may call `pause`. Its lines of output are kept, each with the seconds since its start."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self.stdout: list[tuple[float, str]] = []
        self.stderr: list[tuple[float, str]] = []
        self.is_paused = False
        self._command = command
        self._changed = threading.Event()
        self._start = time.perf_counter()
        pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._process = subprocess.Popen(
            command, cwd=Path(__file__).parent.parent, env=environment, text=True, errors="replace", **pipes
        )
        self._readers = [
            threading.Thread(target=self._read_lines, args=arguments, daemon=True)
            for arguments in ((self._process.stdout, self.stdout), (self._process.stderr, self.stderr))
        ]
        for reader in self._readers:
            reader.start()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it pauses or exits. Raises `WorkerError` if it fails, and `TimeoutError` after killing it."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.is_paused and self._process.poll() is None:
            if time.monotonic() >= deadline:
                self.kill()
                raise TimeoutError(f"stopped after {timeout:.0f} s")
            if self._changed.wait(0.2):
                time.sleep(0.01)  # its pipes close shortly before it exits
        if self.is_paused:
            return
        for reader in self._readers:
            reader.join(timeout=2)  # an orphaned child may keep a pipe open
        if self._process.returncode:
            errors = "".join(line for _, line in self.stderr)
            command = " ".join(self._command)
            raise WorkerError(f"{command} failed with status {self._process.returncode}:\n{errors[-3000:]}")

    def resume(self) -> None:
        """Let its call of `pause` return."""
        assert self._process.stdin is not None
        if self.is_paused:
            self.is_paused = False
            self._changed.clear()
            with contextlib.suppress(BrokenPipeError):  # `wait` reports its exit status
                os.write(self._process.stdin.fileno(), b"\n")

    def kill(self) -> None:
        """Kill it and its descendants, if it is still running."""
        assert self._process.stdin is not None
        if self._process.poll() is None:
            for process in (*psutil.Process(self._process.pid).children(recursive=True), self._process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
        self._process.stdin.close()

    def read_result(self) -> dict[str, Any]:
        """The JSON object on the last line that it printed."""
        return json.loads(self.stdout[-1][1])

    def _read_lines(self, pipe: IO[str], lines: list[tuple[float, str]]) -> None:
        with pipe:
            for line in pipe:
                lines.append((self.elapsed_seconds, line))
                if line.rstrip().endswith(_PAUSED):
                    self.is_paused = True
                    self._changed.set()
        self._changed.set()


def pause() -> None:
    """In a worker, block until the parent calls `Process.resume`. Raises `EOFError` if the parent has exited."""
    print(_PAUSED, flush=True)
    input()


def start_worker(
    module: str, *arguments: object, python: str = sys.executable, environment: Mapping[str, str] | None = None
) -> Process:
    return Process([python, "-m", module, "--worker", *map(str, arguments)], environment)


def run_worker(
    module: str, *arguments: object, python: str = sys.executable, limit: float | None = None
) -> dict[str, Any]:
    """The JSON object on the last line that `python -m module --worker ...` prints."""
    if limit == 0:
        return {"skipped": "no time left"}
    process = start_worker(module, *arguments, python=python)
    try:
        process.wait(limit)
    except TimeoutError as error:
        return {"skipped": str(error)}
    finally:
        process.kill()
    return process.read_result()


def jax_version(python: str) -> str:
    script = "from importlib.metadata import version; print(version('jax'))"
    return subprocess.run([python, "-c", script], capture_output=True, text=True, check=True).stdout.strip()


def peak_memory() -> int:
    """This process's peak resident bytes. Unlike ru_maxrss, it does not include the parent's."""
    match = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def describe_machine(*packages: str) -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {_version(name)}" for name in packages)
    cores = len(os.sched_getaffinity(0))
    names = query_gpus("name")
    cards = f", {len(names)} x {names[0]}" if names else ""
    return (
        f"{cpu[1] if cpu else platform.machine()}, {cores} cores{cards}; Python {platform.python_version()}, {versions}"
    )


def query_gpus(field: str) -> list[str]:
    """The value of one of nvidia-smi's fields for each GPU. The list is empty without a driver."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    result = subprocess.run(query, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.splitlines()


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
