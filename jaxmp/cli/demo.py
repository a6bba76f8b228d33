"""`jaxmp demo`."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jaxmp.cli.common import GENERAL, Command, json_option
from jaxmp.cli.devices import describe_mesh, offer_cpu_devices, open_mesh
from jaxmp.cli.flags import flags
from jaxmp.cli.model import MESH_METAVAR, POSITIVE
from jaxmp.cli.output import print_json

if TYPE_CHECKING:
    from jax.sharding import Mesh

_CPU_DEVICES = 4


@dataclass(frozen=True, kw_only=True)
class DemoJob:
    offline: bool = GENERAL.flag(False, "Use a tiny GLM with random weights, and download nothing.")
    mesh: str | None = GENERAL.flag(
        None, metavar=MESH_METAVAR, shown_default=f"the GPUs if there are several, else {_CPU_DEVICES} CPU devices"
    )
    steps: int | None = GENERAL.flag(None, "Fine-tuning steps.", kind=POSITIVE, shown_default="12, or 120 offline")


@click.command(cls=Command, short_help="Convert, fine-tune and run a small model.")
@flags("job", DemoJob)
@json_option
def demo(job: DemoJob, as_json: bool) -> None:
    """Convert SmolLM2-135M-Instruct, fine-tune it on a mesh beside one device, and generate."""
    started = time.perf_counter()

    from jaxmp.tasks.demo import run_demo

    mesh = open_mesh(job.mesh) if job.mesh else _default_mesh()
    say = partial(click.echo, err=as_json)
    say(describe_mesh(mesh))
    with tempfile.TemporaryDirectory(prefix="jaxmp-demo-") as folder:
        result = run_demo(Path(folder), mesh, offline=job.offline, steps=job.steps, say=say)
    seconds = round(time.perf_counter() - started, 1)
    say(f"Done in {seconds:.0f} s")
    if as_json:
        print_json({"platform": mesh.devices.flat[0].platform, "mesh": dict(mesh.shape), **result, "seconds": seconds})


def _default_mesh() -> "Mesh":
    """One GPU could not show a split model, so CPU devices stand in for it."""
    import jax

    from jaxmp.sharding.mesh import make_mesh

    offer_cpu_devices(_CPU_DEVICES)
    devices = jax.devices()
    if len(devices) == 1 or devices[0].platform == "cpu":
        devices = jax.devices("cpu")[:_CPU_DEVICES]
    data = 2 if len(devices) >= 4 else 1
    return make_mesh(data, len(devices) // data, devices=devices)
