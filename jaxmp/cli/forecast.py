"""`jaxmp forecast`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import click

from jaxmp.cli.common import Command, json_option
from jaxmp.cli.devices import open_mesh
from jaxmp.cli.flags import flags, given_flags
from jaxmp.cli.model import LayoutOptions, SourceOptions
from jaxmp.cli.opening import open_task_and_model
from jaxmp.cli.output import print_json
from jaxmp.errors import JaxmpError
from jaxmp.options.flag import JOB, REQUIRED
from jaxmp.paths import check_apart, local_path
from jaxmp.tasks.forecast.options import ForecastOptions


@dataclass(frozen=True, kw_only=True)
class ForecastJob:
    data: str = JOB.flag(REQUIRED, "The history. The forecast follows its last row.", metavar="CSV")
    out: str | None = JOB.flag(None, "Write the forecast here.", metavar="CSV", shown_default="standard output")
    plot: str | None = JOB.flag(None, "Draw it too, as .png, .svg or .pdf. This needs Matplotlib.", metavar="FILE")

    @property
    def outputs(self) -> list[Path]:
        return [local_path(name) for name in (self.out, self.plot) if name is not None]


@click.command(cls=Command, short_help="Forecast what follows a CSV file.")
@flags("job", ForecastJob)
@json_option
@flags("source", SourceOptions)
@flags("layout", LayoutOptions)
@given_flags("task_options", ForecastOptions)
def forecast(
    job: ForecastJob, source: SourceOptions, layout: LayoutOptions, task_options: Mapping[str, object], as_json: bool
) -> None:
    """Forecast what follows a CSV file, in its own units, with a model from `jaxmp train --task forecast`."""
    from jaxmp.data.files import replace_file
    from jaxmp.tasks.base import check_output_file
    from jaxmp.tasks.forecast.plot import NEEDS_MATPLOTLIB, can_plot, picture_format
    from jaxmp.tasks.forecast.task import Forecast

    _check_outputs(job, task_options.get("time_llm_weights"))
    if job.plot is not None and can_plot():
        picture_format(local_path(job.plot))  # a wrong suffix fails before the model is loaded
    mesh = open_mesh(layout.mesh)
    task, model = open_task_and_model(Forecast.name, task_options, source, layout, mesh, "history", [job.data])
    assert isinstance(task, Forecast)
    for path in job.outputs:
        check_output_file(path, model, [local_path(job.data)])

    prediction = task.predict(model, job.data)
    if job.out is not None:
        replace_file(local_path(job.out), prediction.to_csv().encode())
    if job.plot is not None:
        if can_plot():
            prediction.plot(job.plot)
        else:
            click.echo(f"{job.plot} was not written. {NEEDS_MATPLOTLIB}", err=True)
    if as_json:
        print_json({"forecast": prediction.rows()})
    elif job.out is None:
        click.echo(prediction.to_csv(), nl=False)


def _check_outputs(job: ForecastJob, time_llm_weights: object) -> None:
    """Raise if an output would replace the other one, or a file that the flags name as an input."""
    if len({path.resolve() for path in job.outputs}) < len(job.outputs):
        raise JaxmpError(f"--out and --plot both name {job.out}. Choose a file for each.")
    for path in job.outputs:
        check_apart(path, [local_path(job.data)], "the history")
        if time_llm_weights:
            check_apart(path, [local_path(str(time_llm_weights))], "the forecaster's weights")
