"""GLM-4.5 and its successors on the Hub."""

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import HUB_LAYER, HUB_QK_NORMS
from jaxmp.converters.names.rope import rope_settings
from jaxmp.converters.names.sparse import HUB_EXPERTS, PROJECTIONS, HubSparse
from jaxmp.converters.names.table import layer, prefixed
from jaxmp.converters.names.windowed import layer_count
from jaxmp.models.glm4_moe import GLM4MoEConfig

_BLOCK = {
    **HUB_QK_NORMS,
    **HUB_EXPERTS,
    **prefixed("mlp.shared_experts.", PROJECTIONS, "mlp.shared."),
    "mlp.gate.e_score_correction_bias": "mlp.router.choice_bias",
}
_PREDICTION_LAYER_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


class HubGLM4MoE(HubSparse[GLM4MoEConfig]):
    title = "Hugging Face GLM-4.5"
    config_type = GLM4MoEConfig
    model_types = ("glm4_moe",)
    hub_class = "Glm4MoeForCausalLM"
    expert_count_keys = ("n_routed_experts", "num_local_experts")
    has_balance_loss = False
    harmless = (*HubSparse.harmless, *_PREDICTION_LAYER_KEYS)
    names = {**HubSparse.names, **layer(HUB_LAYER, _BLOCK)}
    fields = {
        **HubSparse.fields,
        "vocab_size": ("vocab_size", 151552),
        "norm_eps": ("rms_norm_eps", 1e-5),
        "qkv_bias": ("attention_bias", False),
        "qk_norm": ("use_qk_norm", False),
        "expert_size": ("moe_intermediate_size", 1408),
        "experts_per_token": ("num_experts_per_tok", 8),
        "num_shared_experts": ("n_shared_experts", 1),
        "normalize_routing": ("norm_topk_prob", True),
        "routing_scale": ("routed_scaling_factor", 1.0),
        "expert_groups": ("n_group", 1),
        "groups_per_token": ("topk_group", 1),
    }

    def left_out(self, settings: Settings) -> dict[str, str]:
        """The layers that draft further tokens for speculative decoding are numbered after the model's own."""
        first = layer_count(settings)
        count = max((settings.get(key, int) for key in _PREDICTION_LAYER_KEYS if key in settings), default=1)
        numbers = range(first, first + min(count, first))
        return {f"the next-token-prediction layer model.layers.{n}": rf"^model\.layers\.{n}\." for n in numbers}

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        return super().read_config(shards, given) | {
            "rotary_fraction": rope_settings(settings).get("partial_rotary_factor", float, 0.5),
            "num_dense_layers": settings.get("first_k_dense_replace", int, 1) or None,
        }

    def write_config(self, config: GLM4MoEConfig, split: int) -> Values:
        self.require(config, output_bias=False)
        return super().write_config(config, split) | {
            "moe_intermediate_size": config.expert_width,
            "partial_rotary_factor": min(config.rotary_fraction, 1.0),
            "first_k_dense_replace": config.num_dense_layers or 0,
            "num_nextn_predict_layers": 0,
        }


DIALECTS = (HubGLM4MoE(),)
