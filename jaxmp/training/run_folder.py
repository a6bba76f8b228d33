"""A run's folder while it trains: its lock, its checkpoints and its logs.

Every process has a `RunFolder`, and calls the same methods in the same order. Each writes its own shards of a
checkpoint. Only the first holds the lock, writes the logs and deletes checkpoints.
"""

import dataclasses
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
from flax import nnx

from jaxmp.checkpoint.base import without_base
from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.runs import METRICS, saved_steps
from jaxmp.errors import warn
from jaxmp.nn.provenance import provenance_of
from jaxmp.sharding.hosts import Hosts
from jaxmp.stores.mirror import identity_of_place, is_mirror
from jaxmp.training.divergence import LossMonitor
from jaxmp.training.job import Job
from jaxmp.training.logs import Logs, Row
from jaxmp.training.remote_run import RemoteRun
from jaxmp.training.resuming import Start, resume
from jaxmp.training.run import locked, prove_saving, write_options
from jaxmp.training.run_state import RunState
from jaxmp.training.saver import Saver
from jaxmp.training.step import TrainStep


class _Save(NamedTuple):
    step: int
    best_step: int | None  # at that time


class RunFolder:
    """It takes the folder's lock. `stack` releases that, and all else that it opens."""

    def __init__(self, path: Path, step: TrainStep, job: Job, hosts: Hosts, stack: ExitStack) -> None:
        self.path = path
        self._step = step
        self._job = job
        self._hosts = hosts
        self._stack = stack
        self._logs: Logs | None = None
        self._remote: RemoteRun | None = None
        self._unpruned: _Save | None = None  # the last save, until the checkpoints that it replaces are deleted
        # The step whose checkpoint is up to date, if there is one.
        self.saved_step: int | None = hosts.on_first(self._lock)
        keep = job.options.keep if hosts.first else None
        self._saver = stack.enter_context(closing(Saver(path, keep, self._is_owner)))

    def open(self, fresh: RunState, history: list[Row]) -> Start:
        """Resume from the latest checkpoint, or start with `fresh`. The rows logged so far replace `history`."""
        step, job = self._step, self._job
        start = self._resume(fresh)
        if is_mirror(self.path):
            # Until now another job could save, and a save that a kill interrupted was not completed.
            latest = self._hosts.on_first(self._take_over)
            if latest != self.saved_step:
                self.saved_step = latest
                start = self._resume(fresh)
        provenance_of(step.model).runs.add(identity_of_place(self.path))
        if job.has_steps_left(step.count, start.state):
            prove_saving(self.path, step.count, self._checkpoint_bytes(), self._hosts)
        history[:] = self._hosts.on_first(partial(self._open_logs, start))
        return start

    def log(self, row: Row) -> None:
        def write() -> None:
            assert self._logs is not None
            self._logs.write(row)

        self._hosts.on_first(write)

    def save(self, state: RunState, *, is_last: bool = False) -> None:
        """Copy this step's state to the host and start writing it, unless that has been done.

        With `is_last`, `finish` must follow before any step, and the copy overlaps the writing.
        """
        count = self._step.count
        if count in (0, self.saved_step):
            return
        self._hosts.together(self._saver.wait)
        facts = {
            "run": dataclasses.asdict(state),
            "options": self._job.record,
            "log_checksum": self._hosts.on_first(self._sync_logs),
        }
        if self._job.data.prompt_format is not None:
            facts["prompt_format"] = self._job.data.prompt_format
        write = self._step._prepare_save(
            self._saver.path(count),
            facts,
            adapter_only=self._job.options.adapter_only,
            overwrite=True,
            copy=True,
            wait=not is_last,
        )
        self._saver.start(write)
        self.saved_step = count
        self._unpruned = _Save(count, state.best_step)

    def prune(self, monitor: LossMonitor) -> None:
        """Delete old checkpoints, once a later step has shown whether the newest one's weights are good."""
        if self._unpruned is not None and monitor.latest_step > self._unpruned.step:
            self._saver.prune(self._unpruned.best_step, monitor.known_good_step)
            self._unpruned = None

    def finish(self, monitor: LossMonitor) -> None:
        """Delete old checkpoints, and wait until all is written."""
        if self._unpruned is not None:
            # No later step will test these weights, so they count as good unless the last step gave cause for doubt.
            good_step = self._step.count if monitor.is_healthy else monitor.known_good_step
            self._saver.prune(self._unpruned.best_step, good_step)
            self._unpruned = None
        self._saver.wait()

    def check_last_save(self) -> None:
        """Raise if it has failed. It does not wait for the save, nor for other processes."""
        self._saver.check()

    def roll_back(self, good_step: int) -> int | None:
        """Set aside the checkpoints after `good_step`. Returns the step from which the run would now resume."""
        self._hosts.together(self._saver.wait)
        if is_mirror(self.path):
            self._hosts.on_first(self._sync_logs)  # which raises if the run is another job's by now
        return self._hosts.on_first(partial(self._saver.set_aside, good_step))

    def _lock(self) -> int | None:
        """Returns the latest saved step."""
        if is_mirror(self.path):
            self._remote = self._stack.enter_context(closing(RemoteRun(self.path)))
        else:
            self._stack.enter_context(locked(self.path))
        return max(saved_steps(self.path), default=None)

    def _take_over(self) -> int | None:
        """Returns the latest saved step."""
        assert self._remote is not None
        self._remote.take_over()
        return max(saved_steps(self.path), default=None)

    def _is_owner(self) -> bool:
        return self._remote is None or self._remote.is_owner()

    def _resume(self, fresh: RunState) -> Start:
        if self.saved_step is None:
            return Start(fresh)
        if is_mirror(self.path):
            self._hosts.together(self._fetch)
        start = resume(self._step, self._job, fresh, self.path, self._saver.path(self.saved_step))
        self.saved_step = self._step.count
        provenance_of(self._step.model).runs.add(identity_of_place(self.path))
        return start

    def _fetch(self) -> None:
        """Each process has a mirror of its own. The first one's is up to date."""
        if not self._hosts.first:
            fetched(self.path)

    def _open_logs(self, start: Start) -> list[Row]:
        count = self._step.count
        if self._job.has_steps_left(count, start.state):
            write_options(self.path, self._job.record)
        last_logged = count if start.state.unevaluated is None else count - 1
        self._logs = self._stack.enter_context(closing(Logs(self.path, last_logged)))
        if start.log_checksum not in (None, self._logs.checksum()):
            warn(f"{self.path / METRICS} has changed since step {count} was saved. Training does not depend on it.")
        return self._logs.rows

    def _sync_logs(self) -> str:
        assert self._logs is not None
        if self._remote is not None:
            self._remote.upload()
        return self._logs.sync()

    def _checkpoint_bytes(self) -> int:
        """For an adapter, this also reads and hashes its base, for which a save after a signal might have no time."""
        model = self._step.model
        if self._job.options.adapter_only:
            weights, _ = without_base(model, self._hosts)
        else:
            weights = nnx.state(model, nnx.Param)
        arrays = jax.tree.leaves((weights, self._step.optimizer_state))
        return sum(getattr(array, "nbytes", 0) for array in arrays)
