"""Mixtral: Mistral's decoder, with eight experts in each layer."""

from dataclasses import dataclass

from jaxmp.models.sparse import SparseConfig


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(SparseConfig):
    """The defaults are those of the released models, which have no sliding window."""

    architecture = "mixtral"

    num_experts: int = 8
    experts_per_token: int = 2
    rope_theta: float = 1e6
    sliding_window: int | None = None  # how many tokens a query sees, its own included

    def window_of(self, number: int) -> int | None:
        return self.sliding_window


_8X7B = MixtralConfig(
    vocab_size=32000,
    hidden_size=4096,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    mlp_size=14336,
    max_positions=32768,
    bos_token_id=1,
    eos_token_id=(2,),
)

PRESETS = {
    "mixtral-8x7b": _8X7B,
    "mixtral-8x22b": _8X7B.replace(hidden_size=6144, num_layers=56, num_heads=48, mlp_size=16384, max_positions=65536),
}
