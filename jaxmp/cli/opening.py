"""Opening the model that a command's flags describe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from jaxmp.cli.model import LayoutOptions, ReadOptions, SourceOptions
from jaxmp.cli.output import tell
from jaxmp.cli.tasks import TASK_NAMES, make_task
from jaxmp.errors import JaxmpError, warn
from jaxmp.paths import local_path
from jaxmp.stores.mirror import is_store_url

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from jax.typing import DTypeLike

    from jaxmp.converters.checkpoint import Checkpoint
    from jaxmp.converters.resolving import ResolvedSource
    from jaxmp.data.tokenizers.base import Tokenizer
    from jaxmp.models.base import Model
    from jaxmp.models.config import Config
    from jaxmp.nn.setup import Setup
    from jaxmp.tasks.base import Task
    from jaxmp.types import Json


@dataclass(frozen=True)
class Pretrained:
    """A model whose weights are still in their files."""

    checkpoint: "Checkpoint"

    @property
    def config(self) -> "Config":
        return self.checkpoint.config

    def build(self, setup: "Setup", param_dtype: "DTypeLike", quantize: str | None = None) -> "Model":
        from jaxmp.api import build_model
        from jaxmp.dtypes import float_dtype

        return _with_advice(build_model(self.checkpoint, setup, float_dtype(param_dtype), quantize))

    def without_weights(self) -> "Model":
        return Untrained(self.config, 0, self.checkpoint.tokenizer).without_weights()


@dataclass(frozen=True)
class Untrained:
    """A model whose weights are still to be drawn."""

    config: "Config"
    seed: int
    tokenizer: "Tokenizer | None" = None

    def build(self, setup: "Setup", param_dtype: "DTypeLike", quantize: str | None = None) -> "Model":
        from jaxmp.nn.building import create

        if quantize not in (None, "none"):
            raise JaxmpError("--quantize is for trained weights, but this run starts from random ones. Leave it out.")
        model = create(self.config.build, setup, param_dtype, self.seed)
        model.tokenizer = self.tokenizer
        return _with_advice(model)

    def without_weights(self) -> "Model":
        from jaxmp.nn.building import blueprint
        from jaxmp.nn.setup import Setup

        model = blueprint(self.config.build, Setup())
        model.tokenizer = self.tokenizer
        return model


def _with_advice(model: "Model") -> "Model":
    from jaxmp.analysis.sparsity import idle_expert_axis

    for warning in idle_expert_axis(model):
        warn(warning)
    return model


def setup_from(layout: LayoutOptions, mesh: "Mesh", remat: bool | str = False) -> "Setup":
    from jaxmp.nn.setup import make_setup

    return make_setup(
        mesh,
        dtype=layout.dtype,
        fsdp=bool(layout.fsdp),
        sequence_parallel=bool(layout.sequence_parallel),
        attention=layout.attention or "auto",
        remat=remat,
    )


def resolve(name: str, options: ReadOptions) -> "ResolvedSource":
    from jaxmp.converters.resolving import resolve_source

    return resolve_source(
        name,
        config=options.config_fields(),
        tokenizer=options.tokenizer,
        tokenizer_family=options.tokenizer_family,
        chat_template=options.chat_template,
        tag=options.tag,
        adapter=options.adapter,
        revision=options.revision,
        subfolder=options.subfolder,
    )


@dataclass(frozen=True)
class ModelSource:
    """What --model names. It is resolved once, and only when needed, so that mistakes fail before a download."""

    options: SourceOptions

    @cached_property
    def _resolved(self) -> "ResolvedSource":
        return resolve(self.options.model, self.options)

    @cached_property
    def is_only_a_shape(self) -> bool:
        """Whether it is a preset or a config file, without weights."""
        from jaxmp.converters.fresh import names_no_weights

        return names_no_weights(self.options.model)

    def has_adapter(self) -> bool:
        if self.is_only_a_shape:
            return False
        return self._resolved.adapter is not None or "adapters" in (self._resolved.base.manifest or {})

    def stored_options(self) -> dict[str, "Json"]:
        """The options of the run that trained --adapter or else --model, unless that is on the Hub."""
        options = dict(self._manifest_of_trained().get("options", {}))
        if self.stored_prompt_format() == "chat":  # its data may have decided that
            options["chat"] = True
        return options

    def stored_prompt_format(self) -> str | None:
        """How that run turned text into prompts. Runs of release 0.1.0 do not say."""
        return self._manifest_of_trained().get("prompt_format")

    def _manifest_of_trained(self) -> Mapping[str, "Json"]:
        name = self.options.adapter or self.options.model
        if not is_store_url(name) and not local_path(name).is_dir():
            return {}
        trained = self._resolved.adapter or self._resolved.base
        return trained.manifest or {}

    def open(self) -> "Checkpoint":
        from jaxmp.converters.source import open_resolved

        if self.is_only_a_shape:
            raise JaxmpError(
                f"{self.options.model} gives a model's shape, but no weights. Give a checkpoint's folder or a Hub name "
                "(owner/model); or to train from random weights, add --from-scratch."
            )
        return open_resolved(self._resolved)


def open_for_training(source: ModelSource, task: "Task", *, from_scratch: bool, seed: int) -> Pretrained | Untrained:
    """A pre-training task starts from random weights without --from-scratch too, if --model has no weights."""
    from jaxmp.converters.fresh import fresh_model
    from jaxmp.data.tokenizers.reading import with_chat_template
    from jaxmp.tasks.pretraining import Pretraining

    untrained = from_scratch or (isinstance(task, Pretraining) and source.is_only_a_shape)
    if not untrained:
        return Pretrained(task.needed_of(source.open()))
    options = source.options
    if options.tag or options.adapter or options.revision or options.subfolder:
        raise JaxmpError(
            "--tag and --adapter choose weights, as do --revision and --subfolder, but this run starts from random "
            "ones. Leave them out."
        )
    config, tokenizer = fresh_model(options.model, options.config_fields(), options.tokenizer, options.tokenizer_family)
    if options.chat_template is not None:
        tokenizer = with_chat_template(tokenizer, options.chat_template)
    tell(f"The model has the shape of {options.model}, and random weights.")
    return Untrained(config, seed, tokenizer)


def open_task_and_model(
    name: str | None,
    task_options: Mapping[str, object],
    source: SourceOptions,
    layout: LayoutOptions,
    mesh: "Mesh",
    split: str,
    data: Sequence[str],
) -> tuple["Task", "Model"]:
    """For a command that trains nothing. The task's `name` and options default to those that trained the model."""
    from jaxmp.data.sources import names_of, path_of
    from jaxmp.dtypes import stored_dtype

    model_source = ModelSource(source)
    stored = model_source.stored_options()
    name = name or stored.get("task")
    if name is None or name not in TASK_NAMES:
        raise JaxmpError(f"Say which task to evaluate, with --task: {', '.join(TASK_NAMES)}.")
    paths = [path_of(source) for source in data]
    trained_on = [Path(file).name for file in stored.get("data", ())]
    if trained_on != [Path(file).name for file in names_of(data)]:
        stored.pop("holdout", None)  # it was a share of another corpus
    task = make_task(name, task_options, stored if stored.get("task") == name else None)
    task.check({split: paths})

    pretrained = Pretrained(task.needed_of(model_source.open()))
    setup = setup_from(layout, mesh)
    param_dtype = stored_dtype(layout.param_dtype, setup.execution.dtype, frozen=True)
    return task, pretrained.build(setup, param_dtype, layout.quantize)
