"""A PEFT folder, and its `adapter_config.json`. Each field that PEFT writes is used, harmless or refused."""

import re
from pathlib import Path

from jaxmp.converters.layouts.settings import Settings
from jaxmp.errors import JaxmpError

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
OLD_WEIGHTS = "adapter_model.bin"
PREFIX = "base_model.model."
MERGE_IT = "Merge the adapter with PEFT's merge_and_unload(), and load the result."

USED = (
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "lora_alpha", "alpha_pattern"),
    *("use_rslora", "use_dora", "lora_dropout", "modules_to_save", "ensure_weight_tying", "target_parameters"),
)
HARMLESS = (
    # The tensors' names and shapes show these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "fan_in_fan_out"),
    # These concern only the initialisation or the backward pass, or a feature that another field turns on.
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "velora_config"),
    *("qalora_group_size", "megatron_core"),
    # These describe the file, or how to run it.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
)
REFUSED = (
    *("lora_bias", "layer_replication", "alora_invocation_tokens", "trainable_token_indices"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "megatron_config"),
)
# The others, such as PiSSA and OLoRA, subtract the first B @ A from the base's weights.
_INITIALISATIONS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica")


def is_peft(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def base_of(folder: Path) -> tuple[str | None, str | None]:
    """The name and the revision of the adapter's base."""
    settings = Settings.read(folder / CONFIG)
    return settings.get("base_model_name_or_path", str, None) or None, settings.get("revision", str, None)


def read_settings(folder: Path) -> Settings:
    settings = Settings.read(folder / CONFIG)
    settings.expect(peft_type="LORA")
    for key in REFUSED:
        if settings.values.get(key):
            raise JaxmpError(f"{settings.path} sets {key}, which is not supported. {MERGE_IT}")
    initialisation = str(settings.get("init_lora_weights", object, True))
    if initialisation.lower() not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
        raise JaxmpError(
            f"{settings.path} has init_lora_weights={initialisation!r}, so the adapter may have been trained on "
            "changed base weights. Save it as a plain LoRA, with PEFT's "
            f"save_pretrained(path_initial_model_for_weight_conversion=...). Or: {MERGE_IT}"
        )
    settings.warn_of_unknown({*USED, *HARMLESS, *REFUSED})
    return settings


def scale_of(settings: Settings, name: str, rank: int) -> float:
    """The factor of B @ A in the module `name`."""
    by_pattern = settings.section("alpha_pattern")
    try:
        key = next((key for key in by_pattern.values if re.fullmatch(rf"(.*\.)?({key})", name)), None)
    except re.error as error:
        raise JaxmpError(f"alpha_pattern in {settings.path} is not a regular expression: {error}.") from None
    alpha = settings.get("lora_alpha", float, 8) if key is None else by_pattern.get(key, float)
    return alpha / (rank**0.5 if settings.get("use_rslora", bool, False) else rank)
