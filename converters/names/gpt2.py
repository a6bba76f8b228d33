"""GPT-2 on the Hub."""

import re

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values, first_or_none
from jaxmp.converters.names.table import QKV, Fused, Table, Tied, layer
from jaxmp.models.gpt2 import GPT2Config

_BLOCK: Table = {
    "ln_1": "attention_norm",
    "attn.c_attn": Fused(QKV, "transposed"),
    "attn.c_proj": Fused(("attention.output",), "transposed"),
    "ln_2": "mlp_norm",
    "mlp.c_fc": Fused(("mlp.up",), "transposed"),
    "mlp.c_proj": Fused(("mlp.down",), "transposed"),
}


class HubGPT2(Dialect[GPT2Config]):
    title = "GPT-2"
    config_type = GPT2Config
    model_types = ("gpt2",)
    buffers = r"\.attn\.(masked_)?bias$"
    harmless = (
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "tie_word_embeddings"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    )
    names = {
        "transformer.wte": "embedding",
        "transformer.wpe": "positions",
        **layer("transformer.h.{}.", _BLOCK),
        "transformer.ln_f": "norm",
        "lm_head": Tied("embedding"),
    }
    fields = {
        "vocab_size": ("vocab_size", 50257),
        "hidden_size": "n_embd",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "mlp_size": ("n_inner", None),
        "max_positions": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "dropout": ("resid_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "init_std": ("initializer_range", 0.02),
    }

    def rename(self, name: str) -> str:
        return re.sub(r"^(?=wte\.|wpe\.|h\.|ln_f\.)", "transformer.", name)

    def read_config(self, shards: Shards, given: Values) -> Values:
        shards.settings.expect(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        return super().read_config(shards, given)

    def write_config(self, config: GPT2Config, split: int) -> Values:
        return super().write_config(config, split) | {
            "architectures": ["GPT2LMHeadModel"],
            "bos_token_id": first_or_none(config.eos_token_id),
        }


DIALECTS = (HubGPT2(),)
