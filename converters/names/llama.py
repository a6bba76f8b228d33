"""LLaMA on the Hub, and what the families that transformers derives from it share."""

import re
from typing import ClassVar

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values
from jaxmp.converters.names.rope import read_rope_scaling, rope_settings, write_rope_scaling
from jaxmp.converters.names.table import Table, Tied, layer
from jaxmp.errors import JaxmpError
from jaxmp.models.llama import LlamaConfig

HUB_LAYER = "model.layers.{}."
# Without the MLP's input layers, which some families fuse.
HUB_BLOCK: Table = {
    "input_layernorm": "attention_norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.down_proj": "mlp.down",
}
HUB_ENDS: Table = {
    "model.embed_tokens": "embedding",
    "model.norm": "norm",
    "lm_head": Tied("embedding", "head"),
}
HUB_QK_NORMS: Table = {"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"}
# Where one key gives all four projections a bias.
ATTENTION_BIAS = {"qkv_bias": ("attention_bias", False), "output_bias": ("attention_bias", False)}


class HubLlamaLike[C: LlamaConfig](Dialect[C]):
    """LLaMA's names, sizes, rotary settings and tied output. Biases are left to each family."""

    hub_class: ClassVar[str]  # the class of transformers that opens an export
    # What transformers assumes for the family where config.json is silent.
    default_rope_theta: ClassVar[float] = 10000.0
    default_max_positions: ClassVar[int] = 2048
    tied_by_default: ClassVar[bool] = False
    # `rope_settings` reads the last two.
    harmless: ClassVar[tuple[str, ...]] = ("pretraining_tp", "is_llama_config", "rope_theta", "partial_rotary_factor")
    names = {
        **HUB_ENDS,
        **layer(HUB_LAYER, {**HUB_BLOCK, "mlp.gate_proj": "mlp.gate", "mlp.up_proj": "mlp.up"}),
    }
    fields = {
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": "hidden_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "num_kv_heads": ("num_key_value_heads", None),
        "head_dim": ("head_dim", None),
        "mlp_size": "intermediate_size",
        "norm_eps": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "attention_dropout": ("attention_dropout", 0.0),
        "init_std": ("initializer_range", 0.02),
    }

    def rename(self, name: str) -> str:
        # Checkpoints of `LlamaModel`, which has no head, lack the prefix.
        return re.sub(r"^(?=embed_tokens\.|layers\.|norm\.)", "model.", name)

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        values = super().read_config(shards, given)
        early_length = settings.get("max_sequence_length", int, self.default_max_positions)
        max_positions = settings.get("max_position_embeddings", int, early_length)
        values["max_positions"] = max_positions
        values["rope_theta"] = rope_settings(settings).get("rope_theta", float, self.default_rope_theta)
        if "rope_scaling" not in given:
            values["rope_scaling"] = read_rope_scaling(settings, max_positions)
        tied = settings.get("tie_word_embeddings", bool, self.tied_by_default)
        values["tie_embeddings"] = tied and shards.ties("lm_head.weight", "model.embed_tokens.weight")
        bos = settings.get("bos_token_id", int, -1)
        if bos >= 0:
            values["bos_token_id"] = bos
        return values

    def write_config(self, config: C, split: int) -> Values:
        return super().write_config(config, split) | {
            "architectures": [self.hub_class],
            "num_key_value_heads": config.num_kv_heads or config.num_heads,
            "head_dim": config.head_size,
            "max_position_embeddings": config.max_positions,
            "rope_theta": config.rope_theta,
            **write_rope_scaling(config.rope_scaling),
            "tie_word_embeddings": config.tie_embeddings,
            "bos_token_id": config.bos_token_id,
        }


class HubLlama(HubLlamaLike[LlamaConfig]):
    title = "Hugging Face LLaMA"
    config_type = LlamaConfig
    model_types = ("llama",)
    hub_class = "LlamaForCausalLM"
    fields = {**HubLlamaLike.fields, **ATTENTION_BIAS, "mlp_bias": ("mlp_bias", False)}

    def read_config(self, shards: Shards, given: Values) -> Values:
        if shards.has(r"^model\.decoder\.layers\."):
            raise JaxmpError(
                f"{shards.folder} was converted before LLaMA joined transformers (model.decoder.layers.*), and its "
                "row order is not established. Convert Meta's original files instead."
            )
        shards.settings.expect(rope_interleaved=False)
        rope_settings(shards.settings).expect(partial_rotary_factor=1)
        values = super().read_config(shards, given)
        if _has_early_token_ids(shards.settings):
            values |= {"bos_token_id": 1, "eos_token_id": 2}
            shards.notices.append(
                "config.json has the wrong token ids of early LLaMA uploads; using 1 to begin and 2 to end."
            )
        return values

    def write_config(self, config: LlamaConfig, split: int) -> Values:
        self.require(config, output_bias=config.qkv_bias)  # one key stands for both
        return super().write_config(config, split)


def _has_early_token_ids(settings: Settings) -> bool:
    early = settings.get("pad_token_id", int, 0) < 0 or "LLaMA" in str(settings.values.get("architectures"))
    stops = settings.whole_numbers("eos_token_id") + settings.whole_numbers("generation_eos_token_id")
    return early and settings.get("bos_token_id", int, -1) == 0 and 1 in stops


DIALECTS = (HubLlama(),)
