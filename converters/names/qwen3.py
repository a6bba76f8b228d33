"""The dense Qwen3 models on the Hub."""

from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import ATTENTION_BIAS, HUB_LAYER, HUB_QK_NORMS
from jaxmp.converters.names.qwen2 import HubQwenLike
from jaxmp.converters.names.table import layer
from jaxmp.models.qwen3 import Qwen3Config


class HubQwen3(HubQwenLike[Qwen3Config]):
    title = "Hugging Face Qwen3"
    config_type = Qwen3Config
    model_types = ("qwen3",)
    hub_class = "Qwen3ForCausalLM"
    names = {**HubQwenLike.names, **layer(HUB_LAYER, HUB_QK_NORMS)}
    fields = {**HubQwenLike.fields, **ATTENTION_BIAS, "head_dim": ("head_dim", 128)}

    def write_config(self, config: Qwen3Config, split: int) -> Values:
        self.require(config, output_bias=config.qkv_bias, mlp_bias=False)
        return super().write_config(config, split)


DIALECTS = (HubQwen3(),)
