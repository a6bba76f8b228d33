"""The names by which PEFT's users know a model's modules, and the ends of our paths that they stand for."""

_QKV = ("query", "key", "value")
_GATE_UP = ("gate", "up")
_NAMES = {
    # LLaMA and transformers' GLM-4
    "q_proj": ("query",),
    "k_proj": ("key",),
    "v_proj": ("value",),
    "o_proj": ("output",),
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "gate_up_proj": _GATE_UP,
    "embed_tokens": ("embedding",),
    "lm_head": ("head",),
    "input_layernorm": ("attention_norm",),
    "post_attention_layernorm": ("mlp_norm",),
    # Mixtral's experts
    "w1": ("gate",),
    "w2": ("down",),
    "w3": ("up",),
    # GLM and ChatGLM
    "query_key_value": _QKV,
    "dense": ("output",),
    "dense_h_to_4h": _GATE_UP,
    "dense_4h_to_h": ("down",),
    "word_embeddings": ("embedding",),
    "output_layer": ("head",),
    # GPT-2
    "c_attn": _QKV,
    "c_fc": ("up",),
    "c_proj": ("output", "down"),
    "attn.c_proj": ("output",),
    "mlp.c_proj": ("down",),
    "wte": ("embedding",),
    # T5
    "q": ("query",),
    "k": ("key",),
    "v": ("value",),
    "o": ("output",),
    "wi": ("up",),
    "wi_0": ("gate",),
    "wi_1": ("up",),
    "wo": ("down",),
    "shared": ("embedding",),
}
_PARENTS = ("self_attn.", "self_attention.", "attn.", "mlp.", "feed_forward.", "block_sparse_moe.")
# The parts of a mixture of experts. Within one, a name stands only for that part's layers.
_SPARSE_PARTS = {"experts": "experts", "shared_experts": "shared", "shared_expert": "shared"}


def our_names(name: str) -> tuple[str, ...]:
    """Empty if `name` is not one of PEFT's."""
    for parent in ("", *_PARENTS):
        if not name.startswith(parent):
            continue
        own = name.removeprefix(parent)
        part, _, layer = own.partition(".")
        if own in _NAMES:
            return _NAMES[own]
        if part in _SPARSE_PARTS and layer in _NAMES:
            return tuple(f"{_SPARSE_PARTS[part]}.{ours}" for ours in _NAMES[layer])
    return ()
