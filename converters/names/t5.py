"""T5, Flan-T5 and mT5 on the Hub."""

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Dialect, Values, read_activation, write_activation
from jaxmp.converters.names.table import Row, Table, Tied, prefixed
from jaxmp.models.t5 import T5Config

_ATTENTION: Table = {"q": "query", "k": "key", "v": "value", "o": "output"}
_MLP: Table = {"wi": "up", "wo": "down"}
_GATED_MLP: Table = {"wi_0": "gate", "wi_1": "up", "wo": "down"}


def _block(side: str, gated: bool) -> Table:
    """transformers numbers the sublayers of a block, so the MLP's number is one higher in the decoder."""
    rows = {**prefixed("0.SelfAttention.", _ATTENTION, "attention."), "0.layer_norm": "attention_norm"}
    if side == "decoder":
        rows.update(prefixed("1.EncDecAttention.", _ATTENTION, "cross_attention."))
        rows["1.layer_norm"] = "cross_attention_norm"
    number = 2 if side == "decoder" else 1
    rows.update(prefixed(f"{number}.DenseReluDense.", _GATED_MLP if gated else _MLP, "mlp."))
    rows[f"{number}.layer_norm"] = "mlp_norm"
    return rows


def _stack(side: str, gated: bool) -> Table:
    """The names of the "encoder" or the "decoder"."""
    return {
        f"{side}.embed_tokens": Tied("embedding"),
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight": f"{side}.position_bias",
        **prefixed(side + ".block.{}.layer.", _block(side, gated), side + ".layers.{}."),
        f"{side}.final_layer_norm": f"{side}.norm",
    }


class HubT5(Dialect[T5Config]):
    title = "T5, Flan-T5 and mT5"
    config_type = T5Config
    model_types = ("t5", "mt5")
    peft_task = "SEQ_2_SEQ_LM"
    buffers = r"EncDecAttention\.relative_attention_bias"  # in early uploads, and never used
    harmless = ("n_positions", "initializer_factor", "classifier_dropout", "is_decoder")
    fields = {
        "vocab_size": "vocab_size",
        "hidden_size": "d_model",
        "num_layers": "num_layers",
        "num_decoder_layers": ("num_decoder_layers", None),
        "num_heads": "num_heads",
        "head_dim": "d_kv",
        "mlp_size": "d_ff",
        "num_buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "dropout": ("dropout_rate", 0.1),
        "decoder_start_token_id": ("decoder_start_token_id", 0),
    }

    def table(self, config: T5Config, shards: Shards | None = None) -> Table:
        names: dict[str, Row] = {
            "shared": "embedding",
            **_stack("encoder", config.gated),
            **_stack("decoder", config.gated),
            "lm_head": Tied("embedding", "head", written=not config.scales_output),
        }
        # safetensors keeps one name of a shared tensor, and not always the first.
        if shards is not None and "shared.weight" not in shards.names and shards.has("embed_tokens"):
            del names["shared"]
            for name in ("encoder.embed_tokens", "decoder.embed_tokens"):
                if shards.has(f"^{name}"):
                    names[name] = "embedding"
        return names

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        multilingual = settings.get("model_type", str) == "mt5"
        kind = settings.get("feed_forward_proj", str, "gated-gelu" if multilingual else "relu")
        # transformers 5 marks every T5 as tied, so the weights decide, and stores the scaling apart.
        marked_tied = settings.get("tie_word_embeddings", bool, True)
        scaled = not multilingual and settings.get("scale_decoder_outputs", bool, marked_tied)
        may_be_tied = marked_tied or ("scale_decoder_outputs" in settings and shards.has("^lm_head"))
        embedding = next((name for name in shards.names if name.endswith(("shared.weight", "embed_tokens.weight"))), "")
        tied = may_be_tied and shards.ties("lm_head.weight", embedding)
        # transformers derives these two from `kind`, and then lets the file's own values replace them.
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        return super().read_config(shards, given) | {
            "gated": settings.get("is_gated_act", bool, kind.startswith("gated-")),
            "activation": read_activation(settings.get("dense_act_fn", str, activation)),
            "tie_embeddings": tied,
            "scale_output": None if scaled == tied else scaled,
        }

    def write_config(self, config: T5Config, split: int) -> Values:
        kind = write_activation(config.activation)
        if config.gated:
            kind = "gated-gelu" if kind == "gelu_new" else f"gated-{kind}"
        return super().write_config(config, split) | {
            "architectures": ["T5ForConditionalGeneration"],
            "is_encoder_decoder": True,
            "feed_forward_proj": kind,
            "dense_act_fn": write_activation(config.activation),  # "gated-gelu" alone would mean the tanh form
            "tie_word_embeddings": config.scales_output,  # the key from which transformers takes the scaling
            "scale_decoder_outputs": config.scales_output,
        }


DIALECTS = (HubT5(),)
