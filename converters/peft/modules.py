"""A model's modules under the names by which PEFT knows them."""

import dataclasses

from jaxmp.converters import names
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.entries import Entry, Part, expand, parts_of
from jaxmp.converters.names.dialect import Dialect
from jaxmp.converters.skeleton import skeleton_of
from jaxmp.models.config import Config
from jaxmp.sharding.axes import ROUTER_LOGITS


def hub_dialects(config: Config) -> list[Dialect[Config]]:
    """The forms that the model has on the Hub. ChatGLM2 and its successors have an original one and transformers'."""
    own = [dialect for dialect in names.DIALECTS if dialect.config_type is type(config)]
    return [dialect for dialect in own if dialect.layout == "hf"]


def entries_of(source: Checkpoint, dialect: Dialect[Config]) -> dict[str, Entry]:
    """The PyTorch model's tensors, by name."""
    parts = parts_of(skeleton_of(source.config, source.skeleton).shapes)
    return {entry.name: entry for entry in expand(dialect.table(source.config), parts)}


def linears_among(entries: dict[str, Entry]) -> dict[str, Entry]:
    """The weights of the linear layers, by the name of their module."""
    linears = {}
    for name, entry in entries.items():
        is_matrix = name.endswith(".weight") and len(entry.shape) == 2
        if is_matrix and entry.parts[0].axes[0] not in ("vocab", "positions", ROUTER_LOGITS):
            linears[name.removesuffix(".weight")] = entry
    return linears


def lora_path(weight: Part) -> str:
    return weight.path.removesuffix("weight") + "lora"


def output_dims(weight: Part) -> int:
    return 2 if weight.axes[1] == "head_dim" else 1


def entry_of_b(entry: Entry, rank: int) -> Entry:
    """B is laid out as the weight would be if the layer had `rank` inputs."""
    parts = []
    for part in entry.parts:
        dims = output_dims(part)
        parts.append(Part(part.path, (*part.shape[:dims], rank), (*part.axes[:dims], "rank")))
    return dataclasses.replace(entry, parts=tuple(parts))
