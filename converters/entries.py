"""A name table applied to one model: each PyTorch tensor, with the parameters that it holds."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from flax import nnx

from jaxmp.checkpoint.arrays import flat_shape
from jaxmp.checkpoint.weights import slots
from jaxmp.converters.names.table import Fused, Packing, Row, Table, Tied
from jaxmp.sharding.axes import EXPERTS, Axes
from jaxmp.sharding.rules import DEFAULT_RULES

# A row names a module, which has a weight and maybe a bias, or else a parameter itself.
_SUFFIXES = (".weight", ".bias", "")
# The groups of a checkpoint's paths that PyTorch's files hold. "state" is for what is learned without a gradient.
WEIGHT_GROUPS = ("params.", "state.")


@dataclass(frozen=True)
class Part:
    """One of our parameters, of one layer."""

    path: str
    shape: tuple[int, ...]
    axes: Axes

    @property
    def flat_shape(self) -> tuple[int, ...]:
        return flat_shape(self.shape, self.axes)

    @property
    def holds_experts(self) -> bool:
        return self.axes[:1] == (EXPERTS,)

    @property
    def split_axis(self) -> int | None:
        """Megatron-style code cuts the same dimensions as our own rules do."""
        for dim, name in enumerate(self.axes):
            if name is not None and "model" in DEFAULT_RULES.get(name, ()):
                return dim
        return None


@dataclass(frozen=True)
class Entry:
    """One PyTorch tensor: its parts' rows, joined."""

    name: str
    parts: tuple[Part, ...]
    packing: Packing = "plain"
    copy: bool = False  # it repeats another entry, so a file may lack it
    written: bool = True  # an export holds it

    @property
    def shape(self) -> tuple[int, ...]:
        """Its whole shape as [out, in], however it is stored."""
        rows = sum(part.flat_shape[0] for part in self.parts)
        return (rows, *self.parts[0].flat_shape[1:])

    @property
    def holds_experts(self) -> bool:
        return self.parts[0].holds_experts


def parts_of(shapes: nnx.State) -> dict[str, Part]:
    """A model's weights, by their checkpoint paths."""
    return {
        path: Part(path, slot.stored.shape, slot.axes)
        for slot in slots(shapes)
        for path in slot.paths
        if path.startswith(WEIGHT_GROUPS)
    }


def expand(table: Table, parts: Mapping[str, Part]) -> list[Entry]:
    """The entries of each row, for every layer that has the row's modules. The layers need not be alike."""
    entries: list[Entry] = []
    for name, row in table.items():
        for numbers in _layer_numbers(row, parts):
            entries += _entries(name, row, numbers, parts)
    return entries


def swap_rotary_pairs(weight: np.ndarray, *, to_halves: bool) -> np.ndarray:
    """Reorder the channels of `weight` [heads, head_dim, ...] between pairs (2i, 2i+1) and (i, i + head_dim/2)."""
    heads, channels, *rest = weight.shape
    pairs = (channels // 2, 2) if to_halves else (2, channels // 2)
    return weight.reshape(heads, *pairs, *rest).swapaxes(1, 2).reshape(weight.shape)


def _layer_numbers(row: Row, parts: Mapping[str, Part]) -> list[tuple[int, ...]]:
    """Each way to fill in the row's "{}" that leads to a parameter."""
    path = row.original if isinstance(row, Tied) else _as_fused(row).paths[0]
    if "{}" not in path:
        return [()]
    numbered = r"(\d+)".join(map(re.escape, path.split("{}")))
    pattern = re.compile(rf"\w+\.{numbered}(?:\.weight|\.bias)?")
    matches = filter(None, map(pattern.fullmatch, parts))
    return sorted({tuple(map(int, match.groups())) for match in matches})


def _entries(name: str, row: Row, numbers: tuple[int, ...], parts: Mapping[str, Part]) -> Iterator[Entry]:
    copy, written = False, True
    if not isinstance(row, Tied):
        fused = _as_fused(row)
    elif f"params.{row.path.format(*numbers)}.weight" in parts:
        fused = Fused((row.path,))
    else:
        fused = Fused((row.original,))
        copy, written = True, row.written
    for group, suffix in itertools.product(WEIGHT_GROUPS, _SUFFIXES):
        paths = [f"{group}{path.format(*numbers)}{suffix}" for path in fused.paths]
        if all(path in parts for path in paths):
            held = tuple(parts[path] for path in paths)
            yield Entry(name.format(*numbers) + suffix, held, fused.packing, copy, written)


def _as_fused(row: str | Fused) -> Fused:
    return Fused((row,)) if isinstance(row, str) else row
