"""A run's `metrics.jsonl` and TensorBoard files."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path

from jaxmp.checkpoint.checksums import file_checksum
from jaxmp.checkpoint.folder import disk_errors
from jaxmp.checkpoint.runs import METRICS
from jaxmp.data.files import replace_file
from jaxmp.imports import import_without_torch
from jaxmp.types import Json

TENSORBOARD = "tensorboard"
Row = dict[str, Json]  # a line of metrics.jsonl


class Logs:
    """Continues the logs in `folder` after `step`. What an interrupted run wrote of later steps is dropped."""

    def __init__(self, folder: Path, step: int) -> None:
        # Not tensorboardX's SummaryWriter, whose background thread would hide a full disk.
        writer = import_without_torch("tensorboardX.event_file_writer").EventsWriter
        self._folder = folder
        self.rows = [row for row in _read_rows(folder / METRICS) if row["step"] <= step]
        with disk_errors(folder):
            replace_file(folder / METRICS, b"".join(map(_line, self.rows)))
            (folder / TENSORBOARD).mkdir(exist_ok=True)
            self._events = writer(str((folder / TENSORBOARD / "events").absolute()), f".{time.time_ns()}")
            # This makes TensorBoard discard what it has from that step on.
            self._event(step=step + 1, session_log={"status": "START"})

    def write(self, row: Row) -> None:
        values = [
            {"tag": name, "simple_value": value}
            for name, value in row.items()
            if name != "step" and isinstance(value, int | float)
        ]
        with disk_errors(self._folder / METRICS), (self._folder / METRICS).open("ab") as file:
            file.write(_line(row))
            self._event(step=row["step"], summary={"value": values})

    def sync(self) -> str:
        """Sync the rows to the disk, which a checkpoint must not reach before them. Returns their checksum."""
        with (self._folder / METRICS).open("ab") as file:
            os.fsync(file.fileno())
        return self.checksum()

    def checksum(self) -> str:
        return file_checksum((self._folder / METRICS).read_bytes())

    def close(self) -> None:
        with disk_errors(self._folder):
            self._events.close()

    def _event(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._events.write_event(Event(wall_time=time.time(), **fields))
        self._events.flush()


def finite(row: Mapping[str, object]) -> Row:
    """JSON has no NaN, so such values become null, at any depth."""
    return {name: _finite_value(value) for name, value in row.items()}


def _finite_value(value: object) -> Json:
    if isinstance(value, Mapping):
        return finite(value)
    if isinstance(value, list | tuple):
        return [_finite_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _line(row: Row) -> bytes:
    return (json.dumps(finite(row), ensure_ascii=False) + "\n").encode()


def _read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:  # cut off by a kill
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows
