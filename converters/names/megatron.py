"""The names that GLM, ChatGLM and SwissArmyTransformer inherit from Megatron-LM."""

from jaxmp.converters.names.table import QKV, Fused, Table, layer

LAYER = "transformer.layers.{}."
FIRST_OUTPUT = "transformer.layers.0.attention.dense.weight"
FIRST_UP = "transformer.layers.0.mlp.dense_h_to_4h.weight"
FIRST_DOWN = "transformer.layers.0.mlp.dense_4h_to_h.weight"

BLOCK: Table = {
    "input_layernorm": "attention_norm",
    "attention.query_key_value": Fused(QKV),
    "attention.dense": "attention.output",
    "post_attention_layernorm": "mlp_norm",
    "mlp.dense_h_to_4h": "mlp.up",
    "mlp.dense_4h_to_h": "mlp.down",
}
TRANSFORMER: Table = {
    "transformer.word_embeddings": "embedding",
    **layer(LAYER, BLOCK),
    "transformer.final_layernorm": "norm",
}


def sat_split_axis(vocab_size: int, name: str, usual: int | None) -> int | None:
    """SwissArmyTransformer copies a small embedding table to every rank."""
    if name == "transformer.word_embeddings.weight" and vocab_size < 1000:
        return None
    return usual
