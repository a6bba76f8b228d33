"""Writing a LoRA adapter in PEFT's format."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.entries import Entry, Part
from jaxmp.converters.experts import FusedExperts, fused_among
from jaxmp.converters.files.safetensors import write_safetensors
from jaxmp.converters.names import dialect_for
from jaxmp.converters.names.dialect import Dialect
from jaxmp.converters.peft.experts import INNER, PEFT_VERSION, flattened
from jaxmp.converters.peft.modules import entries_of, entry_of_b, hub_dialects, linears_among, lora_path
from jaxmp.converters.peft.settings import CONFIG, PREFIX, WEIGHTS
from jaxmp.converters.peft.whole_modules import weight_of
from jaxmp.converters.splitting import pack
from jaxmp.data.files import write_json
from jaxmp.errors import JaxmpError, some
from jaxmp.models.config import Config
from jaxmp.nn.paths import general_path
from jaxmp.tensor import Tensor


class _Size(NamedTuple):
    rank: int
    alpha: float


def base_name(source: Checkpoint) -> str | None:
    """The name under which PyTorch finds the base."""
    return source.origin.get("source" if source.origin.get("pytorch") else "hub_name")


def plan_peft(source: Checkpoint) -> tuple[dict[str, Tensor], dict[str, object]]:
    """The tensors and settings of the adapter that `source` has."""
    adapters = source.adapted.get("adapters")
    if not adapters:
        raise JaxmpError(f"{source.folder} has no LoRA adapter. For a whole model, use --to hf.")
    dialect = _dialect_of_base(source)
    entries = entries_of(source, dialect)
    linears = linears_among(entries)
    tensors: dict[str, Tensor] = {}
    sizes: dict[str, _Size] = {}
    for name, entry in linears.items():
        if part_sizes := _adapted_parts(entry, adapters):
            a, b, sizes[name] = _fuse(entry, part_sizes, source.tensors)
            tensors[f"{PREFIX}{name}.lora_A.weight"] = Tensor.of(a)
            tensors[f"{PREFIX}{name}.lora_B.weight"] = Tensor.of(b)
    targets = _target_modules(set(sizes), {*linears, *_expert_modules(entries)})
    transposes_linears = any(linears[name].packing == "transposed" for name in sizes)
    on_experts, expert_sizes = _plan_experts(source, entries, dialect)
    tensors |= on_experts
    sizes |= expert_sizes
    modules = _whole_modules(source, entries, set(sizes))
    whole = {name: entry for module in modules.values() for name, entry in module.items()}
    for name, entry in whole.items():
        weight = weight_of(source, entry)
        tensors[PREFIX + name] = (
            weight.map(np.transpose, weight.shape[::-1]) if entry.packing == "transposed" else weight
        )
    usual, _ = Counter(sizes.values()).most_common(1)[0]
    unusual = {name: size for name, size in sizes.items() if size != usual}
    settings: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": dialect.peft_task,
        "base_model_name_or_path": base_name(source),
        "revision": source.origin.get("revision"),
        "modules_to_save": list(modules) or None,
        "target_modules": targets,
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "rank_pattern": {name: size.rank for name, size in unusual.items()},
        "alpha_pattern": {name: size.alpha for name, size in unusual.items()},
        "lora_dropout": next(iter(adapters.values()))["dropout"],
        "fan_in_fan_out": transposes_linears,
        "bias": "none",
        "inference_mode": True,
    }
    if expert_sizes:
        settings["target_parameters"] = sorted({".".join(name.split(".")[-2:]) for name in expert_sizes})
        settings["lora_dropout"] = 0.0  # PEFT allows none beside `target_parameters`
        settings["peft_version"] = ".".join(map(str, PEFT_VERSION))
    return tensors, settings


def write_peft(folder: Path, tensors: Mapping[str, Tensor], settings: Mapping[str, object]) -> None:
    write_safetensors(folder / WEIGHTS, tensors)
    write_json(folder / CONFIG, settings)


def _dialect_of_base(source: Checkpoint) -> Dialect[Config]:
    """The adapter must name the modules as the PyTorch model that it will be put on does."""
    for dialect in hub_dialects(source.config):
        if dialect.title == source.origin.get("layout"):
            return dialect
    return dialect_for(source.config, "hf")


def _whole_modules(source: Checkpoint, entries: dict[str, Entry], adapted: set[str]) -> dict[str, dict[str, Entry]]:
    """The modules that were trained whole or that differ from the base's, each with all of its tensors by name."""
    paths = {path for path in source.params if source.is_trained(path) or path in source.own_paths}
    changed = {path for path in paths if ".lora." not in path}
    holding = [entry for entry in entries.values() if any(part.path in changed for part in entry.parts)]
    names = {_module_of(entry) for entry in holding}
    # A classification head is ours alone, and PEFT cannot both adapt a module and save it whole.
    savable = [entry for entry in holding if _module_of(entry) not in adapted and not entry.holds_experts]
    placed = {part.path for entry in savable for part in entry.parts}
    if no_place := sorted(path for path in changed if path not in placed or ".pooler." in path):
        raise JaxmpError(f"A PEFT LoRA adapter has no place for {some(no_place)}, which was trained too. Use --to hf.")
    return {name: {key: entry for key, entry in entries.items() if _module_of(entry) == name} for name in sorted(names)}


def _module_of(entry: Entry) -> str:
    return entry.name.rpartition(".")[0]


def _adapted_parts(entry: Entry, adapters: Mapping[str, Mapping[str, int]]) -> dict[str, _Size]:
    """The size of each adapter on the entry's parts, by the adapter's path."""
    sizes = {}
    for path in map(lora_path, entry.parts):
        if settings := adapters.get(general_path(path)):
            sizes[path] = _Size(settings["rank"], settings["alpha"])
    return sizes


def _fuse(
    entry: Entry, sizes: Mapping[str, _Size], tensors: Mapping[str, Tensor]
) -> tuple[np.ndarray, np.ndarray, _Size]:
    """A, B and the size of one adapter that equals those of the entry's parts.

    Their A's are stacked, and B is block-diagonal. PEFT has one scale a layer, so each block takes up the difference.
    """
    a = np.concatenate([tensors[f"{path}.a"].read().reshape(size.rank, -1) for path, size in sizes.items()])
    rank = len(a)
    scale = max(size.alpha / size.rank for size in sizes.values()) or 1
    blocks = []
    column = 0
    for part in entry_of_b(entry, rank).parts:
        block = np.zeros(part.shape, a.dtype)
        path = lora_path(part)
        if size := sizes.get(path):
            own_scale = size.alpha / size.rank
            block[..., column : column + size.rank] = tensors[f"{path}.b"].read() * (own_scale / scale)
            column += size.rank
        blocks.append(block)
    return a, pack(entry, blocks).reshape(-1, rank), _Size(rank, scale * rank)


def _plan_experts(
    source: Checkpoint, entries: dict[str, Entry], dialect: Dialect[Config]
) -> tuple[dict[str, Tensor], dict[str, _Size]]:
    """The adapters on fused tensors of experts, and their sizes by the name of that tensor."""
    adapters = source.adapted["adapters"]
    groups = fused_among(entries.values())
    adapted = [fused for fused in groups if any(_adapted_parts(entry, adapters) for entry in fused.entries)]
    outermost = {fused.module: fused.name for fused in adapted}  # PEFT wraps a module's tensors in this order
    tensors = {}
    sizes = {}
    for fused in adapted:
        a, b, sizes[fused.name] = _fuse_experts(fused, adapters, source.tensors)
        a, b = flattened(a, b, transposed=dialect.transposes_experts)
        wrapper = fused.module if outermost[fused.module] == fused.name else fused.module + INNER
        tensors[f"{PREFIX}{wrapper}.lora_A.weight"] = Tensor.of(a)
        tensors[f"{PREFIX}{wrapper}.lora_B.weight"] = Tensor.of(b)
    return tensors, sizes


def _fuse_experts(
    fused: FusedExperts, adapters: Mapping[str, Mapping[str, int]], tensors: Mapping[str, Tensor]
) -> tuple[np.ndarray, np.ndarray, _Size]:
    """`_fuse` for each expert. A and B have a leading axis of them."""
    parts = [entry.parts[0] for entry in fused.entries]
    one_expert = Entry(fused.name, tuple(Part(part.path, part.shape[1:], part.axes[1:]) for part in parts))
    sizes = _adapted_parts(one_expert, adapters)
    factors = {f"{path}.{factor}": tensors[f"{path}.{factor}"].read() for path in sizes for factor in "ab"}
    each = [
        _fuse(one_expert, sizes, {path: Tensor.of(values[expert]) for path, values in factors.items()})
        for expert in range(fused.shape[0])
    ]
    a, b, fused_sizes = zip(*each, strict=True)
    return np.stack(a), np.stack(b), fused_sizes[0]


def _expert_modules(entries: dict[str, Entry]) -> list[str]:
    """PEFT takes a name such as "up_proj" for the experts' too, even where they are fused."""
    return [_module_of(entry) for entry in entries.values() if entry.holds_experts]


def _target_modules(adapted: set[str], linears: set[str]) -> list[str]:
    """The last names of the adapted modules, or their full names where those would match others too."""
    endings = {name.rpartition(".")[2] for name in adapted}
    ambiguous = any(name.rpartition(".")[2] in endings for name in linears - adapted)
    return sorted(adapted if ambiguous else endings)
