"""From our parameters to each shard's piece of each PyTorch tensor: `joining` in reverse."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxmp.converters.entries import Entry, swap_rotary_pairs
from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor, common_dtype

_NOUNS = {
    "vocab": "vocabulary rows",
    "heads": "heads",
    "kv_heads": "key/value heads",
    "mlp": "MLP units",
    "embed": "features",
}


class Cut(NamedTuple):
    entry: Entry
    axis: int | None  # None if each shard holds a copy


def check_split(cuts: Sequence[Cut], count: int, title: str) -> None:
    """The frameworks cut into equal pieces of whole heads."""
    sizes: dict[str, int] = {}  # by a phrase such as "12 heads". Layers may differ, so an axis can have several.
    for entry, axis in cuts:
        if axis is not None:
            for part in entry.parts:
                size, name = part.shape[axis], str(part.axes[axis])
                sizes[f"{size} {_NOUNS.get(name, name)}"] = size
    if uneven := [phrase for phrase, size in sizes.items() if size % count]:
        largest = math.gcd(*sizes.values())
        possible = [str(divisor) for divisor in range(1, largest + 1) if largest % divisor == 0]
        raise JaxmpError(
            f"{title} cannot hold this model in {count} shards: {' and '.join(uneven)} do not divide by {count}. "
            f"Use --mp {', '.join(possible)}."
        )


def split(cuts: Sequence[Cut], tensors: Mapping[str, Tensor], count: int) -> list[dict[str, Tensor]]:
    """Each rank's lazy tensors. Read them entry by entry, so that each parameter is fetched once."""
    held: dict[str, list[np.ndarray]] = {}  # the parts of one entry, from its first rank's read until its last's

    def read(entry: Entry, axis: int | None, rank: int) -> np.ndarray:
        if entry.name not in held:
            held.clear()
            held[entry.name] = [tensors[part.path].read() for part in entry.parts]
        parts = held[entry.name] if rank < count - 1 else held.pop(entry.name)
        if axis is not None:
            parts = [np.split(part, count, axis)[rank] for part in parts]
        return pack(entry, parts)

    def piece(entry: Entry, axis: int | None, rank: int) -> Tensor:
        if entry.holds_experts:  # only unsplit layouts have experts, and those are read a few at a time
            return tensors[entry.parts[0].path]
        shape = tuple(size // count if dim == axis else size for dim, size in enumerate(entry.shape))
        dtype = common_dtype([tensors[part.path] for part in entry.parts])
        stored = Tensor(shape, dtype, lambda: read(entry, axis, rank).reshape(shape).astype(dtype, copy=False))
        if entry.packing == "transposed":
            return stored.map(np.transpose, shape[::-1])
        if entry.packing == "plain" and count == 1:  # the parts' values follow each other, so they need no joining
            parts = [tensors[part.path].astype(dtype) for part in entry.parts]
            return replace(stored, strips=tuple(strip for part in parts for strip in part.strips or [part]))
        return stored

    return [{entry.name: piece(entry, axis, rank) for entry, axis in cuts} for rank in range(count)]


def pack(entry: Entry, parts: list[np.ndarray]) -> np.ndarray:
    """The values of the entry's parts as one array, in the row order of its packing."""
    if entry.packing == "rotary_pairs":
        parts = [swap_rotary_pairs(part, to_halves=False) for part in parts]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    if entry.packing == "per_head":
        return np.stack(parts, axis=1)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
