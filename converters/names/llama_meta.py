"""LLaMA in Meta's own files."""

import math

import numpy as np

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values
from jaxmp.converters.names.table import Fused, Table, Tied, layer
from jaxmp.models.llama import LlamaConfig
from jaxmp.nn import RopeScaling

_BLOCK: Table = {
    "attention_norm": "attention_norm",
    "attention.wq": Fused(("attention.query",), "rotary_pairs"),
    "attention.wk": Fused(("attention.key",), "rotary_pairs"),
    "attention.wv": "attention.value",
    "attention.wo": "attention.output",
    "ffn_norm": "mlp_norm",
    "feed_forward.w1": "mlp.gate",
    "feed_forward.w3": "mlp.up",
    "feed_forward.w2": "mlp.down",
}
# The fields that tell the released models apart.
_SHAPE = ("hidden_size", "num_layers", "num_heads", "vocab_size", "mlp_size", "norm_eps", "rope_theta")
_LLAMA3_THETA = 5e5


class MetaLlama(Dialect[LlamaConfig]):
    title = "Meta LLaMA"
    config_type = LlamaConfig
    layout = "meta"
    target = "meta"
    buffers = r"rope\.freqs$"
    names = {
        "tok_embeddings": "embedding",
        **layer("layers.{}.", _BLOCK),
        "norm": "norm",
        "output": Tied("embedding", "head", written=True),
    }
    fields = {
        "hidden_size": "dim",
        "num_layers": "n_layers",
        "num_heads": "n_heads",
        "num_kv_heads": ("n_kv_heads", None),
        "norm_eps": ("norm_eps", 1e-5),
        "rope_theta": ("rope_theta", 10000.0),
    }

    def matches(self, shards: Shards) -> bool:
        has_vision = shards.settings.get("vision_chunk_size", int, 0) > 0
        return not has_vision and "moe_args" not in shards.settings

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings, ranks = shards.settings, len(shards.ranks)
        shards.expect_square("layers.0.attention.wo.weight")
        values = super().read_config(shards, given) | given
        stated = settings.get("vocab_size", int, -1)
        values["vocab_size"] = stated if stated > 0 else shards.shape("output.weight")[0] * ranks
        values["mlp_size"] = shards.shape("layers.0.feed_forward.w1.weight")[0] * ranks
        scaled = settings.get("use_scaled_rope", bool, False)
        if scaled:
            values |= {"rope_scaling": RopeScaling(kind="llama3", factor=8.0), "max_positions": 131072}
        else:
            values |= {"rope_scaling": None, "max_positions": 8192 if values["rope_theta"] == _LLAMA3_THETA else 4096}

        if match := self.released(values, *_SHAPE):
            name, config = match
            values |= {"bos_token_id": config.bos_token_id, "eos_token_id": config.eos_token_id}
            if name == "llama-3.1-405b":
                values["num_kv_heads"] = config.num_kv_heads  # its 16-shard form counts each head's two copies
            if name.startswith("llama-3.2") and scaled:
                values["rope_scaling"] = config.rope_scaling
                values["tie_embeddings"] = shards.ties("output.weight", "tok_embeddings.weight")
                shards.notices.append(f"The shape is that of {name}, so its rope scale factor is 32.")
        return values

    def write_config(self, config: LlamaConfig, split: int) -> Values:
        self.require(config, activation="silu", qkv_bias=False, output_bias=False, mlp_bias=False)
        self.require(config, head_size=config.hidden_size / config.num_heads)
        if config.rope_scaling is not None:
            self.require(config, rope_scaling=RopeScaling(kind="llama3", factor=config.rope_scaling.factor))
        values = super().write_config(config, split) | _mlp_settings(config.hidden_size, config.mlp_size)
        values["vocab_size"] = config.vocab_size
        # The code of LLaMA 1 and 2 refuses keys that it does not know, so these appear only where they matter.
        if config.num_kv_heads in (None, config.num_heads):
            del values["n_kv_heads"]
        if config.rope_theta == 10000.0:
            del values["rope_theta"]
        if config.rope_scaling is not None:
            values["use_scaled_rope"] = True
        return values

    def split_axis(self, config: LlamaConfig, name: str, usual: int | None) -> int | None:
        if name == "tok_embeddings.weight" and not _is_llama3(config):
            return 1
        return usual

    def write_buffers(self, config: LlamaConfig) -> dict[str, np.ndarray]:
        return {} if _is_llama3(config) else {"rope.freqs": config.rotary.frequencies()}

    def export_notices(self, config: LlamaConfig) -> list[str]:
        if config.rope_scaling is None or config.rope_scaling.factor == 8:
            return []
        return [f"Meta's files cannot store the rope scale factor {config.rope_scaling.factor:g}, and its code uses 8."]


def _is_llama3(config: LlamaConfig) -> bool:
    return config.rope_theta == _LLAMA3_THETA or config.rope_scaling is not None or config.vocab_size >= 128000


def _mlp_settings(hidden_size: int, mlp_size: int) -> Values:
    """Settings from which Meta's formula gives `mlp_size`, the released ones where they fit.

    The formula takes 8/3 of the hidden size, times `ffn_dim_multiplier`, and rounds up to a `multiple_of`.
    """
    base = 8 * hidden_size // 3
    for multiplier in (1, 1.3, 1.2, 1.5):
        for multiple in (256, 1024, 4096, 32):
            if math.ceil(int(multiplier * base) / multiple) * multiple != mlp_size:
                continue
            if multiplier == 1:
                return {"multiple_of": multiple}
            return {"multiple_of": multiple, "ffn_dim_multiplier": multiplier}
    if mlp_size >= base:
        return {"multiple_of": mlp_size}
    return {"multiple_of": mlp_size, "ffn_dim_multiplier": mlp_size / (base + 1)}


DIALECTS = (MetaLlama(),)
