"""Llama 4's language model on the Hub: by itself, or inside the multimodal model."""

import dataclasses
from collections.abc import Mapping

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.harmless import HARMLESS_KEYS
from jaxmp.converters.names.llama import ATTENTION_BIAS, HUB_BLOCK, HUB_ENDS, HUB_LAYER
from jaxmp.converters.names.rope import rope_settings
from jaxmp.converters.names.smollm3 import read_rotary_layers
from jaxmp.converters.names.sparse import PROJECTIONS, HubSparse, layer_numbers, positive
from jaxmp.converters.names.table import layer, prefixed
from jaxmp.converters.names.windowed import layer_count, per_layer
from jaxmp.errors import JaxmpError
from jaxmp.models.llama4 import Llama4Config
from jaxmp.models.windowed import shortest_pattern

_BLOCK = {
    **{theirs: ours for theirs, ours in HUB_BLOCK.items() if not theirs.startswith("mlp.")},
    **prefixed("feed_forward.", PROJECTIONS, "mlp."),
    **prefixed("feed_forward.experts.*.", PROJECTIONS, "mlp.experts."),
    **prefixed("feed_forward.shared_expert.", PROJECTIONS, "mlp.shared."),
    "feed_forward.router": "mlp.router",
}
_FULL = "full_attention"
_CHUNKED = "chunked_attention"
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "generation_eos_token_id")
# Beside `text_config`. The language model goes by its own `tie_word_embeddings`.
_MULTIMODAL_KEYS = ("vision_config", "boi_token_index", "eoi_token_index", "image_token_index", "tie_word_embeddings")


class HubLlama4(HubSparse[Llama4Config]):
    title = "Hugging Face Llama 4"
    config_type = Llama4Config
    model_types = ("llama4_text", "llama4")
    hub_class = "Llama4ForCausalLM"
    has_balance_loss = False
    transposes_experts = True
    default_rope_theta = 5e5
    # transformers does not jitter this family's router.
    harmless = (*HubSparse.harmless, "router_jitter_noise", "cache_implementation", "for_llm_compressor")
    other_parts = {
        "the vision tower (vision_model)": r"^vision_model\.",
        "the image projector (multi_modal_projector)": r"^multi_modal_projector\.",
    }
    names = {**HUB_ENDS, **layer(HUB_LAYER, _BLOCK)}
    fields = {
        **HubSparse.fields,
        **ATTENTION_BIAS,
        "vocab_size": ("vocab_size", 202048),
        "head_dim": ("head_dim", 128),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "mlp_size": ("intermediate_size_mlp", 16384),
        "expert_size": ("intermediate_size", 8192),
        "experts_per_token": ("num_experts_per_tok", 1),
        "qk_norm": ("use_qk_norm", True),
        "temperature_scale": ("attn_scale", 0.1),
        "temperature_interval": ("floor_scale", 8192),
    }

    def rename(self, name: str) -> str:
        return super().rename(name.removeprefix("language_model."))

    def make_config(self, shards: Shards, overrides: Mapping[str, object]) -> Llama4Config:
        return super().make_config(dataclasses.replace(shards, settings=_text_settings(shards.settings)), overrides)

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        rope_settings(settings).expect(partial_rotary_factor=1)
        rotary = read_rotary_layers(settings)
        values = super().read_config(shards, given) | _read_chunks(settings, rotary)
        values["rotary_layers"] = shortest_pattern(rotary)
        values["sparse_layers"] = shortest_pattern(_read_sparse_layers(settings))
        if not settings.get("attn_temperature_tuning", int, True):  # the first uploads have 4 for true
            values["temperature_scale"] = 0.0
        return values

    def write_config(self, config: Llama4Config, split: int) -> Values:
        self.require(config, output_bias=config.qkv_bias)  # one key stands for both
        numbers = range(config.num_layers)
        return super().write_config(config, split) | {
            "intermediate_size": config.expert_width,
            "moe_layers": [number for number in numbers if config.is_sparse(number)],
            "interleave_moe_layer_step": len(config.sparse_layers),  # for readers that do not know `moe_layers`
            "no_rope_layers": [int(config.rotates(number)) for number in numbers],
            "layer_types": [_CHUNKED if config.chunk_of(number) else _FULL for number in numbers],
            "attention_chunk_size": config.attention_chunk,
            "attn_temperature_tuning": config.temperature_tuning is not None,
        }


def _text_settings(settings: Settings) -> Settings:
    """The language model's. The token ids around them fill in those that they lack."""
    values = settings.values
    if values.get("model_type") == "llama4":
        text = {key: value for key, value in settings.get("text_config", dict).items() if key not in _TOKEN_KEYS}
        inner = settings.section("text_config")
        values = text | {key: (inner if key in inner else settings).values.get(key) for key in _TOKEN_KEYS}
        settings.warn_of_unknown({*HARMLESS_KEYS, *_TOKEN_KEYS, *_MULTIMODAL_KEYS})
    # An empty list, as the first uploads have, leaves the choice to `no_rope_layer_interval`.
    return Settings(values | {"no_rope_layers": values.get("no_rope_layers") or None}, settings.path)


def _read_sparse_layers(settings: Settings) -> list[bool]:
    numbers = range(layer_count(settings))
    step = positive(settings, "interleave_moe_layer_step", 1)
    sparse = layer_numbers(settings, "moe_layers") if "moe_layers" in settings else numbers[step - 1 :: step]
    return [number in sparse for number in numbers]


def _read_chunks(settings: Settings, rotary: list[bool]) -> Values:
    """Without `layer_types`, the layers that rotate have chunks."""
    size = settings.get("attention_chunk_size", int, None if "attention_chunk_size" in settings.values else 8192)
    types = per_layer(settings, "layer_types", (_FULL, _CHUNKED))
    if types is not None and _CHUNKED in types and size is None:
        raise JaxmpError(
            f"{settings.path} has {_CHUNKED} among its layer_types, but no attention_chunk_size. "
            f"Set that, or make those layers {_FULL}."
        )
    if size is None:
        return {"attention_chunk": None}
    chunked = rotary if types is None else [kind == _CHUNKED for kind in types]
    return {"attention_chunk": size, "chunked_layers": shortest_pattern(chunked)}


DIALECTS = (HubLlama4(),)
