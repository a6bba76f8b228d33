"""SIGTERM, SIGHUP and Ctrl-C, deferred until every process is between two batches."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from jaxmp.endings import ending_signals
from jaxmp.sharding.hosts import Hosts

# Signals belong to the whole process. An evaluation, however deep in a task's code, must see them too.
_received: list[int] = []


class Signalled(BaseException):
    """Raised in every process at the same batch."""

    def __init__(self, number: int) -> None:
        self.number = number

    def obey(self) -> NoReturn:
        """End as the signal would have."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        sys.exit(128 + self.number)


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Note signals for `stop_if_signalled`, in place of their usual effect.

    A second Ctrl-C interrupts at once. A second SIGTERM does not, since launchers repeat it.
    """

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)

    may_handle_signals = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, *ending_signals()) if may_handle_signals else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def stop_if_signalled[T](hosts: Hosts, work: Callable[[], T]) -> T:
    """This process's `work()`. It raises in every process if it failed in one, or if one got a signal."""
    results = []

    def report() -> int:
        results.append(work())
        return int(_received[0]) if _received else 0

    number = max(hosts.together(report))
    if number:
        raise Signalled(number)
    return results[0]
