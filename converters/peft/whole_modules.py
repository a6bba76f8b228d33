"""The weights that an adapter holds whole: `modules_to_save`, trained biases, and embeddings with added tokens."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.entries import Entry
from jaxmp.converters.joining import unpack
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import same_values
from jaxmp.converters.names.dialect import Dialect
from jaxmp.converters.peft.modules import entries_of
from jaxmp.converters.peft.settings import MERGE_IT
from jaxmp.converters.splitting import pack
from jaxmp.errors import JaxmpError, some
from jaxmp.models.config import Config
from jaxmp.nn.paths import general_path
from jaxmp.tensor import Tensor, common_dtype

EMBEDDING = "params.embedding.weight"
HEAD = "params.head.weight"


def with_whole_modules(
    base: Checkpoint, dialect: Dialect[Config], unused: dict[str, Tensor], settings: Settings
) -> Checkpoint:
    """`base` with those of its weights that `unused` holds, which are taken out of it."""
    entries = entries_of(base, dialect)
    given = {name: unused.pop(name) for name in list(unused) if name in entries}
    if not given:
        return base
    for name, tensor in given.items():
        if entries[name].packing == "transposed" and len(tensor.shape) == 2:
            given[name] = tensor.map(np.transpose, tensor.shape[::-1])

    # PEFT trains a copy of each module to save, which ends any tie. It saves a resized table untrained.
    to_save = settings.get("modules_to_save", list, [])
    copied = {name for name in given if any(f".{module}." in f".{name}" for module in to_save)}
    separate = bool(copied) and not settings.get("ensure_weight_tying", bool, False)
    found = with_weights(base, dialect, given, separate=separate)

    entries = entries_of(found, dialect)
    trained = [name for name in given if name in copied or name.endswith(".bias")]
    paths = {general_path(part.path) for name in trained for part in entries[name].parts}
    return dataclasses.replace(found, adapted={"trained": sorted(paths)})


def weight_of(source: Checkpoint, entry: Entry) -> Tensor:
    """The entry's tensor as [out, in]."""
    parts = [source.tensors[part.path] for part in entry.parts]
    dtype = common_dtype(parts)
    return Tensor(entry.shape, dtype, lambda: pack(entry, [part.read() for part in parts]).reshape(entry.shape))


def with_weights(
    base: Checkpoint, dialect: Dialect[Config], weights: Mapping[str, Tensor], *, separate: bool
) -> Checkpoint:
    """`base` with `weights`, each [out, in], in place of its own.

    With `separate`, a weight does not also replace one that it was tied to.
    """
    found = _with_vocabulary_of(base, dialect, weights)
    if separate:
        found = _untied_as_needed(found, dialect, weights)
    entries = entries_of(found, dialect)
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        entry = entries[name]
        if weight.shape != entry.shape:
            raise JaxmpError(f"The adapter's {name} is {weight.shape}, but the base's {entry.shape}. Is that its base?")
        tensors |= {part.path: own for part, own in zip(entry.parts, unpack(entry, [weight], 0), strict=True)}

    tensors_now = found.tensors | tensors
    shapes = {part.path: part.shape for entry in entries.values() for part in entry.parts}
    if short := [path for path, shape in shapes.items() if path in tensors_now and tensors_now[path].shape != shape]:
        raise JaxmpError(
            f"The adapter has added tokens, but no rows for them in {some(short)}. Save it with both the embedding "
            "and the output matrix in modules_to_save, or with save_embedding_layers=True."
        )
    return dataclasses.replace(found, tensors=tensors_now, own_paths=found.own_paths | frozenset(tensors))


def _with_vocabulary_of(base: Checkpoint, dialect: Dialect[Config], weights: Mapping[str, Tensor]) -> Checkpoint:
    entries = entries_of(base, dialect)
    for name, weight in weights.items():
        if entries[name].parts[0].axes[0] == "vocab" and weight.shape:
            return dataclasses.replace(base, config=base.config.replace(vocab_size=weight.shape[0]))
    return base


def _untied_as_needed(base: Checkpoint, dialect: Dialect[Config], weights: Mapping[str, Tensor]) -> Checkpoint:
    """With an output matrix of its own, if the modules that share the embedding's no longer agree."""
    sharing = [name for name, entry in entries_of(base, dialect).items() if entry.parts[0].path == EMBEDDING]
    given = [weights[name] for name in sharing if name in weights]
    if not given or (len(given) == len(sharing) and all(same_values(given[0], other) for other in given[1:])):
        return base
    config = base.config
    can_untie = getattr(config, "tie_embeddings", False)
    if can_untie:
        scaling = {"scale_output": config.scales_output} if hasattr(config, "scales_output") else {}
        untied = config.replace(tie_embeddings=False, **scaling)
        tensors = base.tensors | {HEAD: base.tensors[EMBEDDING]}
        found = dataclasses.replace(base, config=untied, tensors=tensors, own_paths=base.own_paths | {HEAD})
        return _untied_as_needed(found, dialect, weights)
    raise JaxmpError(
        f"The adapter makes {some(sharing)} differ, but this model holds one matrix for them. "
        f"Train it with ensure_weight_tying=True. Or: {MERGE_IT}"
    )
