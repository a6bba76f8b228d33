"""LLaMA in SwissArmyTransformer."""

import numpy as np

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values, first_or_none, without_none
from jaxmp.converters.names.megatron import LAYER, TRANSFORMER, sat_split_axis
from jaxmp.converters.names.table import Table, Tied
from jaxmp.models.llama import LlamaConfig

_OLD_GATE = "mixins.mlp.gate_proj.{}"
_NEW_GATE = LAYER + "mlp.dense_h_to_4h_gate"


class SatLlama(Dialect[LlamaConfig]):
    title = "SwissArmyTransformer LLaMA"
    config_type = LlamaConfig
    layout = "megatron"
    target = "sat"
    fields = {
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "num_layers": "num_layers",
        "num_heads": "num_attention_heads",
        "head_dim": ("hidden_size_per_attention_head", None),
        "max_positions": ("max_sequence_length", 2048),
        "norm_eps": ("layernorm_epsilon", 1e-5),
    }

    def matches(self, shards: Shards) -> bool:
        # Other model classes have these tensors too, with other maths.
        llama = "llama" in shards.settings.get("model_class", str, "llama").lower()
        return llama and shards.has(r"^mixins\.mlp\.gate_proj\.|dense_h_to_4h_gate")

    def table(self, config: LlamaConfig, shards: Shards | None = None) -> Table:
        newer = shards is not None and shards.has("dense_h_to_4h_gate")
        gate = _NEW_GATE if newer else _OLD_GATE
        return {
            **TRANSFORMER,
            gate: "layers.{}.mlp.gate",
            "mixins.lm.lm_head": Tied("embedding", "head", written=True),
        }

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        if settings.path is None:
            raise FileNotFoundError(f"{shards.folder / 'model_config.json'} is missing. Copy it with the weights.")
        settings.expect(layernorm_order="pre")
        shards.expect_ranks(settings.get("model_parallel_size", int, len(shards.ranks)), "model_config.json")
        values = super().read_config(shards, given)
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            index = settings.get(name, int, -1)
            if index >= 0:
                values[name] = index
        bias = settings.get("use_bias", bool, True)
        return values | {
            "mlp_size": settings.get("inner_hidden_size", int, 0) or 4 * settings.get("hidden_size", int),
            "num_kv_heads": settings.get("num_multi_query_heads", int, 0) or None,
            "qkv_bias": bias or settings.get("use_qkv_bias", bool, False),
            "output_bias": bias,
            "mlp_bias": bias,
        }

    def write_config(self, config: LlamaConfig, split: int) -> Values:
        self.require(config, activation="silu", rope_theta=10000.0, rope_scaling=None)
        self.require(config, output_bias=False, mlp_bias=False)
        values = super().write_config(config, split) | {
            "model_class": "LLaMAModel",
            "layernorm_order": "pre",
            "model_parallel_size": split,
            "use_bias": False,
            "use_qkv_bias": config.qkv_bias or None,
            "inner_hidden_size": config.mlp_size,
            "num_multi_query_heads": None if config.num_kv_heads == config.num_heads else config.num_kv_heads,
            "bos_token_id": config.bos_token_id,
            "eos_token_id": first_or_none(config.eos_token_id),
            "pad_token_id": config.pad_token_id,
        }
        return without_none(values)

    def split_axis(self, config: LlamaConfig, name: str, usual: int | None) -> int | None:
        return sat_split_axis(config.vocab_size, name, usual)

    def write_buffers(self, config: LlamaConfig) -> dict[str, np.ndarray]:
        return {"mixins.rotary.rotary_emb.inv_freq": config.rotary.frequencies()}


DIALECTS = (SatLlama(),)
