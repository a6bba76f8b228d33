"""`jaxmp selftest`."""

import sys
from dataclasses import dataclass
from functools import partial

import click

from jaxmp.cli.common import GENERAL, Command, json_option
from jaxmp.cli.devices import offer_cpu_devices
from jaxmp.cli.flags import flags
from jaxmp.cli.output import show
from jaxmp.selftest import PARTS


@dataclass(frozen=True, kw_only=True)
class SelftestJob:
    only: tuple[str, ...] = GENERAL.flag((), "Run this part alone. It may be repeated.", choices=PARTS)


@click.command(cls=Command)
@flags("job", SelftestJob)
@json_option
def selftest(job: SelftestJob, as_json: bool) -> None:
    """Check attention, meshes and resuming on this machine's devices, and time them.

    It takes a few minutes and downloads nothing. The exit status is 1 if a check fails.
    """
    offer_cpu_devices(1)  # adds none, but gives those that the user asked for enough threads

    import jax

    from jaxmp.selftest.run import run_selftest

    report = run_selftest(jax.local_devices(), job.only or PARTS, partial(click.echo, err=True))
    show(report, as_json)
    sys.exit(0 if report.ok else 1)
