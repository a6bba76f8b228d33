"""The architectures. `jaxmp.init(preset("llama-7b").build, mesh=mesh)` makes a fresh one.

A family is a module of this package. It defines a `Config` with an `architecture`, and may have a dict of `PRESETS`.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from types import MappingProxyType, ModuleType

from jaxmp.errors import unknown
from jaxmp.models.base import Output
from jaxmp.models.bert import Bert, BertConfig
from jaxmp.models.chatglm import ChatGLM, ChatGLMConfig
from jaxmp.models.config import Config
from jaxmp.models.glm import GLM, GLMConfig
from jaxmp.models.glm4 import GLM4, GLM4Config
from jaxmp.models.glm4_moe import GLM4MoEConfig
from jaxmp.models.gpt2 import GPT2, GPT2Config
from jaxmp.models.llama import Llama, LlamaConfig
from jaxmp.models.llama4 import Llama4Config
from jaxmp.models.mistral import MistralConfig
from jaxmp.models.mixtral import MixtralConfig
from jaxmp.models.qwen2 import Qwen2Config
from jaxmp.models.qwen3 import Qwen3Config
from jaxmp.models.qwen3_moe import Qwen3MoEConfig
from jaxmp.models.smollm3 import SmolLM3Config
from jaxmp.models.t5 import T5, T5Config

__all__ = [
    "GLM",
    "GLM4",
    "GPT2",
    "T5",
    "Bert",
    "BertConfig",
    "ChatGLM",
    "ChatGLMConfig",
    "GLM4Config",
    "GLM4MoEConfig",
    "GLMConfig",
    "GPT2Config",
    "Llama",
    "Llama4Config",
    "LlamaConfig",
    "MistralConfig",
    "MixtralConfig",
    "Output",
    "Qwen2Config",
    "Qwen3Config",
    "Qwen3MoEConfig",
    "SmolLM3Config",
    "T5Config",
    "preset",
]


def _configs_of(module: ModuleType) -> list[type[Config]]:
    """Those that `module` itself defines, with an architecture of their own."""
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Config)]
    return [cls for cls in classes if cls.__module__ == module.__name__ and "architecture" in vars(cls)]


_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]

# By the name that a checkpoint stores.
CONFIGS: Mapping[str, type[Config]] = MappingProxyType(
    {config.architecture: config for module in _MODULES for config in _configs_of(module)}
)
PRESETS: Mapping[str, Config] = MappingProxyType(
    {name: config for module in _MODULES for name, config in getattr(module, "PRESETS", {}).items()}
)


def preset(name: str, **changes: object) -> Config:
    """The config of a released model, such as "glm-10b-chinese", with `changes` to its fields."""
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name].replace(**changes)
