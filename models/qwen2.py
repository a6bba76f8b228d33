"""Qwen2 and Qwen2.5: the LLaMA decoder, with biases on the query, key and value."""

from dataclasses import dataclass

from jaxmp.models.llama import sized
from jaxmp.models.windowed import WindowedConfig


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(WindowedConfig):
    """The defaults are those of Qwen2 and Qwen2.5."""

    architecture = "qwen2"

    qkv_bias: bool = True
    norm_eps: float = 1e-6
    rope_theta: float = 1e6
    max_positions: int = 32768


# The base models. The instruction-tuned ones have the same shapes.
_7B = Qwen2Config(
    vocab_size=152064,
    hidden_size=3584,
    num_layers=28,
    num_heads=28,
    num_kv_heads=4,
    mlp_size=18944,
    max_positions=131072,
    bos_token_id=151643,
    eos_token_id=(151643,),
)
_SMALL = _7B.replace(vocab_size=151936, tie_embeddings=True, max_positions=32768)
_LARGE = _7B.replace(norm_eps=1e-5)

PRESETS = {
    "qwen2.5-0.5b": sized(_SMALL, size=896, layers=24, heads=14, kv_heads=2, mlp=4864),
    "qwen2.5-1.5b": sized(_SMALL.replace(max_positions=131072), size=1536, layers=28, heads=12, kv_heads=2, mlp=8960),
    "qwen2.5-3b": sized(_SMALL, size=2048, layers=36, heads=16, kv_heads=2, mlp=11008),
    "qwen2.5-7b": _7B,
    "qwen2.5-14b": sized(_LARGE, size=5120, layers=48, heads=40, kv_heads=8, mlp=13824),
    "qwen2.5-32b": sized(_LARGE, size=5120, layers=64, heads=40, kv_heads=8, mlp=27648),
    "qwen2.5-72b": sized(_LARGE, size=8192, layers=80, heads=64, kv_heads=8, mlp=29568),
}
