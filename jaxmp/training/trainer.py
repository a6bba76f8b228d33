"""`Trainer`: the loop around `train_step`."""

import dataclasses
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax
from flax import nnx

from jaxmp.data.examples import Collate, as_examples
from jaxmp.errors import JaxmpError, memory_hint, real_number, switch, unknown, whole_number
from jaxmp.nn.adapters import adapters_of
from jaxmp.nn.setup import placement_of
from jaxmp.nn.stack import stages_of
from jaxmp.options.training import StepOptions, TrainerOptions
from jaxmp.sharding.schedule import count_passes
from jaxmp.stores.mirror import place
from jaxmp.training.arranging import can_arrange
from jaxmp.training.batch import check_microbatch_count
from jaxmp.training.evaluation import mean_scores
from jaxmp.training.job import Callback, Job
from jaxmp.training.logs import Row
from jaxmp.training.loop import fit
from jaxmp.training.loss import lm_loss
from jaxmp.training.optimizer import AdamW
from jaxmp.training.packer import Packer
from jaxmp.training.result import LossFn
from jaxmp.training.run import plain_values
from jaxmp.training.step import make_step
from jaxmp.training.trackers import tracker_names

# The options that go into options.toml and the checkpoints.
_RECORDED = (
    "steps",
    "epochs",
    "batch_size",
    "eval_interval",
    "patience",
    "save_interval",
    "keep",
    "log_interval",
    "seed",
)


class Trainer:
    """Trains `model` in place on `data`, for `steps` or `epochs` (default: one), once `fit` is called.

    data, eval_data: a dict of arrays with one row an example, or any sequence of examples, which are stacked, or
        given as a list to `collate`.
    out: the folder for checkpoints and logs. If it holds a checkpoint, the run resumes.
    optimizer: a `jaxmp.AdamW`, or any Optax optimiser.
    evaluate: `evaluate(model)` gives further metrics, as a dict. They are logged as "eval_NAME".
    eval_interval: the steps between evaluations. The last step is always evaluated, logged and saved.
    best: the metric whose lowest value (or with `maximize`, highest) marks the checkpoint to keep.
    patience: stop after this many evaluations in a row without a new best.
    keep: how many of the latest checkpoints stay, beside the best. None keeps all.
    adapter_only: leave the frozen weights under an adapter out of the checkpoints.
    profile: trace three steps, for TensorBoard or Perfetto.
    pack: run a task's batches without their padding, wherever that gives the same loss and gradients.
    record: your own settings, to be noted with the Trainer's in the run's options.toml and its checkpoints.
    callbacks: each is called as `fn(row)` with every logged row. If one returns True, the run saves and stops.
    report_to: trackers that get every logged row: "wandb", "mlflow" or "trackio".

    `loss_fn`, `seed` and `step_options` are `train_step`'s. `seed` also decides the order of the data.
    """

    def __init__(
        self,
        model: nnx.Module,
        data: object,
        *,
        out: str | os.PathLike[str] | None = None,
        steps: int | None = None,
        epochs: float | None = None,
        batch_size: int = 8,
        optimizer: AdamW | optax.GradientTransformation | None = None,
        loss_fn: LossFn | None = None,
        collate: Collate | None = None,
        eval_data: object = None,
        evaluate: Callable[[Any], Mapping[str, float]] | None = None,
        eval_interval: int | None = None,
        eval_batch_size: int | None = None,
        best: str = "loss",
        maximize: bool = False,
        patience: int | None = None,
        save_interval: int = 500,
        keep: int | None = 2,
        adapter_only: bool = False,
        log_interval: int = 10,
        progress: bool = True,
        profile: bool = False,
        seed: int = 0,
        pack: bool = True,
        record: Mapping[str, object] | None = None,
        callbacks: Sequence[Callback] = (),
        report_to: str | Sequence[str] = (),
        **step_options: Any,
    ) -> None:
        _check_names(step_options)
        of_step = StepOptions(seed=seed, **step_options)
        options = _checked(
            TrainerOptions(
                steps=steps,
                epochs=epochs,
                batch_size=batch_size,
                seed=seed,
                pack=pack,
                save_interval=save_interval,
                keep=keep,
                log_interval=log_interval,
                profile=profile,
                report_to=tracker_names(report_to),
                eval_interval=eval_interval,
                eval_batch_size=eval_batch_size,
                patience=patience,
                best=best,
                maximize=maximize,
                adapter_only=adapter_only,
                progress=progress,
            )
        )
        examples = as_examples(data, collate)
        steps = count_steps(steps, epochs, len(examples), batch_size, of_step.microbatches)
        if optimizer is None:
            optimizer = AdamW()
        adamw = optimizer if isinstance(optimizer, AdamW) else None
        stages = stages_of(model)
        packer = None
        if options.pack and examples.packs and can_arrange(model, loss_fn or lm_loss):
            packer = Packer(options.batch_size, placement_of(model), of_step.microbatches, stages)

        self._job = Job(
            options=options,
            steps=steps,
            microbatch_size=options.batch_size // count_passes(of_step.microbatches, stages),
            out=None if out is None else place(out),
            data=examples,
            packer=packer,
            adamw=adamw,
            eval_data=None if eval_data is None else as_examples(eval_data, collate, "eval_data"),
            evaluate=None if eval_data is None and evaluate is None else self.evaluate,
            evaluation_fingerprint=getattr(evaluate, "fingerprint", _no_fingerprint),
            callbacks=_checked_callbacks(callbacks),
            record=plain_values({**_settings(options, step_options, adamw), **(record or {})}),
        )
        _check_job(self._job, model)
        self._evaluate = evaluate
        self.eval_batch_size = options.eval_batch_size or self._job.microbatch_size
        self.model = model
        transformation = optimizer if adamw is None else adamw._build_for(placement_of(model), steps)
        self.step = make_step(model, transformation, loss_fn, of_step)
        self.history: list[Row] = []  # the rows of metrics.jsonl

    @memory_hint()
    def fit(self) -> Row:
        """Train to the end. Returns the last logged row, with `best_step`, `best_value` and `stopped_early`.

        SIGTERM, SIGHUP and Ctrl-C save first, and then take their usual effect. A run that diverges raises an error,
        and keeps a checkpoint from before.
        """
        state = fit(self.step, self._job, self.history)
        return {
            **state.last_row,
            "best_step": state.best_step,
            "best_value": state.best_value,
            "stopped_early": self.step.count < self._job.steps,
        }

    def evaluate(self) -> dict[str, float]:
        """`eval_loss` and the loss function's metrics on `eval_data`, and the metrics of `evaluate`."""
        if self._job.evaluate is None:
            raise JaxmpError("There is nothing to evaluate. Give the Trainer eval_data or evaluate.")
        scores = {}
        if self._job.eval_data is not None:
            step = self.step
            scores = mean_scores(
                self.model, self._job.eval_data, step.loss_fn, self.eval_batch_size, step.others.modules
            )
        own = {} if self._evaluate is None else self._evaluate(self.model)
        if not isinstance(own, Mapping):
            raise JaxmpError(f'evaluate must return a dict, such as {{"accuracy": 0.9}}, not {type(own).__name__}.')
        return {_logged_name(name): float(value) for name, value in {**scores, **own}.items()}


def count_steps(steps: int | None, epochs: float | None, examples: int, batch_size: int, microbatches: int) -> int:
    """The length of a run, given as `steps` or as `epochs` of so many `examples`."""
    check_microbatch_count(whole_number("batch_size", batch_size), whole_number("microbatches", microbatches))
    if steps is not None and epochs is not None:
        raise JaxmpError("Give steps or epochs, not both.")
    if steps is not None:
        return whole_number("steps", steps)
    epochs = 1 if epochs is None else real_number("epochs", epochs, 1e-9)
    return math.ceil(round(epochs * examples / batch_size, 9))  # a float's last bit must not add a step


def _logged_name(metric: str) -> str:
    return f"eval_{metric.removeprefix('eval_')}"


def _no_fingerprint() -> None:
    """A user's `evaluate` is taken to stay the same."""


def _settings(options: TrainerOptions, step_options: Mapping[str, object], adamw: AdamW | None) -> dict[str, object]:
    """What a run records of its own options. Of the step's, that is only those that were given."""
    settings = {name: getattr(options, name) for name in _RECORDED}
    settings.update({name: value for name, value in step_options.items() if name != "frozen"})
    if adamw is not None:
        settings.update(dataclasses.asdict(adamw))
    return settings


def _check_names(step_options: Mapping[str, object]) -> None:
    of_step = [field.name for field in dataclasses.fields(StepOptions)]
    for name in step_options:
        if name not in of_step:
            parameters = inspect.signature(Trainer).parameters.values()
            own = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
            remedy = "dtype, fsdp and remat are options of jaxmp.load, and the learning rate of jaxmp.AdamW."
            raise unknown("option of Trainer", name, {*own, *of_step}, remedy)


def _checked(options: TrainerOptions) -> TrainerOptions:
    """`options` with plain numbers, and with `best` as the log names it."""

    def optional(name: str, value: int | None) -> int | None:
        return None if value is None else whole_number(name, value)

    return dataclasses.replace(
        options,
        batch_size=whole_number("batch_size", options.batch_size),
        pack=switch("pack", options.pack),
        save_interval=whole_number("save_interval", options.save_interval),
        keep=optional("keep", options.keep),
        log_interval=whole_number("log_interval", options.log_interval),
        eval_interval=optional("eval_interval", options.eval_interval),
        eval_batch_size=optional("eval_batch_size", options.eval_batch_size),
        patience=optional("patience", options.patience),
        best=_logged_name(options.best),
    )


def _checked_callbacks(callbacks: object) -> tuple[Callback, ...]:
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise JaxmpError(f"callbacks must be a list of functions of a logged row, such as [print], not {callbacks!r}.")
    return tuple(callbacks)


def _check_job(job: Job, model: nnx.Module) -> None:
    """Refuse the options that would have no effect."""
    options = job.options
    if job.evaluate is None and (options.eval_interval or options.patience):
        raise JaxmpError("eval_interval and patience need something to evaluate: give eval_data or evaluate.")
    if options.patience and not options.eval_interval:
        raise JaxmpError("patience counts evaluations, so it needs an eval_interval.")
    if job.out is None and (options.profile or options.adapter_only):
        raise JaxmpError("profile and adapter_only need a folder to write to: give out.")
    if options.adapter_only and not adapters_of(model):
        raise JaxmpError("adapter_only needs a model with adapters. Call jaxmp.add_lora first.")
