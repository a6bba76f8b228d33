"""A run on an object store. It writes its logs to its mirror, and uploads them at each save."""

import uuid
from pathlib import Path

from jaxmp.checkpoint import remote
from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.runs import CHECKPOINTS, METRICS
from jaxmp.errors import JaxmpError
from jaxmp.stores import objects
from jaxmp.training.run import claim

_OWNER = ".owner"


class RemoteRun:
    """A store has no lock that a killed job would free. So the latest job takes the run over, and others stop."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token = uuid.uuid4().hex.encode()
        self._uploaded: dict[Path, tuple[int, int]] = {}  # each file's size and time, when it was last sent
        claim(folder)
        fetched(folder)

    def take_over(self) -> None:
        """Call it once the run has accepted this job's options, so that a wrong command stops no other job."""
        folder = self._folder
        objects.write(folder / _OWNER, self._token)
        objects.for_each(remote.recover, objects.entries(folder / CHECKPOINTS))
        fetched(folder)
        if objects.exists(folder / METRICS):
            objects.download(folder / METRICS)
            self._uploaded[folder / METRICS] = _version(folder / METRICS)

    def is_owner(self) -> bool:
        return objects.read(self._folder / _OWNER) == self._token

    def upload(self) -> None:
        """Send the logs, options and predictions that have changed. Raises if another job has taken over."""
        if not self.is_owner():
            raise JaxmpError(f"Another job has begun training in {self._folder}, so this one stops without saving.")
        tops = [path for path in self._folder.iterdir() if path.name != CHECKPOINTS]
        files = [path for top in tops for path in (top, *top.rglob("*")) if path.is_file()]
        changed = {path: _version(path) for path in files if _version(path) != self._uploaded.get(path)}
        objects.for_each(objects.upload, changed)
        self._uploaded |= changed

    def close(self) -> None:
        if self.is_owner():
            self.upload()


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
