"""`jaxmp eval`."""

from dataclasses import dataclass

import click

from jaxmp.cli.common import Command, json_option
from jaxmp.cli.devices import open_mesh
from jaxmp.cli.flags import flags
from jaxmp.cli.glm_flags import GlmOptions
from jaxmp.cli.hosts import HostOptions, join_hosts
from jaxmp.cli.model import LayoutOptions, SourceOptions
from jaxmp.cli.opening import open_task_and_model
from jaxmp.cli.output import report, status
from jaxmp.cli.settings import check_spares_settings, settings_argument
from jaxmp.cli.tasks import TaskName, task_options
from jaxmp.options.flag import JOB, REQUIRED


@dataclass(frozen=True, kw_only=True)
class EvalJob:
    data: tuple[str, ...] = JOB.flag(
        REQUIRED, "A file, a folder or a Hub data set. May be repeated.", aliases=["--data-dir"], metavar="PATH"
    )
    task: str | None = JOB.flag(None, kind=TaskName(), shown_default="the one that the model was trained on")
    split: str = JOB.flag("val", "Which files of a folder: train, val (or dev) or test.", metavar="NAME")
    batch_size: int = JOB.flag(8, aliases=["--eval-batch-size"])
    max_examples: int | None = JOB.flag(None, "Evaluate only the first ones.", aliases=["--max-eval-examples"])
    predictions: str | None = JOB.flag(None, "Write a JSON line for each example.", metavar="FILE")


@click.command("eval", cls=Command)
@settings_argument
@flags("job", EvalJob)
@flags("source", SourceOptions)
@flags("layout", LayoutOptions)
@task_options
@flags("hosts", HostOptions)
@flags("glm", GlmOptions)
@json_option
def evaluate(
    job: EvalJob,
    source: SourceOptions,
    layout: LayoutOptions,
    hosts: HostOptions,
    glm: GlmOptions,
    as_json: bool,
    **task_flags: object,
) -> None:
    """Score a model on a task. A model from `jaxmp train` brings the task's options that it was trained with."""
    glm.check()
    name = None if job.task is None else glm.task_name(job.task)
    task_flags = glm.apply_to_task(job.task, task_flags)
    source = glm.apply_to_source(source)
    layout = glm.apply_to_layout(layout)
    if job.predictions is not None:
        check_spares_settings(job.predictions)

    mesh = open_mesh(layout.mesh or "data=-1", join_hosts(hosts))
    task, model = open_task_and_model(name, task_flags, source, layout, mesh, job.split, job.data)
    status("Evaluating; the first time, this compiles")
    scores = task.evaluate(
        model,
        job.data,
        split=job.split,
        batch_size=job.batch_size,
        max_examples=job.max_examples,
        predictions=job.predictions,
    )
    report(scores, as_json)
