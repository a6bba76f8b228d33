"""What every task shares: training and evaluating from files."""

import dataclasses
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, cast

from flax import nnx

from jaxmp.checkpoint.folder import disk_errors
from jaxmp.checkpoint.inputs import check_apart_from_model
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.data.examples import Examples, digest
from jaxmp.data.files import replace_file
from jaxmp.data.hub import Source
from jaxmp.data.sources import DataSources, as_paths, names_of
from jaxmp.data.splits import files_in_use, find_split
from jaxmp.errors import JaxmpError, switch, unknown, whole_number
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.nn.adapters import adapters_of
from jaxmp.nn.provenance import provenance_of, sources_of
from jaxmp.nn.setup import placement_of
from jaxmp.paths import check_apart, local_path
from jaxmp.sharding.hosts import Hosts
from jaxmp.stores.mirror import is_mirror, place
from jaxmp.tasks.batching import one_epoch
from jaxmp.tasks.preview import Preview
from jaxmp.tasks.reading import Reading as Reading
from jaxmp.tasks.reading import need_tokenizer as need_tokenizer
from jaxmp.training.batch import check_microbatch_count
from jaxmp.training.frozen import Modules
from jaxmp.training.logs import finite
from jaxmp.training.loss import lm_loss, reads_arrangement
from jaxmp.training.run import PREDICTIONS, check_spares_data, claim
from jaxmp.training.trainer import Trainer
from jaxmp.types import Batch


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    predictions: Sequence[Mapping[str, object]] = field(default_factory=list)  # one for each example


@dataclass(frozen=True, kw_only=True)
class Task:
    """A job's examples, loss and metrics. Its fields are its options, here and on the command line.

    A subclass implements `check`, `read`, `score` and `longest_example`. The other hooks have defaults.
    """

    name: ClassVar[str]
    # Each metric has `min` or `max`, for its best value. By default, the first one picks the best checkpoint.
    metrics: ClassVar[Mapping[str, Callable[..., object]]]
    predicts: ClassVar[bool] = True  # whether its `Scores` have predictions

    def train(
        self,
        model: nnx.Module,
        data: DataSources,
        *,
        eval_data: DataSources | None = None,
        max_eval_examples: int | None = None,
        out: Source | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Train `model` in place, and return what `Trainer.fit` does. `options` are the `Trainer`'s.

        `data` is a file, a folder, a Hub name, a `datasets.Dataset` or a list of records, or a list of these.
        A folder's train.* is trained on, and its val.* or dev.* evaluated.
        The predictions of each evaluation go to predictions/STEP.jsonl in `out`.
        """
        checked = _checked(model)
        folder = None if out is None else place(out)
        options["record"] = {"task": self.name, "data": names_of(data), **options.get("record", {})}
        with ExitStack() as files:
            sources = files.enter_context(as_paths(data))
            eval_sources = [] if eval_data is None else files.enter_context(as_paths(eval_data))
            return self._train(checked, sources, eval_sources, max_eval_examples, folder, options)

    def _train(
        self,
        model: Model,
        sources: list[Path],
        eval_sources: list[Path],
        max_eval_examples: int | None,
        folder: Path | None,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        self.adapt(model, sources, options.get("seed", 0))
        options["trainable"] = self.with_own_layers(options.get("trainable"))
        has_stored_base = bool(provenance_of(model).origin and adapters_of(model))
        options.setdefault("adapter_only", folder is not None and has_stored_base)
        options["record"] |= dataclasses.asdict(self)
        if folder is not None:
            check_spares_data(folder, sources + eval_sources)

        with _reading(model, folder) as reading:
            examples = self.read(sources, "train", reading)
            held_out = self.read(eval_sources, "val", reading) if eval_sources else self.read_held_out(sources, reading)
            evaluation = None
            if held_out is not None:
                evaluation = _Evaluation(self, held_out, max_eval_examples, folder)
                best = self.deciding(options.pop("best", None))
                options = {"evaluate": evaluation, "best": best, "maximize": self.metrics[best] is max, **options}
            elif max_eval_examples is not None or ("best" in options and "evaluate" not in options):
                raise JaxmpError("max_eval_examples and best need something to evaluate: give eval_data (--eval-data).")
            if "frozen" not in options:
                options["frozen"] = self.frozen_in_training(model, options["trainable"], folder)
            trainer = Trainer(model, examples, out=folder, loss_fn=self.loss, **options)
            if evaluation is not None:
                evaluation.trainer = trainer
            return self.summary(trainer.fit())

    def evaluate(
        self,
        model: nnx.Module,
        data: DataSources,
        *,
        split: str = "val",
        batch_size: int = 8,
        max_examples: int | None = None,
        predictions: Source | None = None,
    ) -> dict[str, float]:
        """The metrics on `data`, or if it is a folder, on its `split`. `predictions` is a file to write."""
        if predictions is not None and not self.predicts:
            raise JaxmpError(f"The {self.name} task makes no predictions to write. Leave that option out.")
        model = _checked(model)
        with as_paths(data) as sources, _reading(model, None) as reading:
            if predictions is not None:
                check_output_file(local_path(predictions), model, files_in_use(sources, split))
            examples = _first(self.read(sources, self.evaluated(split), reading), max_examples)
            others = self.frozen_in_evaluation(model)
            scores = self.score(model, examples, whole_number("batch_size", batch_size), **others)
        if predictions is not None:
            _write_rows(local_path(predictions), scores.predictions, model)
        return {**scores.metrics, "examples": examples.count()}

    def batches(
        self,
        model: nnx.Module,
        data: DataSources,
        *,
        batch_size: int = 8,
        seed: int | None = None,
        pack: bool = False,
        microbatches: int = 1,
        split: str = "train",
    ) -> Iterator[Batch]:
        """One epoch of the batches that the task trains on, for a loop of your own. They have only a few shapes.

        `data` is as for `train`, or a list of records or of conversations. With a `seed`, the examples are shuffled.
        With `pack`, `lm_loss` and `token_log_probs` skip the padding. That reorders a batch's rows, and lays them out
        for the model's mesh and the step's `microbatches`.

        >>> for batch in jaxmp.tasks.Seq2Seq().batches(model, conversations, batch_size=16, seed=0):
        ...     step(batch)
        """
        model = _checked(model)
        check_microbatch_count(whole_number("batch_size", batch_size), whole_number("microbatches", microbatches))
        seed = None if seed is None else whole_number("seed", seed, least=0)
        with as_paths(data) as sources, _reading(model, None) as reading:
            examples = self.read(sources, split, reading)
            yield from one_epoch(model, examples, batch_size, seed, switch("pack", pack), microbatches)

    def check_training(self, data: DataSources, eval_data: DataSources | None, best: str | None) -> None:
        """Raise on what is wrong with a run's files, as far as that can be seen without the model."""
        self.deciding(best)
        with as_paths(data) as sources, as_paths(data if eval_data is None else eval_data) as eval_sources:
            splits = {"train": sources}
            if eval_data is not None or _has_validation(sources):
                splits["val"] = eval_sources
            self.check(splits)

    def dry_run(self, model: Model, data: DataSources) -> Preview:
        """What training would read. `model` needs only its config and its tokenizer."""
        with as_paths(data) as sources, _reading(model, None) as reading:
            return self.preview(model, sources, reading)

    def deciding(self, best: str | None) -> str:
        """The metric that picks the best checkpoint, given the user's choice."""
        name = (best or next(iter(self.metrics))).removeprefix("eval_")
        if name not in self.metrics:
            raise unknown(f"metric of {self.name}:", name, self.metrics)
        return name

    def identity(self) -> list[object]:
        """What a resumed run compares. Options at their defaults are left out, so a later release may add one."""
        changed = {}
        for option in dataclasses.fields(self):
            if getattr(self, option.name) != option.default:
                changed[option.name] = getattr(self, option.name)
        return [self.name, changed]

    # The hooks, in the order in which a command calls them.

    def check(self, splits: Mapping[str, list[Path]]) -> None:
        """Raise on what is wrong with the files of each split. This runs before the model is loaded."""
        raise NotImplementedError

    def needed_of(self, found: Checkpoint) -> Checkpoint:
        """The part of a checkpoint that is worth loading."""
        return found

    def longest_example(self, config: Config) -> tuple[int, int]:
        """For planning: the tokens of an example, and for an encoder-decoder, those of its decoder."""
        raise NotImplementedError

    def planned(self, config: Config, batch: Batch, *, has_adapters: bool) -> dict[str, object]:
        """For planning: the fields of a `Workload`, from a `batch` of `lm_loss` with rows of the longest example."""
        return {"batch": batch}

    def adapt(self, model: Model, sources: list[Path], seed: int) -> None:
        """Give `model` what it lacks for training, such as a head."""

    def with_own_layers(self, trainable: object) -> object:
        """The user's choice of weights to train, together with any that `adapt` added."""
        return trainable

    def evaluated(self, split: str) -> str:
        """The split that `evaluate` reads when asked for this one."""
        return split

    def read(self, sources: list[Path], split: str, reading: Reading) -> Examples:
        """The examples of a split, for `reading.model`."""
        raise NotImplementedError

    def preview(self, model: Model, sources: list[Path], reading: Reading) -> Preview:
        """The first training example, and counts of what reading loses. `model` has no weights."""
        raise JaxmpError(f"The {self.name} task has no tokens to show. Leave out --dry-run.")

    def read_held_out(self, sources: list[Path], reading: Reading) -> Examples | None:
        """The examples to evaluate on that come with the training data, if any do."""
        return self.read(sources, "val", reading) if _has_validation(sources) else None

    def frozen_in_training(self, model: Model, trainable: object, run: Path | None) -> Modules:
        """Further models, which `loss` and `score` take as keywords."""
        return {}

    def frozen_in_evaluation(self, model: Model) -> Modules:
        """The same for `evaluate`, where `model` has been trained."""
        return {}

    @reads_arrangement
    def loss(self, model: Model, batch: Batch) -> tuple[object, ...]:
        """The summed loss of a batch and its weight, as `train_step` takes them."""
        return lm_loss(model, batch)

    def score(self, model: Model, examples: Any, batch_size: int) -> Scores:
        """Evaluate on `examples`, which are those that `read` made, or their `first`."""
        raise NotImplementedError

    def summary(self, result: dict[str, Any]) -> dict[str, Any]:
        """What `train` returns, given what `Trainer.fit` did."""
        return result


@dataclass
class _Evaluation:
    """The `evaluate` of a task's Trainer."""

    task: Task
    examples: Examples
    max_examples: int | None
    run: Path | None
    trainer: Trainer = field(init=False)  # which needs this evaluation in order to be built

    def __call__(self, model: Model) -> dict[str, float]:
        examples = _first(self.examples, self.max_examples)
        scores = self.task.score(model, examples, self.trainer.eval_batch_size, **self.trainer.step.others.modules)
        if self.run is not None and scores.predictions:
            _write_rows(self.run / PREDICTIONS / f"{self.trainer.step.count}.jsonl", scores.predictions, model)
        return scores.metrics

    def fingerprint(self) -> str:
        """A resumed run compares new scores with its earlier ones only if this is unchanged."""
        return digest(self.examples.fingerprint(), self.max_examples, self.task.identity())


def check_output_file(path: Path, model: nnx.Module, data: Sequence[Path]) -> None:
    """Raise before the work is done, if its result may not be written to `path`."""
    check_apart(path, data, "the data")
    check_apart_from_model(path, sources_of(model).paths, "a file of the model")
    if path.is_dir():
        raise JaxmpError(f"{path} is a folder. Name a file to write.")


def check_length(model: Model, length: int, least: int = 1) -> None:
    whole_number("seq_length", length, least)
    if model.position_limit and length > model.position_limit:
        raise JaxmpError(f"seq_length is {length}, but the model has {model.position_limit} positions. Lower it.")


def _has_validation(sources: list[Path]) -> bool:
    return all(source.is_dir() and find_split(source, "val") for source in sources)


def _checked(model: nnx.Module) -> Model:
    if not hasattr(model, "config"):
        raise JaxmpError(f"A task takes a model from jaxmp.load or jaxmp.models, not {type(model).__name__}.")
    return cast(Model, model)


@contextmanager
def _reading(model: Model, run: Path | None) -> Iterator[Reading]:
    """Without a local run's folder, the processes share no cache, and each has a temporary one."""
    if run is not None:
        hosts = Hosts(placement_of(model).mesh)
        hosts.on_first(lambda: claim(run))
        if not is_mirror(run):
            yield Reading(model, run / "cache", hosts)
            return
    with tempfile.TemporaryDirectory(prefix="jaxmp-") as cache:
        yield Reading(model, Path(cache), Hosts())


def _first(examples: Examples, most: int | None) -> Examples:
    return examples if most is None else examples.first(whole_number("The most examples to evaluate", most))


def _write_rows(path: Path, rows: Sequence[Mapping[str, object]], model: Model) -> None:
    def write() -> None:
        with disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            lines = [json.dumps(finite(row), ensure_ascii=False, default=str) + "\n" for row in rows]
            replace_file(path, "".join(lines).encode(errors="backslashreplace"))

    Hosts(placement_of(model).mesh).on_first(write)
