"""`jaxmp train`."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import click

from jaxmp.cli.auto_mesh import choose_options
from jaxmp.cli.common import Command, json_option
from jaxmp.cli.devices import describe_mesh, mesh_flag, open_mesh
from jaxmp.cli.flags import as_keywords, flag_values, flags
from jaxmp.cli.glm_flags import GlmOptions
from jaxmp.cli.hosts import HostOptions, join_hosts
from jaxmp.cli.model import MODEL, AdapterOptions, LayoutOptions, MemoryOptions, SourceOptions
from jaxmp.cli.opening import ModelSource, open_for_training, setup_from
from jaxmp.cli.output import report, tell
from jaxmp.cli.settings import settings_argument
from jaxmp.cli.tasks import TaskName, make_task, task_options
from jaxmp.errors import JaxmpError
from jaxmp.options.flag import JOB, REQUIRED
from jaxmp.options.training import EVALUATION, OptimizerOptions, TrainerOptions

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxmp.models.base import Model
    from jaxmp.types import Json


@dataclass(frozen=True, kw_only=True)
class TrainJob:
    task: str = JOB.flag(
        REQUIRED,
        "lm: running text. seq2seq: pairs of texts, or chats. classify: labelled texts. infill, span: GLM's and "
        "T5's pre-training. forecast: time series. dpo: chosen and rejected answers.",
        kind=TaskName(),
    )
    data: tuple[str, ...] = JOB.flag(
        REQUIRED, "A file, a folder or a Hub data set. May be repeated.", aliases=["--data-dir"], metavar="PATH"
    )
    out: str = JOB.flag(REQUIRED, "The run's folder. The same command resumes it.", aliases=["--save"], metavar="DIR")
    from_scratch: bool = MODEL.flag(False, "Start from random weights. SOURCE may be a preset or a config.")
    eval_data: tuple[str, ...] = EVALUATION.flag(
        (), metavar="PATH", shown_default="val.* or dev.* in the folder --data"
    )
    max_eval_examples: int | None = EVALUATION.flag(None, "Evaluate only the first ones.")
    best: str | None = EVALUATION.flag(
        None, "What decides the best checkpoint.", metavar="METRIC", shown_default="by task"
    )


@dataclass(frozen=True, kw_only=True)
class Run:
    """The groups of options that a run records in its options.toml. The task records its own."""

    job: TrainJob
    trainer: TrainerOptions
    source: SourceOptions
    layout: LayoutOptions
    memory: MemoryOptions
    adapters: AdapterOptions
    optimizer: OptimizerOptions

    def record(self) -> dict[str, object]:
        record: dict[str, object] = {}
        for group in (self.job, self.trainer, self.source, self.layout, self.memory, self.adapters, self.optimizer):
            record |= flag_values(group)
        return record


def _needing_no_folder(context: click.Context, parameter: click.Parameter, dry_run: bool) -> bool:
    """A dry run writes nothing, so --out may be left out."""
    if dry_run:
        context.default_map = {"out": "unused", **(context.default_map or {})}
    return dry_run


@click.command(cls=Command)
@settings_argument
@flags("job", TrainJob)
@flags("trainer", TrainerOptions)
@flags("source", SourceOptions)
@flags("layout", LayoutOptions)
@flags("memory", MemoryOptions)
@flags("adapters", AdapterOptions)
@flags("optimizer", OptimizerOptions)
@task_options
@flags("hosts", HostOptions)
@flags("glm", GlmOptions)
@click.option(
    "--dry-run",
    is_flag=True,
    is_eager=True,
    callback=_needing_no_folder,
    help="Show the first example and what reading loses. Train and write nothing.",
)
@click.option("--quiet", is_flag=True, help="Show no progress.")
@json_option
def train(
    job: TrainJob,
    trainer: TrainerOptions,
    source: SourceOptions,
    layout: LayoutOptions,
    memory: MemoryOptions,
    adapters: AdapterOptions,
    optimizer: OptimizerOptions,
    hosts: HostOptions,
    glm: GlmOptions,
    dry_run: bool,
    quiet: bool,
    as_json: bool,
    **task_flags: object,
) -> None:
    """Train a model on a task. Options can also come from a TOML file, such as the options.toml of a run.

    \b
    jaxmp train --task lm --model gpt2 --data corpus.txt --steps 100 --out run/
    jaxmp train run/options.toml --steps 200 --mesh data=2,model=2
    """
    glm.check()
    run = Run(
        job=replace(job, task=glm.task_name(job.task), out=glm.folder_in(job.out)),
        trainer=glm.apply_to_trainer(_with_one_length(trainer)),
        source=glm.apply_to_source(source),
        layout=glm.apply_to_layout(layout),
        memory=glm.apply_to_memory(memory),
        adapters=adapters,
        optimizer=optimizer,
    )
    task_flags = glm.apply_to_task(job.task, task_flags)
    if dry_run:
        _dry_run(run, task_flags, as_json)
        return
    processes = join_hosts(hosts)
    with contextlib.redirect_stdout(sys.stderr):  # a tracker's client prints, and would spoil --json
        result = _train(run, task_flags, processes, quiet)
    report(_summary(result, run.job.out, as_json), as_json)


def _with_one_length(trainer: TrainerOptions) -> TrainerOptions:
    """--steps on the command line replaces the epochs of an options file, and --epochs its steps."""
    if _is_on_command_line("steps") and not _is_on_command_line("epochs"):
        return replace(trainer, epochs=None)
    if _is_on_command_line("epochs") and not _is_on_command_line("steps"):
        return replace(trainer, steps=None)
    return trainer


def _is_on_command_line(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) == click.core.ParameterSource.COMMANDLINE


def _dry_run(run: Run, task_flags: Mapping[str, object], as_json: bool) -> None:
    from jaxmp.tasks.preview import TRAINED_FROM, TRAINED_TO

    task = make_task(run.job.task, task_flags)
    task.check_training(run.job.data, run.job.eval_data or None, run.job.best)
    unbuilt = open_for_training(ModelSource(run.source), task, from_scratch=run.job.from_scratch, seed=0)
    preview = task.dry_run(unbuilt.without_weights(), run.job.data)
    if as_json:
        report({"first_example": preview.first_example, **preview.counts}, as_json)
        return
    click.echo(f"The first example, with the trained tokens between {TRAINED_FROM} and {TRAINED_TO}:\n")
    click.echo(f"{preview.first_example}\n")
    report(preview.counts, as_json)


def _train(run: Run, task_flags: Mapping[str, object], processes: int, quiet: bool) -> Mapping[str, object]:
    auto = run.layout.mesh == "auto"
    sizes = "data=-1" if auto or not run.layout.mesh else run.layout.mesh
    # The planner compiles without autotuning, and such programs must not get into the compilation cache.
    mesh = open_mesh(sizes, processes, cache=not auto)

    from jaxmp.dtypes import stored_dtype
    from jaxmp.sharding.hosts import Hosts
    from jaxmp.training.optimizer import AdamW
    from jaxmp.training.trackers import tracker_names
    from jaxmp.training.trainer import count_steps

    # Whatever can be wrong without the model fails before it is loaded.
    forecasts = run.job.task == "forecast"
    source = ModelSource(run.source)
    stored = source.stored_options() if forecasts else {}  # a forecaster's sizes cannot change
    task = make_task(run.job.task, task_flags, stored)
    tracker_names(run.trainer.report_to)
    optimizer = AdamW(**asdict(run.optimizer))
    count_steps(run.trainer.steps, run.trainer.epochs, 1, run.trainer.batch_size, run.memory.microbatches or 1)
    resumed_options = Hosts(mesh).on_first(lambda: _read_resumed_options(run.job.out))
    if resumed_options is None:  # a run that resumes has read its data already
        Hosts(mesh).on_first(lambda: task.check_training(run.job.data, run.job.eval_data or None, run.job.best))
    run = replace(run, layout=_resolve_auto_dtype(run.layout, mesh, resumed_options, quiet))

    frozen = forecasts or run.adapters.lora_rank is not None or bool(run.adapters.prefix_length)
    trains_a_part = frozen or run.adapters.trainable
    if run.layout.quantize not in (None, "none") and not trains_a_part and not source.has_adapter():
        raise JaxmpError("Quantised weights cannot be trained. Add --lora-rank to train adapters, or drop --quantize.")

    unbuilt = open_for_training(source, task, from_scratch=run.job.from_scratch, seed=run.trainer.seed)
    if auto:
        layout, memory = choose_options(
            unbuilt.config, task, run.trainer.batch_size, run.layout, run.memory, run.adapters, frozen=frozen
        )
        run = replace(run, layout=layout, memory=memory)
        mesh = open_mesh(layout.mesh, offer=False)
    run = replace(run, layout=replace(run.layout, mesh=mesh_flag(mesh)))  # the record holds its real sizes
    if not quiet:
        tell(f"{describe_mesh(mesh)}, in {run.layout.dtype}")

    setup = setup_from(run.layout, mesh, run.memory.remat_setting())
    model = unbuilt.build(
        setup, stored_dtype(run.layout.param_dtype, run.layout.dtype, frozen=frozen), run.layout.quantize
    )
    _add_adapters(model, run.adapters, run.trainer.seed)

    keywords = as_keywords(run.trainer, replace(run.memory, remat=None))  # remat belongs to the model's setup
    keywords["keep"] = run.trainer.keep or None
    if run.job.best:
        keywords["best"] = run.job.best
    return task.train(
        model,
        run.job.data,
        eval_data=run.job.eval_data or None,
        max_eval_examples=run.job.max_eval_examples,
        out=run.job.out,
        optimizer=optimizer,
        trainable=run.adapters.trainable or None,
        progress=not quiet,
        record=run.record(),
        **keywords,
    )


def _read_resumed_options(out: str) -> "Mapping[str, Json] | None":
    """Return the options in the latest checkpoint of the run in `out`, or None if it has no checkpoint."""
    from jaxmp.checkpoint.fetching import fetched
    from jaxmp.checkpoint.manifest import read_manifest
    from jaxmp.checkpoint.runs import saved_steps

    checkpoints = saved_steps(fetched(out))
    return read_manifest(checkpoints[max(checkpoints)]).get("options", {}) if checkpoints else None


def _resolve_auto_dtype(
    layout: LayoutOptions, mesh: "Mesh", resumed_options: "Mapping[str, Json] | None", quiet: bool
) -> LayoutOptions:
    """Replace `--dtype auto` with the dtypes of the run that is resumed, or for a new run, the dtype for `mesh`."""
    from jaxmp.dtypes import is_auto, resolve_dtype

    if not is_auto(layout.dtype):
        return layout
    device_dtype = resolve_dtype(layout.dtype, mesh.devices.flat).name
    if resumed_options is None:
        return replace(layout, dtype=device_dtype)
    dtype = resumed_options.get("dtype", "float32")  # a run from Python records none, and float32 is its default
    if dtype != device_dtype and not quiet:
        tell(f"The run resumes in {dtype}, as it was saved. To change that, give --dtype {device_dtype}.")
    return replace(layout, dtype=dtype, param_dtype=layout.param_dtype or resumed_options.get("param_dtype"))


def _add_adapters(model: "Model", adapters: AdapterOptions, seed: int) -> None:
    from jaxmp.nn.lora import add_lora
    from jaxmp.nn.prefix import add_prefix

    if adapters.lora_rank is not None:
        add_lora(model, adapters.lora_rank, seed=seed, **adapters.lora_keywords())
    if adapters.prefix_length is not None:
        add_prefix(model, adapters.prefix_length, seed=seed)


def _summary(result: Mapping[str, object], out: str, as_json: bool) -> dict[str, object]:
    summary = dict(result)
    if as_json:
        # A script reads the last evaluation under the names that `jaxmp eval` gives it.
        for name, value in result.items():
            if name.startswith("eval_"):
                summary[name.removeprefix("eval_")] = value
    summary["loss"] = result.get("loss")  # the training loss, and not the evaluation's
    summary["out"] = out
    return summary
