"""The groups of flags that choose a model, its placement and its use of memory."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import click

from jaxmp.cli.flags import as_keywords
from jaxmp.errors import JaxmpError
from jaxmp.options.flag import REQUIRED, Section
from jaxmp.options.training import RUNNERS

if TYPE_CHECKING:
    from jaxmp.types import Json

MODEL = Section("Model")
DEVICES = Section("Devices and precision")
MEMORY = Section("Memory")
_TRAINED = Section("What is trained (default: all weights)")

DTYPES = ("float32", "bfloat16", "float16")
COMPUTE_DTYPES = ("auto", *DTYPES)
AUTO_DTYPE_HELP = "auto: bfloat16 on Ampere and later GPUs, otherwise float32."
MESH_METAVAR = "AXIS=N,..."
POSITIVE = click.IntRange(1)

_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True, kw_only=True)
class ConfigOptions:
    """Changes to the config that a model's files give."""

    num_heads: int | None = MODEL.flag(
        None, "The head count, which THUDM/GLM files do not store.", aliases=["--num-attention-heads"], kind=POSITIVE
    )
    config: tuple[str, ...] = MODEL.flag(
        (), "Supply or override a config field, such as fix_command_token=true. May be repeated.", metavar="FIELD=VALUE"
    )

    def config_fields(self) -> dict[str, "Json"]:
        """What `load` takes as `config`."""
        fields = dict(_read_config_field(item) for item in self.config)
        if self.num_heads is not None:
            fields["num_heads"] = self.num_heads
        return fields


def _read_config_field(item: str) -> tuple[str, "Json"]:
    """The name and the value in FIELD=VALUE. A value that is not JSON is text."""
    if "=" not in item:
        message = f"--config takes FIELD=VALUE, such as num_heads=8, not {item!r}."
        if item.endswith(".toml"):
            message += f" A file of options needs no flag: jaxmp train {item}"
        raise JaxmpError(message)
    name, text = (part.strip() for part in item.split("=", 1))
    try:
        return name, json.loads(_PYTHON_TO_JSON.get(text, text))
    except ValueError:
        return name, text


@dataclass(frozen=True, kw_only=True)
class ShapeOptions(ConfigOptions):
    """A model whose weights are not needed."""

    model: str = MODEL.flag(REQUIRED, "A preset, a config file, a checkpoint or a Hub name.", metavar="SOURCE")


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ConfigOptions):
    """How to read a checkpoint."""

    tokenizer: str | None = MODEL.flag(
        None, "A tokenizer's file, folder or Hub name, in place of the checkpoint's.", metavar="PATH"
    )
    tokenizer_family: str | None = MODEL.flag(
        None, "Its special tokens, where the files do not show them: chatglm3.", metavar="NAME"
    )
    chat_template: str | None = MODEL.flag(None, "A Jinja chat template, in place of the tokenizer's.", metavar="FILE")
    tag: str | None = MODEL.flag(None, "Which save of a run to read, such as 80000, best or latest.")
    revision: str | None = MODEL.flag(None, "A branch, tag or commit of a Hub model.")
    subfolder: str | None = MODEL.flag(None, "The folder inside SOURCE that holds the model.")
    adapter: str | None = MODEL.flag(None, "A LoRA adapter, ours or PEFT's, to put on the model.", metavar="PATH")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ReadOptions):
    """A checkpoint, and how to read it."""

    model: str = MODEL.flag(
        REQUIRED, "A checkpoint, a run's folder or a Hub name.", aliases=["--load-pretrained"], metavar="SOURCE"
    )


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    mesh: str | None = DEVICES.flag(
        None,
        "Of data, model, expert, stage and context. For training also auto, which asks `plan`.",
        metavar=MESH_METAVAR,
        shown_default="all devices on data",
    )
    dtype: str = DEVICES.flag("auto", f"The type to compute in. {AUTO_DTYPE_HELP}", choices=COMPUTE_DTYPES)
    param_dtype: str | None = DEVICES.flag(
        None, "The type to store weights in.", shown_default="--dtype if they stay frozen", choices=DTYPES
    )


@dataclass(frozen=True, kw_only=True)
class ShardingOptions:
    """None leaves the choice to the planner, and where there is none, means False."""

    fsdp: bool | None = DEVICES.flag(None, "Split the weights over data too (ZeRO 3).", negatable=True)
    sequence_parallel: bool | None = DEVICES.flag(
        None, "Split the activations between blocks over model.", negatable=True
    )


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    attention: Literal["auto", "portable", "fused"] | None = DEVICES.flag(
        None, "auto: a fused GPU kernel wherever one applies. fused: the same, without attention dropout."
    )


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    quantize: Literal["int8", "nf4", "none"] | None = DEVICES.flag(
        None, "Store the blocks' matrices in 8 or 4 bits. They stay frozen.", shown_default="as the model was saved"
    )


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(QuantizeOptions, AttentionOptions, ShardingOptions, DeviceOptions):
    """Everything about where and how a loaded model computes."""


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """How a training step saves memory. None leaves the choice to the planner, or to the library's default."""

    remat: str | None = MEMORY.flag(
        None,
        "Recompute each block in the backward pass: up to this part, or without a value, all of it.",
        kind=click.Choice(["false", "mlp", "projections", "true"], case_sensitive=False),
        bare_value="true",
    )
    microbatches: int | None = MEMORY.flag(None, "Cut each batch into this many parts.", kind=POSITIVE)
    shard_optimizer: bool | None = MEMORY.flag(
        None, "Split the optimiser state over data (ZeRO 1 and 2).", negatable=True
    )
    offload: bool | None = MEMORY.flag(None, "Keep the optimiser state in the host's memory.", negatable=True)
    runner: str | None = MEMORY.flag(
        None,
        "Scanned layers compile quickly and take less memory. auto: on GPUs, unroll them where that fits.",
        choices=RUNNERS,
    )

    def remat_setting(self) -> bool | str:
        """--remat as `load` takes it."""
        if self.remat in (None, "false", "true"):
            return self.remat == "true"
        return str(self.remat)

    def keywords(self) -> dict[str, Any]:
        """Those that were given, as `plan` and `check` take them."""
        keywords = as_keywords(self)
        if self.remat is not None:
            keywords["remat"] = self.remat_setting()
        return keywords


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    """Which weights are trained."""

    trainable: tuple[str, ...] = _TRAINED.flag((), "Train only the weights with this in their path.", metavar="NAME")
    lora_rank: int | None = _TRAINED.flag(None, "Train LoRA adapters of this rank, and save only them.")
    lora_alpha: float | None = _TRAINED.flag(None, shown_default="twice the rank")
    lora_dropout: float | None = _TRAINED.flag(None, shown_default="0")
    lora_targets: str | None = _TRAINED.flag(
        None, "Layers to adapt, or all.", metavar="A,B", shown_default="query,value"
    )
    lora_modules_to_save: str | None = _TRAINED.flag(
        None, "Modules to train whole beside the adapters, such as embedding,head.", metavar="A,B"
    )
    prefix_length: int | None = _TRAINED.flag(
        None, "Train this many keys and values a layer, and save only them.", aliases=["--prefix-prompt"]
    )

    def __post_init__(self) -> None:
        if self.lora_rank is None:
            for name in self.lora_keywords():
                raise JaxmpError(f"--lora-{name.replace('_', '-')} needs --lora-rank.")

    def lora_keywords(self) -> dict[str, Any]:
        """The keywords of `add_lora` that were given, apart from the rank."""
        keywords: dict[str, object] = {}
        if self.lora_alpha is not None:
            keywords["alpha"] = self.lora_alpha
        if self.lora_dropout is not None:
            keywords["dropout"] = self.lora_dropout
        if self.lora_targets is not None:
            keywords["targets"] = [name.strip() for name in self.lora_targets.split(",")]
        if self.lora_modules_to_save is not None:
            keywords["modules_to_save"] = [name.strip() for name in self.lora_modules_to_save.split(",")]
        return keywords
