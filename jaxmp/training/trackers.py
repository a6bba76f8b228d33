"""Reporting a run to experiment trackers, each through its own client.

Each runs in a thread of its own, so that neither an error nor a slow server can hold training up.
"""

import importlib.util
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from jaxmp.errors import JaxmpError, unknown, warn
from jaxmp.imports import import_quietly
from jaxmp.training.logs import Row
from jaxmp.types import Json

_PROJECT = "jaxmp"
_PATIENCE = 120  # seconds at the end of a run, for a tracker to send what is left
_MLFLOW_ID_TAG = "jaxmp.run_id"


@dataclass(frozen=True)
class TrackedRun:
    id: str  # a run's checkpoints keep it, so that it is continued
    name: str
    options: Mapping[str, Json]


class _Client(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def finish(self, failed: bool) -> None: ...


class _Wandb:
    def __init__(self, run: TrackedRun) -> None:
        self._run = import_quietly("wandb").init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=run.id,
            name=os.environ.get("WANDB_NAME", run.name),
            resume="allow",
            reinit="create_new",  # a run of the user's own stays open
        )
        self._run.config.update(run.options, allow_val_change=True)
        # W&B's own step cannot go back, as a run does when it resumes from its last checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _MLflow:
    def __init__(self, run: TrackedRun) -> None:
        self._mlflow = import_quietly("mlflow")
        self._client = client = self._mlflow.MlflowClient()
        project = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        found = client.get_experiment_by_name(project)
        experiment = client.create_experiment(project) if found is None else found.experiment_id
        # MLflow chooses a run's id itself, so ours is a tag.
        earlier = client.search_runs([experiment], f"tags.`{_MLFLOW_ID_TAG}` = '{run.id}'")
        own = earlier[0] if earlier else client.create_run(experiment, tags={_MLFLOW_ID_TAG: run.id}, run_name=run.name)
        self._id = own.info.run_id
        client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so it keeps the value of the first start.
        new = {name: str(value) for name, value in run.options.items() if name not in own.data.params}
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*item) for item in new.items()])

    def log(self, step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [self._mlflow.entities.Metric(name, value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


class _Trackio:
    def __init__(self, run: TrackedRun) -> None:
        self._run = import_quietly("trackio").init(
            project=os.environ.get("TRACKIO_PROJECT", _PROJECT),
            name=f"{run.name}-{run.id[:8]}",  # it finds a run again by its name
            config=dict(run.options),
            resume="allow",
            embed=False,
        )

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def finish(self, failed: bool) -> None:
        self._run.finish()


# Each name is also that of the client's package, and of the extra that installs it.
_CLIENTS: dict[str, Callable[[TrackedRun], _Client]] = {"wandb": _Wandb, "mlflow": _MLflow, "trackio": _Trackio}


def tracker_names(report_to: str | Iterable[str] | None) -> tuple[str, ...]:
    """The trackers in a list, or between commas. Each must be installed."""
    texts = [report_to] if isinstance(report_to, str) else report_to or ()
    names = tuple(dict.fromkeys(name.strip() for text in texts for name in str(text).split(",")))
    # TensorBoard's files are always written.
    names = tuple(name for name in names if name not in ("", "none", "tensorboard"))
    for name in names:
        if name not in _CLIENTS:
            raise unknown("tracker", name, _CLIENTS)
        if importlib.util.find_spec(name) is None:
            raise JaxmpError(f'Reporting to {name} needs its client. Install the extra: pip install ".[{name}]".')
    return names


class Tracker:
    """It starts at once. After a failure to log, which gives one warning, it still tries the later rows."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name = name
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()  # None ends them
        self._run_failed = False
        self._has_warned = False
        self._thread = threading.Thread(target=self._report, args=(run,), name=name, daemon=True)
        self._thread.start()

    def log(self, row: Row) -> None:
        self._rows.put(dict(row))

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._run_failed = kind is not None and issubclass(kind, Exception)
        self._rows.put(None)
        self._thread.join(_PATIENCE)
        if self._thread.is_alive():
            self._warn(f"it has not answered for {_PATIENCE} s")

    def _report(self, run: TrackedRun) -> None:
        # The clients' errors share no base class.
        try:
            client = _CLIENTS[self._name](run)
            for row in iter(self._rows.get, None):
                step = row.pop("step")
                try:
                    client.log(step, {name: value for name, value in row.items() if isinstance(value, int | float)})
                except Exception as error:
                    self._warn(repr(error))
            client.finish(self._run_failed)
        except Exception as error:
            self._warn(repr(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"Reporting to {self._name} failed: {cause:.400}. Training goes on, and metrics.jsonl has every row.")
