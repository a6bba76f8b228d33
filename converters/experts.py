"""A layer's experts, between our tensors [experts, out, in] and the two forms that PyTorch's files give them.

Files hold a matrix for each expert and projection, or else two fused tensors: `gate_up_proj` and `down_proj`.
A name table has a * for the expert's number, so both become one tensor under such a name. All of it is lazy, and
holds one expert at a time.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmp.converters.entries import Entry
from jaxmp.converters.joining import check_float
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.table import EACH_EXPERT
from jaxmp.errors import JaxmpError, some
from jaxmp.tensor import Tensor, common_dtype, stack

# From a fused tensor's name to our modules in it, in row order.
FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_STRIP = 16  # rows that are transposed at a time, so that the work stays in the cache


class FusedExperts(NamedTuple):
    """One fused tensor, and the entries whose rows each of its matrices joins."""

    module: str  # such as "model.layers.0.mlp.experts"
    parameter: str  # a key of `FUSED`
    entries: tuple[Entry, ...]

    @property
    def name(self) -> str:
        return f"{self.module}.{self.parameter}"

    @property
    def shape(self) -> tuple[int, int, int]:
        """[experts, out, in], however it is stored."""
        experts, outputs, inputs = self.entries[0].shape
        return experts, outputs * len(self.entries), inputs


def fused_among(entries: Iterable[Entry]) -> list[FusedExperts]:
    """The fused tensors that would hold the experts among `entries`."""
    by_module: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        if entry.holds_experts:
            module, _, _ = entry.name.partition(f".{EACH_EXPERT}.")
            *_, ours, _ = entry.parts[0].path.split(".")
            by_module.setdefault(module, {})[ours] = entry
    return [
        FusedExperts(module, parameter, tuple(own[name] for name in names))
        for module, own in by_module.items()
        for parameter, names in FUSED.items()
    ]


def expert_names(entry: Entry) -> list[str]:
    """The name of each expert's own matrix."""
    return [entry.name.replace(EACH_EXPERT, str(number)) for number in range(entry.shape[0])]


def gather_experts(shards: Shards, entries: Iterable[Entry], *, transposed: bool) -> Shards:
    """`shards`, with the experts under their entries' names. Fused tensors are [experts, in, out] if `transposed`."""
    groups = fused_among(entries)
    if not groups:
        return shards
    (file,) = shards.ranks
    tensors = dict(file.tensors)
    for fused in groups:
        if fused.name in tensors:
            tensors |= _unfused(fused, tensors.pop(fused.name), transposed, file.path)
        else:
            tensors |= {entry.name: _stacked(entry, tensors, file.path) for entry in fused.entries}
    _check_no_further_experts(groups, tensors, file.path)
    return dataclasses.replace(shards, ranks=[dataclasses.replace(file, tensors=tensors)])


def scatter_experts(tensors: Mapping[str, Tensor], entries: Iterable[Entry], *, transposed: bool) -> dict[str, Tensor]:
    """`gather_experts` in reverse. As in the released files, only transposed experts are fused."""
    scattered = dict(tensors)
    for fused in fused_among(entries):
        parts = [scattered.pop(entry.name) for entry in fused.entries]
        if transposed:
            scattered[fused.name] = _fused_and_transposed(fused, parts)
            continue
        for entry, part in zip(fused.entries, parts, strict=True):
            scattered |= {name: part.row(number) for number, name in enumerate(expert_names(entry))}
    return scattered


def _stacked(entry: Entry, tensors: dict[str, Tensor], path: Path) -> Tensor:
    """The entry's tensor, from its experts' matrices, which are taken out of `tensors`."""
    names = expert_names(entry)
    if missing := [name for name in names if name not in tensors]:
        raise JaxmpError(
            f"{path} lacks {some(missing)}: the config gives this layer {len(names)} experts. "
            "Check that the config belongs to these weights, and that frozen weights were saved too."
        )
    matrices = [tensors.pop(name) for name in names]
    for name, matrix in zip(names, matrices, strict=True):
        _check(name, matrix, entry.shape[1:], path)
    return stack(entry.shape, common_dtype(matrices), lambda number: matrices[number].read())


def _unfused(fused: FusedExperts, tensor: Tensor, transposed: bool, path: Path) -> dict[str, Tensor]:
    experts, outputs, inputs = fused.shape
    _check(fused.name, tensor, (experts, inputs, outputs) if transposed else fused.shape, path)

    def read(index: int, number: int) -> np.ndarray:
        matrix = tensor.row(number).read()
        if transposed:
            return _transpose(np.split(matrix, len(fused.entries), axis=1)[index])
        return np.split(matrix, len(fused.entries))[index]

    entries = enumerate(fused.entries)
    return {entry.name: stack(entry.shape, tensor.dtype, partial(read, index)) for index, entry in entries}


def _fused_and_transposed(fused: FusedExperts, parts: list[Tensor]) -> Tensor:
    experts, outputs, inputs = fused.shape
    dtype = common_dtype(parts)

    def read(number: int) -> np.ndarray:
        return np.concatenate([_transpose(part.astype(dtype).row(number).read()) for part in parts], axis=1)

    return stack((experts, inputs, outputs), dtype, read)


def _transpose(matrix: np.ndarray) -> np.ndarray:
    rows, columns = matrix.shape
    transposed = np.empty((columns, rows), matrix.dtype)
    for row in range(0, rows, _STRIP):
        transposed[:, row : row + _STRIP] = matrix[row : row + _STRIP].T
    return transposed


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], path: Path) -> None:
    check_float(name, tensor, path)
    if tensor.shape != shape:
        raise JaxmpError(
            f"{name} has the wrong shape in {path}: {tensor.shape}, where the config gives {shape}. "
            "Check that the config's number of experts and their width belong to these weights."
        )


def _check_no_further_experts(groups: list[FusedExperts], names: Iterable[str], path: Path) -> None:
    counts = {fused.module: fused.shape[0] for fused in groups}
    for name in names:
        match = re.fullmatch(r"(.*)\.(\d+)\.\w+\.weight", name)
        if match and match[1] in counts and int(match[2]) >= counts[match[1]]:
            raise JaxmpError(
                f"{path} has {name}, but the config gives this layer only {counts[match[1]]} experts, counted from 0. "
                "Check that the config belongs to these weights."
            )
