"""Qwen3-MoE on the Hub."""

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import ATTENTION_BIAS, HUB_LAYER, HUB_QK_NORMS
from jaxmp.converters.names.rope import rope_settings
from jaxmp.converters.names.sparse import HUB_EXPERTS, HubSparse, layer_numbers, positive
from jaxmp.converters.names.table import layer
from jaxmp.converters.names.windowed import layer_count
from jaxmp.models.qwen3_moe import Qwen3MoEConfig
from jaxmp.models.windowed import shortest_pattern


class HubQwen3MoE(HubSparse[Qwen3MoEConfig]):
    title = "Hugging Face Qwen3-MoE"
    config_type = Qwen3MoEConfig
    model_types = ("qwen3_moe",)
    hub_class = "Qwen3MoeForCausalLM"
    expert_count_keys = ("num_experts", "num_local_experts")
    default_kv_heads = 4
    default_max_positions = 32768
    harmless = (*HubSparse.harmless, "max_window_layers")  # transformers gives every layer the window
    names = {**HubSparse.names, **layer(HUB_LAYER, {**HUB_QK_NORMS, **HUB_EXPERTS})}
    fields = {
        **HubSparse.fields,
        **ATTENTION_BIAS,
        "vocab_size": ("vocab_size", 151936),
        "mlp_size": ("intermediate_size", 6144),
        "expert_size": ("moe_intermediate_size", 768),
        "experts_per_token": ("num_experts_per_tok", 8),
        "normalize_routing": ("norm_topk_prob", False),
    }

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        rope_settings(settings).expect(partial_rotary_factor=1)
        return super().read_config(shards, given) | {
            "sliding_window": _read_window(settings),
            "sparse_layers": shortest_pattern(_read_sparse_layers(settings)),
        }

    def write_config(self, config: Qwen3MoEConfig, split: int) -> Values:
        self.require(config, output_bias=config.qkv_bias)  # one key stands for both
        return super().write_config(config, split) | {
            "moe_intermediate_size": config.expert_width,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [number for number in range(config.num_layers) if not config.is_sparse(number)],
            "use_sliding_window": config.sliding_window is not None,
            "sliding_window": config.sliding_window,
        }


def _read_window(settings: Settings) -> int | None:
    window = settings.get("sliding_window", int, None)
    if not settings.get("use_sliding_window", bool, False):
        return None
    return window if "sliding_window" in settings.values else 4096


def _read_sparse_layers(settings: Settings) -> list[bool]:
    step = positive(settings, "decoder_sparse_step", 1)
    dense = layer_numbers(settings, "mlp_only_layers")
    return [(number + 1) % step == 0 and number not in dense for number in range(layer_count(settings))]


DIALECTS = (HubQwen3MoE(),)
