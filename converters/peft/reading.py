"""Putting a PEFT adapter on its base."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.entries import Entry, Part
from jaxmp.converters.experts import expert_names
from jaxmp.converters.files import TensorFile
from jaxmp.converters.joining import unpack
from jaxmp.converters.layouts.hub import read_weights
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import check_gathered, leave_out, unwrapped
from jaxmp.converters.names.dialect import Dialect
from jaxmp.converters.peft.experts import ScaleOf, check_target_parameters, stacked_updates, take_fused_updates
from jaxmp.converters.peft.modules import entries_of, entry_of_b, hub_dialects, linears_among, lora_path, output_dims
from jaxmp.converters.peft.settings import MERGE_IT, OLD_WEIGHTS, PREFIX, WEIGHTS, read_settings, scale_of
from jaxmp.converters.peft.updates import Update, common_size, padded
from jaxmp.converters.peft.whole_modules import weight_of, with_weights, with_whole_modules
from jaxmp.errors import JaxmpError, some
from jaxmp.models.config import Config
from jaxmp.nn.paths import general_path
from jaxmp.tensor import Tensor

_FLOAT32 = np.dtype(np.float32)
_MAGNITUDE = re.compile(r"\.lora_magnitude_vector(\.weight)?$")
# Between `experts` and an adapter, `base_layer` tells two adapters apart.
_WRAPPERS = re.compile(r"\.(base_layer(?!\.lora_)|modules_to_save|default)(?=\.|$)")


def read_peft(folder: Path, base: Checkpoint) -> Checkpoint:
    """`base` with the adapter in `folder`."""
    settings = read_settings(folder)
    is_old = (folder / OLD_WEIGHTS).exists() and not (folder / WEIGHTS).exists()
    file = read_weights(folder / (OLD_WEIGHTS if is_old else WEIGHTS))
    check_gathered(file)
    dialect = max(hub_dialects(base.config), key=lambda dialect: _count_known(file, base, dialect))
    unused = _named(file, dialect)
    base = dataclasses.replace(base, notices=[*base.notices, *leave_out(dialect.other_parts, unused)])
    found = with_whole_modules(base, dialect, unused, settings)

    entries = entries_of(found, dialect)
    check_target_parameters(settings, entries)
    scales = _scales(file, dialect, settings)
    updates = stacked_updates(_take_updates(unused, _matrices(entries), settings, scales, file.path), entries)
    updates |= take_fused_updates(unused, entries, settings, scales, transposed=dialect.transposes_experts)
    if unused or not updates:
        raise JaxmpError(
            f"{file.path} holds {some(list(unused)) or 'no LoRA'}, which does not fit {base.folder}. "
            f"Check that this is its base. Or: {MERGE_IT}"
        )
    adaptable = {entry.name for entry in _adaptable(entries)}
    adapters = {name: update for name, update in updates.items() if name in adaptable and update.magnitude is None}
    if to_merge := {name: update for name, update in updates.items() if name not in adapters}:
        found = _with_merged(found, dialect, to_merge)
    if not adapters:
        return dataclasses.replace(found, adapted={})
    return _with_adapters(found, entries_of(found, dialect), adapters, settings.get("lora_dropout", float, 0))


def _named(file: TensorFile, dialect: Dialect[Config]) -> dict[str, Tensor]:
    """The tensors, by the names that the base's modules have without PEFT's wrappers."""
    named = {}
    for name, tensor in file.tensors.items():
        if ".original_module." not in name:  # the base's weight, beside the trained copy that replaces it
            named[dialect.rename(_bare(name))] = tensor
    return named


def _bare(name: str) -> str:
    name = _WRAPPERS.sub("", unwrapped(unwrapped(name).removeprefix(PREFIX)))
    return _MAGNITUDE.sub(".lora_magnitude_vector", name)


def _scales(file: TensorFile, dialect: Dialect[Config], settings: Settings) -> ScaleOf:
    """`alpha_pattern` goes by the file's own spelling of a module, or of its weight if that was the target."""
    modules = {_bare(name).partition(".lora_")[0] for name in file.tensors}
    spelling = {dialect.rename(module): module for module in modules}
    targets = tuple(f".{target}" for target in settings.get("target_parameters", list, []))

    def scale(name: str, rank: int) -> float:
        if name not in spelling:  # a fused tensor of experts
            module, _, parameter = name.rpartition(".")
            return scale_of(settings, f"{spelling.get(module, module)}.{parameter}", rank)
        weight = f"{spelling[name]}.weight"
        return scale_of(settings, weight if f".{weight}".endswith(targets) else spelling[name], rank)

    return scale


def _matrices(entries: dict[str, Entry]) -> dict[str, tuple[int, ...]]:
    """The shape of each weight, with every expert's by itself."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, entry in entries.items():
        shapes |= dict.fromkeys(expert_names(entry), entry.shape[1:]) if entry.holds_experts else {name: entry.shape}
    return shapes


def _adaptable(entries: dict[str, Entry]) -> list[Entry]:
    return [*linears_among(entries).values(), *(entry for entry in entries.values() if entry.holds_experts)]


def _count_known(file: TensorFile, base: Checkpoint, dialect: Dialect[Config]) -> int:
    entries = entries_of(base, dialect)
    return sum(name.replace(".lora_A", "") in entries for name in _named(file, dialect))


def _take_updates(
    unused: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], settings: Settings, scales: ScaleOf, path: Path
) -> dict[str, Update]:
    """By the name of the weight. Their tensors are taken out of `unused`."""
    updates = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if {f"{module}.lora_A.weight", f"{module}.lora_B.weight"} <= unused.keys():
            a, b = unused.pop(f"{module}.lora_A.weight"), unused.pop(f"{module}.lora_B.weight")
            magnitude = unused.pop(f"{module}.lora_magnitude_vector", None)
        elif {f"{module}.lora_embedding_A", f"{module}.lora_embedding_B"} <= unused.keys():
            # An embedding's matrix is [in, out], so its factors are transposed and swapped.
            b, a = (_transposed(unused.pop(f"{module}.lora_embedding_{factor}")) for factor in "AB")
            magnitude = None
        else:
            continue
        rank = a.shape[0] if a.shape else 0
        outputs, inputs = shape
        fits = a.shape == (rank, inputs) and b.shape == (outputs, rank)
        if not fits or (magnitude is not None and magnitude.shape != (outputs,)):
            raise JaxmpError(f"The adapter of {module} in {path} does not fit the base. Is that its base?")
        if magnitude is None and settings.get("use_dora", bool, False):
            raise JaxmpError(f"{settings.path} sets use_dora, but {module} has no usable magnitude. {MERGE_IT}")
        updates[name] = Update(a, b, scales(module, rank), magnitude)
    return updates


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.map(np.transpose, matrix.shape[::-1])


def _with_merged(found: Checkpoint, dialect: Dialect[Config], updates: dict[str, Update]) -> Checkpoint:
    """DoRA, and adapters on the embedding, the output matrix or a router, have no layer of ours. They are merged."""
    entries = entries_of(found, dialect)

    def merged(name: str, update: Update) -> Tensor:
        weight = weight_of(found, entries[name])

        def read() -> np.ndarray:
            a, b, base = (tensor.read().astype(np.float32) for tensor in (update.a, update.b, weight))
            total = base + np.float32(update.scale) * (b @ a)
            if update.magnitude is None:
                return total
            return total * (update.magnitude.read().astype(np.float32) / np.linalg.norm(total, axis=1))[:, None]

        return Tensor(weight.shape, _FLOAT32, read)

    kind = "DoRA adapters" if any(update.magnitude for update in updates.values()) else "adapters"
    notice = f"The {kind} of {some(list(updates))} are merged into those weights."
    weights = {name: merged(name, update) for name, update in updates.items()}
    changed = with_weights(found, dialect, weights, separate=True)
    return dataclasses.replace(changed, notices=[*found.notices, notice])


def _with_adapters(
    found: Checkpoint, entries: dict[str, Entry], updates: dict[str, Update], dropout: float
) -> Checkpoint:
    """The layers of a stack share one rank and scale. So ranks are padded with zeros, and B takes up the scale.

    A layer without an adapter gets zeros for both A and B. Their gradients are zero too, so it stays without.
    """
    by_kind: dict[str, list[Update]] = defaultdict(list)
    for name, update in updates.items():
        by_kind[general_path(lora_path(entries[name].parts[0]))].append(update)

    tensors: dict[str, Tensor] = {}
    adapters: dict[str, dict[str, float]] = {}
    for entry in _adaptable(entries):
        alike = by_kind.get(general_path(lora_path(entry.parts[0])))
        if not alike:
            continue
        rank, scale = common_size(alike)
        tensors |= _unfuse(entry, *padded(updates.get(entry.name), entry.shape, rank, scale))
        settings = {"rank": rank, "alpha": scale * rank, "dropout": 0.0 if entry.holds_experts else dropout}
        adapters |= {general_path(lora_path(part)): settings for part in entry.parts}
    trained = {*found.adapted.get("trained", ()), *map(general_path, tensors)}
    adapted = {"adapters": adapters, "trained": sorted(trained)}
    notices = list(found.notices)
    if dropout and any(entries[name].holds_experts for name in updates):
        notices.append("LoRA on experts has no dropout, so lora_dropout applies only to the other adapters.")
    return dataclasses.replace(found, tensors=found.tensors | tensors, adapted=adapted, notices=notices)


def _unfuse(entry: Entry, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """Our tensors for the adapter of one layer. Each part of a fused layer gets its rows of B, and a copy of A."""
    if entry.holds_experts:
        return {f"{lora_path(entry.parts[0])}.a": a, f"{lora_path(entry.parts[0])}.b": b}
    rank = a.shape[0]
    tensors = {}
    for part, rows in zip(entry.parts, unpack(entry_of_b(entry, rank), [b], 0), strict=True):
        tensors[f"{lora_path(part)}.a"] = a.reshape((rank, *_inputs_of(part)))
        tensors[f"{lora_path(part)}.b"] = rows
    return tensors


def _inputs_of(weight: Part) -> tuple[int, ...]:
    return weight.shape[output_dims(weight) :]
