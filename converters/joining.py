"""From the shards' pieces of each PyTorch tensor to our parameters, checking them on the way."""

import itertools
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmp.converters.entries import Entry, swap_rotary_pairs
from jaxmp.converters.layouts.shards import Shards, same_values
from jaxmp.dtypes import is_float
from jaxmp.errors import JaxmpError, some, warn
from jaxmp.tensor import Tensor, concatenate

# Copies may differ by this share of their largest value (or of 1). A released 70B model reaches 0.01.
_MOST_DRIFT = 0.05
# Small weights of two models can be within that, so a difference nearly as large as the tensor is refused too.
_UNRELATED_DRIFT = 0.02
_UNRELATED_NORM_RATIO = 0.7
_LEARNED_PROMPTS = r"prompt_spell\.|prefix_encoder\."


class _Drift(NamedTuple):
    """The largest difference between a tensor in the shard `path` and the copy that is used."""

    size: float
    name: str
    path: Path


class _Split(NamedTuple):
    """How a tensor was cut: along which axis, and into how many different pieces."""

    axis: int
    pieces: int


_WHOLE = _Split(axis=0, pieces=1)


def join(shards: Shards, entries: list[Entry], buffers: str) -> dict[str, Tensor]:
    """Our parameters, as lazy tensors. Unless `shards.headers_only`, what should be equal is compared now."""
    _check_names(shards, entries, buffers)
    joiner = _Joiner(shards)
    tensors: dict[str, Tensor] = {}
    stored = [entry for entry in entries if entry.name in shards.ranks[0].tensors]
    for entry in sorted(stored, key=lambda entry: entry.copy):  # originals before their copies
        for part, tensor in zip(entry.parts, joiner.parts(entry), strict=True):
            if part.path not in tensors:
                tensors[part.path] = tensor
            elif not shards.headers_only and not _equal(tensor, tensors[part.path]):
                raise JaxmpError(
                    f"{entry.name} in {shards.ranks[0].path} differs from the weight that it is tied to "
                    f"({part.path}), and this model holds only one. If the config has the field, set "
                    "tie_embeddings to false."
                )
    if joiner.drifts:
        count = len({drift.name for drift in joiner.drifts})
        largest = max(joiner.drifts)
        warn(
            f"Tensors that should be copies differ between shards, {count} in all. The largest drift is "
            f"{largest.size:.3g}, in {largest.name} of {largest.path.name}. The first shard's values are used."
        )
    return tensors


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.read_rows and b.read_rows and a.dtype == b.dtype:
        return same_values(a, b)
    return np.array_equal(a.read(), b.read())


def _check_names(shards: Shards, entries: list[Entry], buffers: str) -> None:
    path, stored = shards.ranks[0].path, shards.ranks[0].tensors
    known = {entry.name for entry in entries}
    missing = [entry.name for entry in entries if entry.name not in stored and not entry.copy]
    extra = [name for name in stored if name not in known and not re.search(buffers, name)]
    if prompts := [name for name in extra if re.search(_LEARNED_PROMPTS, name)]:
        raise JaxmpError(
            f"{path} is a P-tuning checkpoint ({some(prompts)}). Its learned prompt changes the outputs and "
            "cannot be imported. Use the base model, or a full fine-tune."
        )
    problems = []
    if missing:
        problems.append(f"missing: {some(missing)}")
    if extra:
        problems.append(f"left over: {some(extra)}")
    if problems:
        raise JaxmpError(
            f"The weights in {path} do not fit the model ({'; '.join(problems)}). "
            "Check that the config belongs to these weights, and that frozen weights were saved too."
        )
    for name in known & set(stored):
        check_float(name, stored[name], path)


def check_float(name: str, tensor: Tensor, path: Path) -> None:
    if not is_float(tensor.dtype):
        raise JaxmpError(
            f"{name} in {path} is {tensor.dtype}: quantised, or otherwise not a float16, bfloat16 or "
            "float32 weight. Use a checkpoint in one of those types."
        )


class _Joiner:
    """Joins one entry at a time, and collects the drifts between its copies."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.paths = [rank.path for rank in shards.ranks]
        self.drifts: list[_Drift] = []
        self.duplicates_checked = shards.headers_only

    def parts(self, entry: Entry) -> list[Tensor]:
        pieces = [rank.tensors[entry.name] for rank in self.shards.ranks]
        if entry.packing == "transposed":
            pieces = [piece.map(np.transpose, piece.shape[::-1]) for piece in pieces]
        split = self._find_split(entry, pieces[0].shape)
        copies = len(pieces) // split.pieces  # this many neighbouring ranks hold the same piece
        if not self.shards.headers_only:
            for first in range(0, len(pieces), copies):
                for rank in range(first + 1, first + copies):
                    self._compare(entry.name, pieces, first, rank)
        is_attention_output = split.axis == 1 and "head_dim" in entry.parts[0].axes
        if is_attention_output and not self.duplicates_checked:
            self._check_duplicates(entry.name, pieces)
        return unpack(entry, pieces[::copies], split.axis)

    def _find_split(self, entry: Entry, shape: tuple[int, ...]) -> _Split:
        """The split under which pieces of this `shape` make up the entry."""
        ranks = len(self.paths)
        for split in _possible_splits(entry, ranks):
            joined = tuple(size * split.pieces if dim == split.axis else size for dim, size in enumerate(shape))
            if joined != entry.shape:
                continue
            for part in entry.parts:
                if "head_dim" in part.axes and part.shape[split.axis] % split.pieces:
                    raise JaxmpError(
                        f"{part.shape[split.axis]} heads cannot have been split over {ranks} shards. "
                        "Check the number of heads."
                    )
            return split
        expected = entry.shape
        if entry.packing == "transposed":  # show the shapes as the file has them
            shape, expected = shape[::-1], expected[::-1]
        over = f" over {ranks} shards" if ranks > 1 and entry.parts[0].split_axis is not None else ""
        raise JaxmpError(
            f"{entry.name} has the wrong shape in {self.paths[0]}: {shape}, where the config gives "
            f"{expected}{over}. Check that the config belongs to these weights and that no shard is missing."
        )

    def _compare(self, name: str, pieces: list[Tensor], first: int, rank: int) -> None:
        """Raise unless the piece of `rank` is a copy of that of `first`, up to a small drift."""
        if same_values(pieces[first], pieces[rank]):
            return
        original = pieces[first].read().astype(np.float32)
        difference = original - pieces[rank].read().astype(np.float32)
        drift = float(np.abs(difference).max())
        small = drift <= _MOST_DRIFT * max(float(np.abs(original).max()), 1)  # False for NaN too
        widespread = np.linalg.norm(difference) > _UNRELATED_NORM_RATIO * np.linalg.norm(original)
        if not small or (widespread and drift > _UNRELATED_DRIFT):
            raise JaxmpError(
                f"{name} should be the same in {self.paths[rank]} and {self.paths[first].name}, but differs by up "
                f"to {drift:.3g}. The shards are mixed up from different checkpoints. Copy them again."
            )
        self.drifts.append(_Drift(drift, name, self.paths[rank]))

    def _check_duplicates(self, name: str, pieces: list[Tensor]) -> None:
        """No two ranks have the same heads, so one attention matrix shows a shard that was copied over another."""
        starts = [piece.rows(0, min(piece.shape[0], 64)).read() for piece in pieces]
        if np.ptp(starts[0].astype(np.float32)) == 0:
            return  # a constant matrix shows nothing, so the next layer is tried
        self.duplicates_checked = True
        for a, b in itertools.combinations(range(len(pieces)), 2):
            if np.array_equal(starts[a], starts[b]):
                raise JaxmpError(
                    f"{self.paths[b]} is a duplicate of {self.paths[a].name}: both hold the same slice of {name}. "
                    "One rank's shard was copied over another's. Copy them again."
                )


def _possible_splits(entry: Entry, ranks: int) -> list[_Split]:
    first = entry.parts[0]
    splits = [_WHOLE if first.split_axis is None else _Split(first.split_axis, ranks)]
    if first.path == "params.embedding.weight":
        splits.append(_Split(axis=1, pieces=ranks))  # by width, in LLaMA 1 and 2
        splits.append(_WHOLE)  # if it is small, in SwissArmyTransformer
    if first.axes[0] == "kv_heads" and ranks % first.shape[0] == 0:
        splits.append(_Split(axis=0, pieces=first.shape[0]))  # more shards than key/value heads
    return splits


def unpack(entry: Entry, pieces: list[Tensor], axis: int) -> list[Tensor]:
    """The entry's parts in our shapes, from the pieces into which its tensor was cut along `axis`."""
    parts = entry.parts
    if entry.packing == "per_head":
        num_heads, *rest = parts[0].shape
        by_head = concatenate(pieces).reshape((num_heads, len(parts), *rest))
        return [by_head.map(partial(np.take, indices=index, axis=1), part.shape) for index, part in enumerate(parts)]
    if len(parts) == 1:
        tensors = [concatenate(pieces, axis)]
    else:
        # Each piece holds its share of the first part's rows, then of the second's, and so on.
        tensors = []
        start = 0
        for part in parts:
            stop = start + part.flat_shape[0] // len(pieces)
            tensors.append(concatenate([piece.rows(start, stop) for piece in pieces]))
            start = stop
    tensors = [tensor.reshape(part.shape) for tensor, part in zip(tensors, parts, strict=True)]
    if entry.packing == "rotary_pairs":
        return [tensor.map(partial(swap_rotary_pairs, to_halves=True), tensor.shape) for tensor in tensors]
    return tensors
