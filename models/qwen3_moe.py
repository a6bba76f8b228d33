"""Qwen3-MoE: Qwen3's decoder, with many narrow experts."""

from dataclasses import dataclass

from jaxmp import nn
from jaxmp.models.sparse import SparseConfig
from jaxmp.models.windowed import check_pattern, in_pattern
from jaxmp.nn.attention.layer import QKNorm


@dataclass(frozen=True, kw_only=True)
class Qwen3MoEConfig(SparseConfig):
    """The defaults are those of the released models."""

    architecture = "qwen3_moe"

    num_experts: int = 128
    experts_per_token: int = 8
    normalize_routing: bool = True  # the weights of a token's experts add up to 1
    sparse_layers: tuple[bool, ...] = (True,)  # which layers have experts: a pattern that repeats
    sliding_window: int | None = None  # how many tokens a query sees, its own included
    norm_eps: float = 1e-6
    rope_theta: float = 1e6
    max_positions: int = 40960

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pattern("sparse_layers", self.sparse_layers)

    @property
    def routing(self) -> nn.Routing:
        return nn.Routing(normalize=self.normalize_routing)

    @property
    def qk_norm_kind(self) -> QKNorm:
        return "rms"

    def window_of(self, number: int) -> int | None:
        return self.sliding_window

    def is_sparse(self, number: int) -> bool:
        return in_pattern(self.sparse_layers, number)


_30B = Qwen3MoEConfig(
    vocab_size=151936,
    hidden_size=2048,
    num_layers=48,
    num_heads=32,
    num_kv_heads=4,
    head_dim=128,
    mlp_size=6144,
    expert_size=768,
    bos_token_id=151643,
    eos_token_id=(151645, 151643),
)

PRESETS = {
    "qwen3-30b-a3b": _30B,
    "qwen3-235b-a22b": _30B.replace(hidden_size=4096, num_layers=94, num_heads=64, mlp_size=12288, expert_size=1536),
}
