"""A run's checkpoints, which a background thread writes and deletes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from jaxmp.checkpoint.folder import remove_checkpoint
from jaxmp.checkpoint.remote import move_checkpoint
from jaxmp.checkpoint.runs import CHECKPOINTS, is_pinned, saved_steps
from jaxmp.imports import import_quietly
from jaxmp.stores import objects
from jaxmp.stores.mirror import is_mirror


class Saver:
    """Does one thing at a time while training goes on. After a failure it does no more."""

    def __init__(self, folder: Path, keep: int | None, is_owner: Callable[[], bool]) -> None:
        self._folder = folder
        self._keep = keep
        self._is_owner = is_owner  # another job may take over a run on a store
        self._thread = ThreadPoolExecutor(1, "jaxmp-save")
        self._last: Future[None] | None = None
        import_quietly("orbax.checkpoint")  # not in the thread, since it swaps the root logger's handlers

    def path(self, step: int) -> Path:
        return self._folder / CHECKPOINTS / str(step)

    def start(self, work: Callable[[], None]) -> None:
        """Queue `work`. Call `wait` before preparing a save, so that the host holds only one copy of the state."""

        def after(previous: Future[None] | None) -> None:
            if previous is not None:
                previous.result()
            work()

        self._last = self._thread.submit(after, self._last)

    def prune(self, best: int | None, known_good: int) -> None:
        """Remove all but the latest `keep`, the `best`, and the newest whose weights are known to be good."""
        keep = self._keep
        if not keep:
            return

        def remove() -> None:
            if not self._is_owner():
                return
            steps = saved_steps(self._folder)
            newest_good = max((step for step in steps if step <= known_good), default=None)
            for step in list(steps)[:-keep]:
                if step not in (best, newest_good) and not is_pinned(steps[step]):
                    remove_checkpoint(steps[step])

        self.start(remove)

    def set_aside(self, after: int) -> int | None:
        """Rename the checkpoints past the step `after`, so that no run resumes from one. Returns the latest left."""
        for step, path in saved_steps(self._folder).items():
            if step > after and not is_pinned(path):
                move = move_checkpoint if is_mirror(path) else Path.rename
                move(path, _unused_name(path.with_name(f"{step}.diverged")))
        return max(saved_steps(self._folder), default=None)

    def check(self) -> None:
        """Raise if the last save has failed."""
        if self._last is not None and self._last.done():
            self._last.result()

    def wait(self) -> None:
        if self._last is not None:
            self._last.result()

    def close(self) -> None:
        self._thread.shutdown()


def _unused_name(path: Path) -> Path:
    """`path`, or if that exists, NAME-2, NAME-3 and so on."""
    candidate = path
    number = 1
    while objects.entries(candidate) if is_mirror(path) else candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
