"""Qwen3: the LLaMA decoder, with an RMSNorm on each head's queries and keys."""

from dataclasses import dataclass

from jaxmp.models.llama import sized
from jaxmp.models.windowed import WindowedConfig
from jaxmp.nn.attention.layer import QKNorm


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(WindowedConfig):
    """The defaults are those of the dense Qwen3 models."""

    architecture = "qwen3"

    norm_eps: float = 1e-6
    rope_theta: float = 1e6
    max_positions: int = 40960

    @property
    def qk_norm_kind(self) -> QKNorm:
        return "rms"


_8B = Qwen3Config(
    vocab_size=151936,
    hidden_size=4096,
    num_layers=36,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    mlp_size=12288,
    bos_token_id=151643,
    eos_token_id=(151645, 151643),
)
_TIED = _8B.replace(tie_embeddings=True)

PRESETS = {
    "qwen3-0.6b": sized(_TIED, size=1024, layers=28, heads=16, kv_heads=8, mlp=3072),
    "qwen3-1.7b": sized(_TIED, size=2048, layers=28, heads=16, kv_heads=8, mlp=6144),
    "qwen3-4b": sized(_TIED, size=2560, layers=36, heads=32, kv_heads=8, mlp=9728),
    "qwen3-8b": _8B,
    "qwen3-14b": sized(_8B, size=5120, layers=40, heads=40, kv_heads=8, mlp=17408),
    "qwen3-32b": sized(_8B, size=5120, layers=64, heads=64, kv_heads=8, mlp=25600),
}
