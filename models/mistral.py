"""Mistral and Ministral: the LLaMA decoder, often with a sliding window."""

from dataclasses import dataclass

from jaxmp.models.windowed import WindowedConfig


@dataclass(frozen=True, kw_only=True)
class MistralConfig(WindowedConfig):
    """The defaults are LLaMA's, so there is no window until `sliding_window` is given."""

    architecture = "mistral"


_7B = MistralConfig(
    vocab_size=32000,
    hidden_size=4096,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    mlp_size=14336,
    max_positions=32768,
    rope_theta=1e6,
    bos_token_id=1,
    eos_token_id=(2,),
)
_NEMO = _7B.replace(vocab_size=131072, hidden_size=5120, num_layers=40, max_positions=131072)

PRESETS = {
    "mistral-7b-v0.1": _7B.replace(rope_theta=1e4, sliding_window=4096),
    "mistral-7b-v0.2": _7B,
    "mistral-7b-v0.3": _7B.replace(vocab_size=32768),
    "mistral-nemo-12b": _NEMO,
    "mistral-small-24b": _NEMO.replace(mlp_size=32768, max_positions=32768, rope_theta=1e8),
    "mistral-large-123b": _7B.replace(
        vocab_size=32768, hidden_size=12288, num_layers=88, num_heads=96, mlp_size=28672, max_positions=131072
    ),
}
