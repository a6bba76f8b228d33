"""ChatGLM's P-tuning v2: a table with the keys and values that precede every layer's own.

Its folder has the base's config.json with `pre_seq_len`, and weights that are the prefix alone, or the base's too.
"""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.files.torch_writer import write_torch
from jaxmp.converters.layouts import hub
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards, unwrapped
from jaxmp.data.files import write_json
from jaxmp.errors import JaxmpError, some
from jaxmp.tensor import Tensor

ARCHITECTURES = ("chatglm", "glm4")
_ENCODER = "transformer.prefix_encoder."
_TABLE = f"{_ENCODER}embedding.weight"
_PROJECTION = [f"{_ENCODER}trans.{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")]
_ADAPTER = "layers.*.attention.prefix"


def is_prefix_only(folder: Path) -> bool:
    if not (folder / "config.json").is_file() or "pre_seq_len" not in Settings.read(folder / "config.json"):
        return False
    shards = hub.find(folder, None, None)
    return shards is not None and all(unwrapped(name).startswith(_ENCODER) for name in shards.names)


def base_of(folder: Path) -> str | None:
    return Settings.read(folder / "config.json").get("_name_or_path", str, None) or None


def read_ptuning(folder: Path, base: Checkpoint) -> Checkpoint:
    """`base` with the prefix that `folder` holds."""
    shards = hub.find(folder, None, None)
    assert shards is not None
    return with_prefix(base, shards.renamed(unwrapped).ranks[0].tensors, folder)


def split_off_prefix(shards: Shards) -> tuple[Shards, dict[str, Tensor]]:
    """A whole checkpoint's base, and the tensors of its prefix if it has one."""
    if shards.layout != "hf":
        return shards, {}
    (file,) = shards.ranks
    prefix = {name: tensor for name, tensor in file.tensors.items() if name.startswith(_ENCODER)}
    rest = {name: tensor for name, tensor in file.tensors.items() if name not in prefix}
    return dataclasses.replace(shards, ranks=[dataclasses.replace(file, tensors=rest)]), prefix


def with_prefix(base: Checkpoint, encoder: Mapping[str, Tensor], folder: Path) -> Checkpoint:
    if base.config.architecture not in ARCHITECTURES:
        raise JaxmpError(f"{folder} holds a P-tuning prefix for a ChatGLM, but {base.folder} is none.")
    table = _table_of(encoder, folder)
    layers = base.config.num_layers
    heads, head_dim, _ = base.tensors["params.layers.0.attention.key.weight"].shape
    shape = (layers, 2, heads, head_dim)
    if table.ndim != 2 or table.shape[1] != math.prod(shape):
        raise JaxmpError(f"The P-tuning prefix in {folder} does not fit {base.folder}. Is that its base?")
    by_layer = table.reshape(-1, *shape).transpose(1, 2, 3, 0, 4)  # [layers, 2, heads, length, head_dim]
    tensors = {}
    for layer, (keys, values) in enumerate(by_layer):
        tensors[f"params.layers.{layer}.attention.prefix.keys"] = Tensor.of(keys)
        tensors[f"params.layers.{layer}.attention.prefix.values"] = Tensor.of(values)
    adapted = {"adapters": {_ADAPTER: {"length": len(table)}}, "trained": [f"{_ADAPTER}.keys", f"{_ADAPTER}.values"]}
    return dataclasses.replace(base, tensors=base.tensors | tensors, adapted=adapted)


def _table_of(encoder: Mapping[str, Tensor], folder: Path) -> np.ndarray:
    """With `prefix_projection`, the table goes through an MLP, which is applied here once and for all."""
    if set(encoder) not in ({_TABLE}, {_TABLE, *_PROJECTION}):
        raise JaxmpError(f"{folder} holds {some(list(encoder))}, which is not the prefix of ChatGLM's P-tuning v2.")
    table = encoder[_TABLE].read().astype(np.float32)
    if len(encoder) == 1:
        return table
    first, first_bias, second, second_bias = (encoder[name].read().astype(np.float32) for name in _PROJECTION)
    return np.tanh(table @ first.T + first_bias) @ second.T + second_bias


def has_only_a_prefix(source: Checkpoint) -> bool:
    adapters = source.adapted.get("adapters", {})
    only_the_prefix = all(path.startswith(_ADAPTER) for path in source.adapted.get("trained", ()))
    return source.config.architecture in ARCHITECTURES and list(adapters) == [_ADAPTER] and only_the_prefix


def plan_ptuning(source: Checkpoint) -> dict[str, Tensor]:
    layers = [
        [source.tensors[f"params.layers.{layer}.attention.prefix.{name}"].read() for name in ("keys", "values")]
        for layer in range(source.config.num_layers)
    ]
    by_position = np.array(layers).transpose(3, 0, 1, 2, 4)
    return {_TABLE: Tensor.of(by_position.reshape(len(by_position), -1))}


def write_ptuning(folder: Path, tensors: Mapping[str, Tensor], base: str | None) -> None:
    write_torch({folder / "pytorch_model.bin": tensors})
    length, _ = tensors[_TABLE].shape
    settings = {"model_type": "chatglm", "_name_or_path": base, "pre_seq_len": length, "prefix_projection": False}
    write_json(folder / "config.json", settings)
