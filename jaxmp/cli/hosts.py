"""The flags for a job of several processes."""

import os
import sys
from dataclasses import asdict

from jaxmp.launchers import HostOptions as HostOptions
from jaxmp.launchers import join_hosts as join
from jaxmp.launchers import read_launch as read_launch


def join_hosts(options: HostOptions) -> int:
    """Join the other processes, if there are any, and return how many there are in all."""
    if read_launch(os.environ, options) is None:
        return 1
    # The libraries behind collectives print to standard output, which would spoil --json.
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding)  # noqa: SIM115 (for the life of the process)
    os.dup2(2, 1)
    return join(**asdict(options))
