"""Real processes that are killed, or run out of disk."""

import pytest

from tests.helpers import assert_close, snapshot
from tests.long.kill import kill_and_resume
from tests.processes import finish, lm_job, start

pytestmark = pytest.mark.slow


def test_kill_9_and_restarts_on_other_meshes_leave_the_curve_alone(tmp_path):
    killed, whole, _ = kill_and_resume(tmp_path, kills=2, seed=0)
    assert [row["step"] for row in killed] == list(range(1, 39))
    assert_close(*([row["loss"] for row in rows] for rows in (killed, whole)), atol=1e-3)


def test_a_write_that_the_system_refuses_ends_the_run_with_a_message(tmp_path):
    job = [*lm_job(tmp_path, 2), "--out", tmp_path / "run", "--mesh", "model=1", "--keep", 1, "--save-interval", 2]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs")}
    assert finish(start(job, tmp_path / "log", **cache))[0] == 0
    before = snapshot(tmp_path / "run" / "checkpoints")
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30000, 30000)); import jaxmp.__main__"
    status, output = finish(start([*job, "--steps", 9], tmp_path / "log", program=("-c", limited), **cache))
    assert status == 1 and "checkpoints/4: the disk is full" in output and "Traceback" not in output
    assert snapshot(tmp_path / "run" / "checkpoints") == before
