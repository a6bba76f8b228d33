"""SmolLM3: the LLaMA decoder, with no rotary positions in every fourth layer."""

from dataclasses import dataclass

from jaxmp.models.windowed import WindowedConfig, check_pattern, in_pattern


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(WindowedConfig):
    """The defaults are those of SmolLM3-3B."""

    architecture = "smollm3"

    rotary_layers: tuple[bool, ...] = (True, True, True, False)  # which layers rotate: a pattern that repeats
    norm_eps: float = 1e-6
    rope_theta: float = 5e6
    max_positions: int = 65536
    tie_embeddings: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pattern("rotary_layers", self.rotary_layers)

    def rotates(self, number: int) -> bool:
        return in_pattern(self.rotary_layers, number)


PRESETS = {
    "smollm3-3b": SmolLM3Config(
        vocab_size=128256,
        hidden_size=2048,
        num_layers=36,
        num_heads=16,
        num_kv_heads=4,
        mlp_size=11008,
        bos_token_id=128000,
        eos_token_id=(128012,),
        pad_token_id=128004,
    ),
}
