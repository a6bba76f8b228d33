"""SmolLM3 on the Hub."""

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import HubLlama
from jaxmp.converters.names.windowed import HubWindowed, layer_count, per_layer, sliding_flags
from jaxmp.errors import whole_number
from jaxmp.models.smollm3 import SmolLM3Config
from jaxmp.models.windowed import shortest_pattern


class HubSmolLM3(HubWindowed[SmolLM3Config]):
    title = "Hugging Face SmolLM3"
    config_type = SmolLM3Config
    model_types = ("smollm3",)
    hub_class = "SmolLM3ForCausalLM"
    harmless = (*HubWindowed.harmless, "max_window_layers", "use_sliding_window")  # `layer_types` takes their place
    default_window = None
    default_kv_heads = 4
    default_rope_theta = 2e6
    tied_by_default = True
    fields = {**HubLlama.fields, "vocab_size": ("vocab_size", 128256)}

    def sliding_by_default(self, settings: Settings, count: int) -> list[bool]:
        slides = settings.get("use_sliding_window", bool, False)
        return [slides and not rotates for rotates in read_rotary_layers(settings)]

    def read_config(self, shards: Shards, given: Values) -> Values:
        values = super().read_config(shards, given)
        return values | {"rotary_layers": shortest_pattern(read_rotary_layers(shards.settings))}

    def write_config(self, config: SmolLM3Config, split: int) -> Values:
        self.require(config, output_bias=config.qkv_bias)  # one key stands for both
        return super().write_config(config, split) | {
            "use_sliding_window": any(sliding_flags(config)),
            "no_rope_layers": [int(config.rotates(number)) for number in range(config.num_layers)],
        }


def read_rotary_layers(settings: Settings) -> list[bool]:
    """Whether each layer rotates. Despite its name, `no_rope_layers` has a 1 for those that do."""
    key = "no_rope_layer_interval"
    interval = whole_number(f"{key!r} in {settings.path}", settings.get(key, int, 4))
    listed = per_layer(settings, "no_rope_layers", (0, 1))
    if listed is not None:
        return [bool(entry) for entry in listed]
    return [(number + 1) % interval != 0 for number in range(layer_count(settings))]


DIALECTS = (HubSmolLM3(),)
