"""The kinds of adapter that a checkpoint may name."""

from jaxmp.models.forecaster import Forecaster
from jaxmp.nn.adapters import Kinds
from jaxmp.nn.lora import LoRA
from jaxmp.nn.prefix import Prefix

ADAPTER_KINDS: Kinds = (LoRA, Prefix, Forecaster)
