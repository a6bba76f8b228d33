"""GLM-4.5 and its successors: dense layers first, then shared experts beside those that a sigmoid router chooses."""

from dataclasses import dataclass

from jaxmp import nn
from jaxmp.models.sparse import SparseConfig
from jaxmp.nn.attention.layer import QKNorm


@dataclass(frozen=True, kw_only=True)
class GLM4MoEConfig(SparseConfig):
    """The defaults are those of GLM-4.5-Air."""

    architecture = "glm4_moe"

    num_experts: int = 128
    experts_per_token: int = 8
    num_shared_experts: int = 1
    num_dense_layers: int | None = 1  # they come first
    normalize_routing: bool = True  # the weights of a token's experts add up to routing_scale
    routing_scale: float = 1.0
    expert_groups: int = 1
    groups_per_token: int = 1  # a token's experts all come from its best groups
    qkv_bias: bool = True
    qk_norm: bool = False
    rotary_fraction: float = 0.5
    rope_theta: float = 1e6
    max_positions: int = 131072

    @property
    def routing(self) -> nn.Routing:
        return nn.Routing(
            scores="sigmoid",
            normalize=self.normalize_routing,
            scale=self.routing_scale,
            bias=True,
            groups=self.expert_groups,
            groups_per_token=self.groups_per_token,
        )

    @property
    def shared_size(self) -> int:
        return self.num_shared_experts * self.expert_width

    @property
    def rotary(self) -> nn.Rotary:
        size = int(self.head_size * min(self.rotary_fraction, 1))
        return nn.Rotary(size=size, theta=self.rope_theta, scaling=self.rope_scaling)

    @property
    def qk_norm_kind(self) -> QKNorm | None:
        return "rms" if self.qk_norm else None

    def is_sparse(self, number: int) -> bool:
        return number >= (self.num_dense_layers or 0)


_AIR = GLM4MoEConfig(
    vocab_size=151552,
    hidden_size=4096,
    num_layers=46,
    num_heads=96,
    num_kv_heads=8,
    head_dim=128,
    mlp_size=10944,
    expert_size=1408,
    eos_token_id=(151329, 151336, 151338),
    pad_token_id=151329,
)

PRESETS = {
    "glm-4.5-air": _AIR,
    "glm-4.5": _AIR.replace(
        hidden_size=5120,
        num_layers=92,
        num_dense_layers=3,
        mlp_size=12288,
        num_experts=160,
        expert_size=1536,
        routing_scale=2.5,
        qk_norm=True,
    ),
}
