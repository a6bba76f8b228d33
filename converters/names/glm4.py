"""ChatGLM2, ChatGLM3 and GLM-4 in their original form, and transformers' own `glm` and `glm4`."""

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values
from jaxmp.converters.names.glm import is_original_glm
from jaxmp.converters.names.llama import HUB_BLOCK, HUB_ENDS, HUB_LAYER, HubLlamaLike
from jaxmp.converters.names.rope import rope_settings
from jaxmp.converters.names.table import QKV, Fused, Table, Tied, layer
from jaxmp.models.glm4 import GLM4Config

_GATE_UP = Fused(("mlp.gate", "mlp.up"))
_HUB_BLOCK: Table = {
    **HUB_BLOCK,
    "mlp.gate_up_proj": _GATE_UP,
    "post_self_attn_layernorm": "attention_output_norm",
    "post_mlp_layernorm": "mlp_output_norm",
}


class HubGLM4(HubLlamaLike[GLM4Config]):
    title = "Hugging Face GLM-4 (glm, glm4)"
    config_type = GLM4Config
    model_types = ("glm", "glm4")
    hub_class = "GlmForCausalLM"
    names = {**HUB_ENDS, **layer(HUB_LAYER, _HUB_BLOCK)}
    fields = {
        **HubLlamaLike.fields,
        "num_kv_heads": ("num_key_value_heads", 2),
        "head_dim": ("head_dim", 128),
        "norm_eps": ("rms_norm_eps", 1.5625e-7),
        "qkv_bias": ("attention_bias", True),
    }

    def matches(self, shards: Shards) -> bool:
        return super().matches(shards) and not is_original_glm(shards)

    def read_config(self, shards: Shards, given: Values) -> Values:
        return super().read_config(shards, given) | {
            "rotary_fraction": rope_settings(shards.settings).get("partial_rotary_factor", float, 0.5),
            "sandwich_norm": shards.settings.get("model_type", str) == "glm4",
        }

    def write_config(self, config: GLM4Config, split: int) -> Values:
        self.require(config, output_bias=False, mlp_bias=False)
        values = super().write_config(config, split)
        values["partial_rotary_factor"] = config.rotary_fraction
        values["pad_token_id"] = config.pad_token_id or 0  # its default lies outside a smaller table
        if config.sandwich_norm:
            values |= {"model_type": "glm4", "architectures": ["Glm4ForCausalLM"]}
        return values


class OriginalGLM4(Dialect[GLM4Config]):
    title = "ChatGLM2, ChatGLM3 and GLM-4 (chatglm)"
    config_type = GLM4Config
    target = None  # exports take transformers' own form
    model_types = ("chatglm",)
    harmless = (
        *("apply_query_key_layer_scaling", "attention_softmax_in_fp32", "fp32_residual_connection", "original_rope"),
        *("bias_dropout_fusion", "multi_query_group_num", "add_qkv_bias", "num_hidden_layers", "vocab_size"),
        *("tie_word_embeddings", "classifier_dropout", "quantization_bit", "pre_seq_len", "prefix_projection"),
    )
    fields = {
        "vocab_size": "padded_vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_layers",
        "num_heads": "num_attention_heads",
        "head_dim": "kv_channels",
        "mlp_size": "ffn_hidden_size",
        "max_positions": ("seq_length", 2048),
        "norm_eps": ("layernorm_epsilon", 1e-5),
        "dropout": ("hidden_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
        "output_bias": ("add_bias_linear", False),
        "mlp_bias": ("add_bias_linear", False),
    }

    def matches(self, shards: Shards) -> bool:
        # ChatGLM-6B has the same model_type.
        return super().matches(shards) and "ffn_hidden_size" in shards.settings

    def table(self, config: GLM4Config, shards: Shards | None = None) -> Table:
        grouped = shards.settings.get("multi_query_attention", bool, False) if shards else bool(config.num_kv_heads)
        block: Table = {
            "input_layernorm": "attention_norm",
            "self_attention.query_key_value": Fused(QKV, "plain" if grouped else "per_head"),
            "self_attention.dense": "attention.output",
            "post_attention_layernorm": "mlp_norm",
            "mlp.dense_h_to_4h": _GATE_UP,
            "mlp.dense_4h_to_h": "mlp.down",
        }
        return {
            "transformer.embedding.word_embeddings": "embedding",
            **layer("transformer.encoder.layers.{}.", block),
            "transformer.encoder.final_layernorm": "norm",
            "transformer.output_layer": Tied("embedding", "head"),
        }

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        settings.expect(rmsnorm=True, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
        values = super().read_config(shards, given)
        values["qkv_bias"] = settings.get("add_bias_linear", bool, False) or settings.get("add_qkv_bias", bool, False)
        if settings.get("multi_query_attention", bool, False):
            values["num_kv_heads"] = settings.get("multi_query_group_num", int, 1)
        ratio = settings.get("rope_ratio", float, 1)
        if ratio != 1 and "rope_theta" not in given and "rope_scaling" not in given:
            values |= _read_rope_ratio(shards, ratio)
        return values


def _read_rope_ratio(shards: Shards, ratio: float) -> Values:
    """The key has two meanings. Only ChatGLM2-6B-32K, whose ratio is 16, divides the position."""
    name = shards.settings.get("_name_or_path", str, "").lower()
    named_32k = "chatglm2" in name and "32k" in name
    named_later = "chatglm3" in name or "glm-4" in name
    values: Values
    if named_32k or (ratio == 16 and not named_later):
        values = {"rope_scaling": {"kind": "linear", "factor": ratio}}
        reading = "divides the position, as in ChatGLM2-6B-32K"
        other = f"rope_theta={10000 * ratio:g}"
    else:
        values = {"rope_theta": 10000 * ratio}
        reading = "multiplies the base, as in ChatGLM3 and GLM-4"
        other = f"""'rope_scaling={{"kind": "linear", "factor": {ratio}}}'"""
    shards.notices.append(f"rope_ratio {reading}. For the other meaning, pass --config {other}.")
    return values


DIALECTS = (HubGLM4(), OriginalGLM4())
