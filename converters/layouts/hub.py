"""Hugging Face folders: `config.json`, and safetensors or .bin weights, whole or in parts with an index."""

from collections.abc import Mapping
from pathlib import Path

from jaxmp.converters.files import TensorFile
from jaxmp.converters.files.safetensors import read_safetensors, write_safetensors
from jaxmp.converters.files.torch_reader import read_torch
from jaxmp.converters.layouts import zero3
from jaxmp.converters.layouts.generation import read_generation
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards, check_gathered, is_ungathered
from jaxmp.data.files import inside, write_json
from jaxmp.errors import JaxmpError, some
from jaxmp.tensor import Tensor

PART_BYTES = 5 * 10**9
_SAFETENSORS = "model.safetensors"
_SAFETENSORS_INDEX = "model.safetensors.index.json"
_BIN = "pytorch_model.bin"
_BIN_INDEX = "pytorch_model.bin.index.json"


def find(folder: Path, file: Path | None, tag: str | None) -> Shards | None:
    if file is None:
        file = _weights_in(folder)
    elif "-of-" in file.name:
        file = _index_of(file)
    states = zero3.find_states(folder) if (folder / "config.json").exists() else None
    if file is None and states is None:
        return None
    settings = Settings.read(folder / "config.json")
    # Chat models often list their further stop tokens only here.
    generation = read_generation(folder)
    settings.values["generation_eos_token_id"] = generation.get("eos_token_id")
    weights = None if file is None else _read_whole_or_parts(file)
    if states is not None and (weights is None or is_ungathered(weights)):
        weights = zero3.read_states(states)
    assert weights is not None
    check_gathered(weights)
    return Shards("hf", folder, [weights], settings, [folder], generation=generation)


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and _weights_in(folder) is not None


def _read_whole_or_parts(file: Path) -> TensorFile:
    return _read_parts(file) if file.suffix == ".json" else read_weights(file)


def read_weights(path: Path) -> TensorFile:
    return read_safetensors(path) if path.suffix == ".safetensors" else read_torch(path)


def write(folder: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, object]) -> None:
    parts = _into_parts(tensors)
    if len(parts) == 1:
        write_safetensors(folder / _SAFETENSORS, tensors)
    else:
        weight_map = {}
        for number, part in enumerate(parts, 1):
            file = f"model-{number:05d}-of-{len(parts):05d}.safetensors"
            write_safetensors(folder / file, part)
            weight_map.update(dict.fromkeys(part, file))
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        write_json(folder / _SAFETENSORS_INDEX, {"metadata": metadata, "weight_map": weight_map})
    write_json(folder / "config.json", settings)


def _weights_in(folder: Path) -> Path | None:
    """The file of weights or the index that transformers would choose."""
    for name in (_SAFETENSORS, _SAFETENSORS_INDEX, _BIN, _BIN_INDEX):
        if (folder / name).exists():
            return folder / name
    parts = sorted(folder.glob("*-of-*.*"))
    return _index_of(parts[0]) if parts else None


def _index_of(part: Path) -> Path:
    index = part.with_name(_SAFETENSORS_INDEX if part.suffix == ".safetensors" else _BIN_INDEX)
    if not index.exists():
        raise JaxmpError(f"{part} is one part of several, but {index} is missing. Download it too.")
    return index


def _read_parts(index: Path) -> TensorFile:
    """Only `weight_map` is trusted: released indexes have wrong totals and irregular numbering."""
    weight_map = Settings.read(index).get("weight_map", dict)
    files = {name: inside(index.parent, file, index) for name, file in weight_map.items()}
    parts = {path: read_weights(path) for path in dict.fromkeys(files.values())}
    remedy = "The file is a duplicate of another part, or from another checkpoint. Download it again."
    for path, part in parts.items():
        if lacking := [name for name, file in files.items() if file == path and name not in part.tensors]:
            raise JaxmpError(f"{some(lacking)} is missing from {path}, where {index.name} puts it. {remedy}")
    tensors: dict[str, Tensor] = {}
    for path, part in parts.items():
        if twice := [name for name in part.tensors if files.get(name, path) != path or name in tensors]:
            raise JaxmpError(f"{some(twice)} is in {path} and in another part too. {remedy}")
        tensors |= part.tensors
    return TensorFile(index, tensors)


def _into_parts(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Consecutive groups of at most `PART_BYTES`, unless one tensor is larger."""
    parts: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room or not parts:
            parts.append({})
            room = PART_BYTES
        parts[-1][name] = tensor
        room -= tensor.nbytes
    return parts
