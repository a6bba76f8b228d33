"""Running the checks, one after another."""

import os
import time
import traceback
from collections.abc import Callable, Collection, Sequence

import jax

from jaxmp.selftest import PARTS
from jaxmp.selftest.attention import attention_checks
from jaxmp.selftest.axes import axis_checks
from jaxmp.selftest.experts import expert_checks
from jaxmp.selftest.machine import describe_machine
from jaxmp.selftest.meshes import mesh_checks, packing_checks, runner_checks
from jaxmp.selftest.outcome import Outcome
from jaxmp.selftest.report import Row, SelfTest
from jaxmp.selftest.resume import resume_checks
from jaxmp.selftest.speed import speed_checks
from jaxmp.selftest.tiny import TinyJob

_LONGEST_ERROR = 400  # characters. XLA's can hold a whole program.


def run_selftest(devices: Sequence[jax.Device], parts: Collection[str], announce: Callable[[str], None]) -> SelfTest:
    """`announce` hears of each check before it starts, so that a hang or a crash has a name."""
    job = TinyJob(devices)
    checks = {
        "attention": attention_checks(devices),
        "meshes": mesh_checks(job),
        "runners": runner_checks(job),
        "packing": packing_checks(job),
        "experts": expert_checks(devices),
        "axes": axis_checks(job),
        "resume": resume_checks(job),
        "speed": speed_checks(devices),
    }
    rows = []
    for part in PARTS:
        if part not in parts:
            continue
        for name, check in checks[part]:
            announce(f"{part}: {name}")
            start = time.perf_counter()
            outcome = _attempt(check)
            seconds = round(time.perf_counter() - start, 2)
            rows.append(Row(part=part, check=name, seconds=seconds, **vars(outcome)))
    return SelfTest(ok=not any(row.failed for row in rows), machine=describe_machine(devices), rows=rows)


def _attempt(check: Callable[[], Outcome]) -> Outcome:
    try:
        return check()
    except Exception as error:
        if os.environ.get("JAXMP_DEBUG"):
            traceback.print_exc()
        message = " ".join(str(error).split())[:_LONGEST_ERROR]
        return Outcome(verdict="error", note=f"{type(error).__name__}: {message}")
