"""Llama 4's language model: one routed expert beside a shared one, and attention within chunks in most layers."""

from dataclasses import dataclass

from jaxmp import nn
from jaxmp.models.sparse import SparseConfig
from jaxmp.models.windowed import check_pattern, in_pattern
from jaxmp.nn.attention.layer import QKNorm
from jaxmp.nn.rotary import TemperatureTuning


@dataclass(frozen=True, kw_only=True)
class Llama4Config(SparseConfig):
    """The defaults are those of Llama 4 Scout. The lists of layers are patterns that repeat."""

    architecture = "llama4"

    num_experts: int = 16
    experts_per_token: int = 1
    sparse_layers: tuple[bool, ...] = (True,)
    rotary_layers: tuple[bool, ...] = (True, True, True, False)
    chunked_layers: tuple[bool, ...] = (True, True, True, False)
    attention_chunk: int | None = 8192  # in a chunked layer, a query sees only the tokens of its own chunk
    qk_norm: bool = True  # without weights, in the layers that rotate
    temperature_scale: float = 0.1  # how fast the other layers' attention sharpens with the position; 0 is never
    temperature_interval: int = 8192
    rope_theta: float = 5e5
    max_positions: int = 262144

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pattern("sparse_layers", self.sparse_layers)
        check_pattern("rotary_layers", self.rotary_layers)
        check_pattern("chunked_layers", self.chunked_layers)

    @property
    def routing(self) -> nn.Routing:
        return nn.Routing(scores="sigmoid", normalize=False, weighs_input=True)

    @property
    def shared_size(self) -> int:
        return self.expert_width

    @property
    def rotary(self) -> nn.Rotary:
        return nn.Rotary(size=self.head_size, theta=self.rope_theta, scaling=self.rope_scaling, interleaved=True)

    @property
    def qk_norm_kind(self) -> QKNorm | None:
        return "l2" if self.qk_norm else None

    @property
    def temperature_tuning(self) -> TemperatureTuning | None:
        if not self.temperature_scale:
            return None
        return TemperatureTuning(interval=self.temperature_interval, scale=self.temperature_scale)

    def chunk_of(self, number: int) -> int | None:
        return self.attention_chunk if in_pattern(self.chunked_layers, number) else None

    def rotates(self, number: int) -> bool:
        return in_pattern(self.rotary_layers, number)

    def is_sparse(self, number: int) -> bool:
        return in_pattern(self.sparse_layers, number)


_17B = Llama4Config(
    vocab_size=202048,
    hidden_size=5120,
    num_layers=48,
    num_heads=40,
    num_kv_heads=8,
    head_dim=128,
    mlp_size=16384,
    expert_size=8192,
    bos_token_id=200000,
    eos_token_id=(200001, 200007, 200008),
    pad_token_id=200018,
)

PRESETS = {
    "llama-4-scout": _17B.replace(
        max_positions=10485760, rope_scaling=nn.RopeScaling(kind="llama3", factor=16.0, high_freq_factor=1.0)
    ),
    "llama-4-maverick": _17B.replace(
        max_positions=1048576, num_experts=128, sparse_layers=(False, True), qk_norm=False
    ),
}
