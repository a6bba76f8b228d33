"""The signals that ask a process to end."""

import signal
import sys


def ending_signals() -> list[signal.Signals]:
    """SIGTERM; and SIGHUP, which comes when a terminal closes, unless `nohup` has had it ignored."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, signal.SIGHUP]
