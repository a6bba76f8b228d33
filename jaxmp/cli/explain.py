"""`jaxmp explain`."""

from dataclasses import dataclass

import click

from jaxmp.cli.common import Command, json_option
from jaxmp.cli.devices import read_mesh
from jaxmp.cli.flags import flags
from jaxmp.cli.model import (
    AUTO_DTYPE_HELP,
    COMPUTE_DTYPES,
    DEVICES,
    DTYPES,
    MESH_METAVAR,
    AttentionOptions,
    ShapeOptions,
)
from jaxmp.cli.output import show
from jaxmp.errors import JaxmpError
from jaxmp.options.flag import REQUIRED


@dataclass(frozen=True, kw_only=True)
class ExplainJob:
    mesh: str = DEVICES.flag(REQUIRED, "The devices need not be there.", metavar=MESH_METAVAR)
    dtype: str | None = DEVICES.flag(
        None, AUTO_DTYPE_HELP, shown_default="auto, or a 16-bit --param-dtype", choices=COMPUTE_DTYPES
    )
    param_dtype: str = DEVICES.flag("float32", choices=DTYPES)
    fsdp: bool = DEVICES.flag(False)


@click.command(cls=Command, short_help="Show where each parameter would lie on a mesh.")
@flags("shape", ShapeOptions)
@flags("job", ExplainJob)
@flags("kernel", AttentionOptions)
@json_option
def explain(shape: ShapeOptions, job: ExplainJob, kernel: AttentionOptions, as_json: bool) -> None:
    """Show each parameter's axes, placement and bytes on a device, and which attention runs. It reads no weights."""
    sizes = read_mesh(job.mesh)
    if min(sizes) < 1:
        raise JaxmpError(f"Give each axis of the mesh its size, such as data=2,model=4, not {job.mesh!r}.")

    from jaxmp.analysis.explain import explain
    from jaxmp.analysis.options import Options
    from jaxmp.converters.fresh import open_config
    from jaxmp.nn.building import blueprint

    options = Options(
        dtype=job.dtype or ("auto" if job.param_dtype == "float32" else job.param_dtype),
        fsdp=job.fsdp,
        attention=kernel.attention or "auto",
    ).changed(sizes._asdict())
    config, _ = open_config(shape.model, shape.config_fields())
    model = blueprint(config.build, options.setup(), job.param_dtype)
    show(explain(model), as_json)
