"""Qwen2 and Qwen2.5 on the Hub, and what Qwen3 shares with them."""

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.windowed import HubWindowed, sliding_flags
from jaxmp.models.qwen2 import Qwen2Config
from jaxmp.models.windowed import WindowedConfig


class HubQwenLike[C: WindowedConfig](HubWindowed[C]):
    """`use_sliding_window` turns the window on, for the layers from `max_window_layers` on."""

    harmless = (*HubWindowed.harmless, "max_window_layers")  # `layer_types` takes its place
    default_kv_heads = 32
    fields = {**HubWindowed.fields, "vocab_size": ("vocab_size", 151936)}

    def window(self, settings: Settings) -> int | None:
        window = super().window(settings)
        return window if settings.get("use_sliding_window", bool, False) else None

    def sliding_by_default(self, settings: Settings, count: int) -> list[bool]:
        first = settings.get("max_window_layers", int, 28)
        return [number >= first for number in range(count)]

    def read_config(self, shards: Shards, given: Values) -> Values:
        shards.settings.expect(use_mrope=False)
        return super().read_config(shards, given)

    def write_config(self, config: C, split: int) -> Values:
        sliding = sliding_flags(config)
        return super().write_config(config, split) | {
            "use_sliding_window": any(sliding),
            "max_window_layers": sliding.index(True) if any(sliding) else config.num_layers,
        }


class HubQwen2(HubQwenLike[Qwen2Config]):
    title = "Hugging Face Qwen2"
    config_type = Qwen2Config
    model_types = ("qwen2",)
    hub_class = "Qwen2ForCausalLM"

    def write_config(self, config: Qwen2Config, split: int) -> Values:
        self.require(config, qkv_bias=True, output_bias=False, mlp_bias=False)
        return super().write_config(config, split)


DIALECTS = (HubQwen2(),)
