"""Mistral on the Hub. transformers calls it `ministral` if only some layers have the window."""

from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.windowed import HubWindowed, sliding_flags
from jaxmp.models.mistral import MistralConfig


class HubMistral(HubWindowed[MistralConfig]):
    title = "Hugging Face Mistral (mistral, ministral)"
    config_type = MistralConfig
    model_types = ("mistral", "ministral")
    hub_class = "MistralForCausalLM"
    default_kv_heads = 8
    default_max_positions = 131072

    def write_config(self, config: MistralConfig, split: int) -> Values:
        self.require(config, qkv_bias=False, output_bias=False, mlp_bias=False)
        values = super().write_config(config, split)
        if len(set(sliding_flags(config))) > 1:
            return values | {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
        del values["layer_types"]
        return values


DIALECTS = (HubMistral(),)
