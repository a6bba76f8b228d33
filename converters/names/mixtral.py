"""Mixtral on the Hub."""

from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import HUB_BLOCK, HUB_ENDS, HUB_LAYER
from jaxmp.converters.names.rope import rope_settings
from jaxmp.converters.names.sparse import HubSparse
from jaxmp.converters.names.table import layer, prefixed
from jaxmp.errors import JaxmpError
from jaxmp.models.mixtral import MixtralConfig

# The table has the module's name in transformers 5, which PEFT goes by. Files keep the older one.
_MODULE = ".mlp."
_IN_FILES = ".block_sparse_moe."
_EXPERTS = prefixed("mlp.experts.*.", {"w1": "gate", "w3": "up", "w2": "down"}, "mlp.experts.")


class HubMixtral(HubSparse[MixtralConfig]):
    title = "Hugging Face Mixtral"
    config_type = MixtralConfig
    model_types = ("mixtral",)
    hub_class = "MixtralForCausalLM"
    default_rope_theta = 1e6
    names = {**HUB_ENDS, **layer(HUB_LAYER, {**HUB_BLOCK, "mlp.gate": "mlp.router", **_EXPERTS})}
    fields = {
        **HubSparse.fields,
        "norm_eps": ("rms_norm_eps", 1e-5),
        "experts_per_token": ("num_experts_per_tok", 2),
        "sliding_window": ("sliding_window", None),
    }

    def rename(self, name: str) -> str:
        return super().rename(name).replace(_IN_FILES, _MODULE)

    def export_name(self, name: str) -> str:
        return name.replace(_MODULE, _IN_FILES)

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        rope_settings(settings).expect(partial_rotary_factor=1)
        if settings.get("router_jitter_noise", float, 0):
            raise JaxmpError(
                f"{settings.path} sets router_jitter_noise, which is not supported. It only adds noise in training, "
                "so set it to 0: the model's outputs stay the same."
            )
        return super().read_config(shards, given)

    def write_config(self, config: MixtralConfig, split: int) -> Values:
        self.require(config, qkv_bias=False, output_bias=False)
        return super().write_config(config, split) | {"intermediate_size": config.expert_width}


DIALECTS = (HubMixtral(),)
