"""ChatGLM-6B on the Hub, and GLM-130B in SwissArmyTransformer's shards."""

import numpy as np

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values, first_or_none, need_head_count
from jaxmp.converters.names.megatron import FIRST_DOWN, FIRST_OUTPUT, FIRST_UP, LAYER, TRANSFORMER
from jaxmp.converters.names.table import QKV, Fused, Table, Tied, layer
from jaxmp.models.chatglm import PRESETS, ChatGLMConfig

_NAMES: Table = {**TRANSFORMER, **layer(LAYER, {"attention.query_key_value": Fused(QKV, "per_head")})}


class _ChatGLM(Dialect[ChatGLMConfig]):
    config_type = ChatGLMConfig

    def write_buffers(self, config: ChatGLMConfig) -> dict[str, np.ndarray]:
        name = LAYER + "attention.rotary_emb.inv_freq"
        return {name.format(index): config.rotary.frequencies() for index in range(config.num_layers)}


class HubChatGLM(_ChatGLM):
    title = "ChatGLM-6B"
    model_types = ("chatglm",)
    harmless = ("quantization_bit", "pre_seq_len", "prefix_projection")  # the tensors show these
    names = {**_NAMES, "lm_head": Tied("embedding", written=True)}
    fields = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_layers",
        "num_heads": "num_attention_heads",
        "mlp_size": "inner_hidden_size",
        "max_positions": ("max_sequence_length", 2048),
        "norm_eps": ("layernorm_epsilon", 1e-5),
        "positions_2d": ("position_encoding_2d", True),
        "sop_token_id": ("bos_token_id", 150004),
        "gmask_token_id": ("gmask_token_id", 150001),  # the first release's config lacks the mask ids
    }

    def matches(self, shards: Shards) -> bool:
        # ChatGLM2 has the same model_type.
        return super().matches(shards) and "ffn_hidden_size" not in shards.settings

    def read_config(self, shards: Shards, given: Values) -> Values:
        values = super().read_config(shards, given)
        values["mask_token_ids"] = shards.settings.get("mask_token_id", int, 150000)
        return values

    def write_config(self, config: ChatGLMConfig, split: int) -> Values:
        self.require(config, gated=False, activation="gelu_tanh", residual_scale=ChatGLMConfig.residual_scale)
        model = "modeling_chatglm.ChatGLMForConditionalGeneration"
        code = {
            "AutoConfig": "configuration_chatglm.ChatGLMConfig",
            "AutoModel": model,
            "AutoModelForSeq2SeqLM": model,
        }
        return super().write_config(config, split) | {
            "architectures": ["ChatGLMModel"],
            "auto_map": {auto: f"THUDM/chatglm-6b--{name}" for auto, name in code.items()},
            "mask_token_id": first_or_none(config.mask_token_ids),
        }


class GLM130B(_ChatGLM):
    title = "GLM-130B"
    layout = "megatron"
    target = "sat"
    names = {**_NAMES, **layer(LAYER, {"mlp.dense_h_to_4h": Fused(("mlp.up", "mlp.gate"))})}

    def matches(self, shards: Shards) -> bool:
        """Its files name no architecture. It has no position table or output layer, and its MLP is fused and gated."""
        if shards.has(r"position_embeddings\.weight|^mixins\.lm\."):
            return False
        if FIRST_UP not in shards.names or FIRST_DOWN not in shards.names:
            return False
        return shards.shape(FIRST_UP)[0] == 2 * shards.shape(FIRST_DOWN)[1]

    def read_config(self, shards: Shards, given: Values) -> Values:
        shards.expect_square(FIRST_OUTPUT)
        ranks, layers = len(shards.ranks), shards.count_layers()
        rows, hidden_size = shards.shape("transformer.word_embeddings.weight")
        values: Values = {
            "hidden_size": hidden_size,
            "num_layers": layers,
            "vocab_size": shards.settings.get("vocab_size", int, rows * ranks),
            "mlp_size": shards.shape(FIRST_DOWN)[1] * ranks,
            **_fixed_by_130b(layers),
        }
        released = PRESETS["glm-130b"]
        if values["vocab_size"] == released.vocab_size:
            values |= {name: value for name, value in vars(released).items() if "_token_id" in name}
        if "num_heads" not in given:
            inferred = self._infer_heads(shards, values, hidden_size)
            values["num_heads"] = shards.settings.get("num_attention_heads", int, inferred)
            if not values["num_heads"]:
                raise need_head_count(shards)
        return values

    def _infer_heads(self, shards: Shards, values: Values, hidden_size: int) -> int | None:
        buffers = [shards.shape(name, 1)[0] for name in shards.names if name.endswith(".inv_freq")]
        if buffers:
            return hidden_size // (2 * buffers[0])  # a rotary buffer has half as many entries as a head has channels
        if match := self.released(values, "num_layers", "hidden_size", "vocab_size"):
            _, config = match
            return config.num_heads
        return None

    def write_config(self, config: ChatGLMConfig, split: int) -> Values:
        self.require(config, norm_eps=1e-5, **_fixed_by_130b(config.num_layers))
        return {}


def _fixed_by_130b(layers: int) -> Values:
    return {"positions_2d": False, "gated": True, "activation": "gelu", "residual_scale": (2 * layers) ** 0.5}


DIALECTS = (HubChatGLM(), GLM130B())
