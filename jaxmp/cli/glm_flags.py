"""The flags of GLM's scripts that need more than a second spelling, and what they mean in ours."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import click

from jaxmp.cli.common import GENERAL
from jaxmp.cli.model import LayoutOptions, MemoryOptions, SourceOptions
from jaxmp.errors import JaxmpError, warn
from jaxmp.options.training import TrainerOptions


@dataclass(frozen=True)
class GlmTask:
    """One of our tasks, with the options that make it one of GLM's."""

    name: str
    options: Mapping[str, object] = field(default_factory=dict)


_SUMMARY_PROMPT = "[sMASK] Content: {source}"
_NEWS = GlmTask("seq2seq", {"prompt": _SUMMARY_PROMPT, "ascii_quotes": True})
_SST2_WORDS = ("terrible,great", "bad,good")  # by --pattern-id
_SST2 = GlmTask("classify", {"prompt": "{sentence} It was [MASK].", "label_words": _SST2_WORDS[0]})

GLM_TASKS = {
    "customization": GlmTask("seq2seq"),
    "cnn_dm": _NEWS,
    "cnn_dm_original": _NEWS,
    "gigaword": _NEWS,
    "xsum": GlmTask("seq2seq", {"prompt": _SUMMARY_PROMPT}),
    "sst-2": _SST2,
}


def _hidden[T](default: T, *aliases: str, kind: click.IntRange | None = None) -> T:
    return GENERAL.flag(default, aliases=aliases, kind=kind, hidden=True)


@dataclass(frozen=True, kw_only=True)
class GlmOptions:
    """None of these shows in the help. GLM's scripts mix hyphens and underscores, so both are taken."""

    # Accepted and ignored, because jaxmp always works this way.
    block_lm: bool = _hidden(False, "--block_lm")
    cloze_eval: bool = _hidden(False, "--cloze_eval")
    select_topk: bool = _hidden(False, "--select_topk")
    finetune: bool = _hidden(False)

    # Read from the checkpoint's files instead.
    tokenizer_type: str | None = _hidden(None, "--tokenizer_type")
    tokenizer_model_type: str | None = _hidden(None, "--tokenizer_model_type")

    # Refused, with what to use.
    load: str | None = _hidden(None)
    deepspeed: bool = _hidden(False)
    deepspeed_config: str | None = _hidden(None, "--deepspeed_config")

    # Fields of the config.
    task_mask: bool = _hidden(False, "--task_mask")
    fix_command_token: bool = _hidden(False, "--fix_command_token")
    num_layers: int | None = _hidden(None, "--num_layers")
    hidden_size: int | None = _hidden(None, "--hidden_size")
    max_position_embeddings: int | None = _hidden(None, "--max_position_embeddings")

    fp16: bool = _hidden(False)
    model_parallel_size: int | None = _hidden(None, "--model_parallel_size")
    checkpoint_activations: bool = _hidden(False, "--checkpoint_activations")
    gradient_accumulation_steps: int | None = _hidden(None, "--gradient_accumulation_steps")
    experiment_name: str | None = _hidden(None, "--experiment_name")
    pattern_id: int | None = _hidden(None, "--pattern_id", kind=click.IntRange(0, 1))

    def check(self) -> None:
        """Refuse the flags that have no counterpart, and warn of those that are not needed."""
        if self.load is not None:
            raise _refusal("--load", "Run the same command again to resume, or give a checkpoint as --model.")
        if self.deepspeed:
            raise _refusal("--deepspeed", "Use --shard-optimizer (ZeRO 2), --fsdp (ZeRO 3) and --offload.")
        if self.deepspeed_config is not None:
            remedy = "Give its batch size, rate and weight decay as flags, and ZeRO as --shard-optimizer or --fsdp."
            raise _refusal("--deepspeed_config", remedy)
        needless = {"--tokenizer-type": self.tokenizer_type, "--tokenizer-model-type": self.tokenizer_model_type}
        for flag, value in needless.items():
            if value is not None:
                warn(f"{flag} is not needed: the files show it. To choose others, use --tokenizer.")

    def task_name(self, name: str) -> str:
        """Our name for --task, which may be one of GLM's."""
        return GLM_TASKS[name].name if name in GLM_TASKS else name

    def apply_to_task(self, name: str | None, task_flags: Mapping[str, object]) -> dict[str, object]:
        """The task's options that were given, on top of those that GLM's task `name` implies."""
        given = {key: value for key, value in task_flags.items() if value is not None}
        if self.pattern_id is not None:
            if name not in ("classify", "sst-2") or given.get("label_words"):
                raise JaxmpError(
                    "--pattern-id chooses GLM's label words for SST-2. Use it with --task classify, or give "
                    "--label-words."
                )
            return {**_SST2.options, "label_words": _SST2_WORDS[self.pattern_id], **given}
        if name in GLM_TASKS:
            return {**GLM_TASKS[name].options, **given}
        return given

    def apply_to_source(self, source: SourceOptions) -> SourceOptions:
        config = list(source.config)
        if self.task_mask:
            config.append("task_mask=true")
        if self.fix_command_token:
            config.append("fix_command_token=true")
        if self.num_layers is not None:
            config.append(f"num_layers={self.num_layers}")
        if self.hidden_size is not None:
            config.append(f"hidden_size={self.hidden_size}")
        if self.max_position_embeddings is not None:
            config.append(f"max_positions={self.max_position_embeddings + 1}")  # GLM's table has one more row
        return replace(source, config=tuple(config))

    def apply_to_layout(self, layout: LayoutOptions) -> LayoutOptions:
        if self.model_parallel_size is not None:
            if layout.mesh is not None:
                raise JaxmpError("--model-parallel-size is another way to write --mesh. Give one of them.")
            layout = replace(layout, mesh=f"data=-1,model={self.model_parallel_size}")
        if self.fp16:
            layout = replace(layout, dtype="float16")
        return layout

    def apply_to_memory(self, memory: MemoryOptions) -> MemoryOptions:
        if self.checkpoint_activations:
            memory = replace(memory, remat="true")
        if self.gradient_accumulation_steps:
            memory = replace(memory, microbatches=(memory.microbatches or 1) * self.gradient_accumulation_steps)
        return memory

    def apply_to_trainer(self, trainer: TrainerOptions) -> TrainerOptions:
        """GLM's batch size is that of one accumulation step, and ours that of a whole optimiser step."""
        return replace(trainer, batch_size=trainer.batch_size * (self.gradient_accumulation_steps or 1))

    def folder_in(self, out: str) -> str:
        """The run's folder, given --out."""
        return out if self.experiment_name is None else os.path.join(out, self.experiment_name)


def _refusal(flag: str, remedy: str) -> JaxmpError:
    return JaxmpError(f"There is no {flag} here. {remedy}")
