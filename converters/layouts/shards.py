"""What a layout finds: the tensors of each model-parallel rank, and the settings beside them."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from jaxmp.converters.files import TensorFile
from jaxmp.converters.files.torch_reader import read_torch
from jaxmp.converters.layouts.settings import Settings
from jaxmp.errors import JaxmpError, some
from jaxmp.tensor import Tensor
from jaxmp.types import Json

Layout = Literal["hf", "meta", "megatron"]

_BLOCK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Shards:
    """A PyTorch checkpoint under its own names. Every rank has the same names, shapes and dtypes."""

    layout: Layout
    folder: Path
    ranks: list[TensorFile]
    settings: Settings
    tokenizer_folders: list[Path]
    tag: str | None = None
    headers_only: bool = False  # no weight may be read
    notices: list[str] = field(default_factory=list)  # for the user; dialects add to it
    generation: dict[str, Json] = field(default_factory=dict)  # generation_config.json

    @property
    def names(self) -> list[str]:
        return list(self.ranks[0].tensors)

    def has(self, pattern: str) -> bool:
        """Whether the regular expression occurs in any tensor's name."""
        return any(re.search(pattern, name) for name in self.names)

    def shape(self, name: str, ndim: int = 2) -> tuple[int, ...]:
        """The shape of the first rank's piece."""
        first = self.ranks[0]
        if name not in first.tensors:
            raise JaxmpError(f"The weight {name} is missing from {first.path}. The checkpoint is incomplete.")
        shape = first.tensors[name].shape
        if len(shape) != ndim or 0 in shape:
            raise JaxmpError(f"{name} in {first.path} has the impossible shape {shape}. Is the file from ZeRO-3?")
        return shape

    def count_layers(self) -> int:
        """From the highest number in Megatron-style names, such as "transformer.layers.47.mlp"."""
        matches = (re.search(r"\.layers\.(\d{1,4})\.", name) for name in self.names)
        return max((int(match[1]) for match in matches if match), default=0) + 1

    def expect_ranks(self, count: int, evidence: str) -> None:
        if count == len(self.ranks):
            return
        last = self.ranks[-1].path
        if count < len(self.ranks):
            raise JaxmpError(
                f"{last} is one shard too many: {evidence} shows {count} shards, but there are {len(self.ranks)}. "
                "Move the files that belong to another checkpoint elsewhere."
            )
        raise missing_shard(last, len(self.ranks), f"{evidence} shows {count} shards")

    def expect_square(self, name: str) -> None:
        """A square matrix, cut by columns, tells how many shards there must be."""
        rows, columns = self.shape(name)
        if rows % columns == 0:
            self.expect_ranks(rows // columns, f"the shape {(rows, columns)} of {name}")

    def ties(self, head: str, embedding: str) -> bool:
        """Whether `head` is absent or a copy. Files often hold a tied matrix twice, or outlive the tie."""
        if head not in self.ranks[0].tensors or self.headers_only:
            return True
        return all(
            embedding in rank.tensors and same_values(rank.tensors[head], rank.tensors[embedding])
            for rank in self.ranks
        )

    def renamed(self, rename: Callable[[str], str]) -> "Shards":
        ranks = []
        for rank in self.ranks:
            tensors = {rename(name): tensor for name, tensor in rank.tensors.items()}
            if len(tensors) < len(rank.tensors):
                twice = [name for name in rank.tensors if rename(name) != name and rename(name) in rank.tensors]
                raise JaxmpError(f"{rank.path} holds the same weight under two names ({some(twice)}). Remove one.")
            ranks.append(dataclasses.replace(rank, tensors=tensors))
        return dataclasses.replace(self, ranks=ranks)

    def without(self, parts: Mapping[str, str]) -> "Shards":
        """These shards without the `parts` of `Dialect.left_out`, and with a notice of those that they had."""
        ranks = [dataclasses.replace(rank, tensors=dict(rank.tensors)) for rank in self.ranks]
        notices = [leave_out(parts, rank.tensors) for rank in ranks]
        self.notices.extend(notices[0])
        return dataclasses.replace(self, ranks=ranks)


def leave_out(parts: Mapping[str, str], tensors: dict[str, Tensor]) -> list[str]:
    """Take the `parts` of `Dialect.left_out` out of `tensors`. Returns a notice, if there were any."""
    found = []
    for part, pattern in parts.items():
        if names := [name for name in tensors if re.search(pattern, name)]:
            found.append(part)
            for name in names:
                del tensors[name]
    return [f"Left out, because jaxmp does not run it: {' and '.join(found)}. Exports lack it too."] if found else []


def unwrapped(name: str) -> str:
    """A tensor's name without what DistributedDataParallel, torch.compile, FSDP and activation checkpointing add."""
    name = re.sub(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", "", name)
    return re.sub(r"^(module\.)+", "", name)


def is_ungathered(file: TensorFile) -> bool:
    """Under ZeRO-3, a model's own state dict has empty tensors."""
    return any(tensor.shape == (0,) for tensor in file.tensors.values())


def check_gathered(file: TensorFile) -> None:
    if is_ungathered(file):
        raise JaxmpError(
            f"{file.path} has empty tensors: it was saved under ZeRO-3, without gathering the weights. Give the "
            "run's checkpoint folder, which has config.json, `latest` and the ranks' files; or save again with "
            "stage3_gather_16bit_weights_on_model_save."
        )


def read_ranks(folder: Path, pattern: str) -> list[TensorFile]:
    """The files of `folder` that match `pattern`, whose group is the rank. They must be one checkpoint's."""
    numbered = []
    for path in folder.iterdir():
        if match := re.fullmatch(pattern, path.name):
            numbered.append((int(match[1]), path))
    numbered.sort()
    for rank, (number, path) in enumerate(numbered):
        if number < rank:
            _, previous = numbered[rank - 1]
            raise JaxmpError(f"{path} and {previous.name} are both rank {number}. Move one elsewhere.")
        if number > rank:
            raise missing_shard(path, rank, f"there is a {path.name}")
    ranks = [read_torch(path) for _, path in numbered]
    for other in ranks[1:]:
        _check_alike(ranks[0], other)
    return ranks


def missing_shard(sibling: Path, rank: int, evidence: str) -> JaxmpError:
    name = re.sub(r"\d+", f"{rank:02d}", sibling.name, count=1)
    return JaxmpError(f"The shard {sibling.with_name(name)} is missing: {evidence}. Copy or download it too.")


def same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same bits. They are read a block at a time, up to the first difference."""
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not a.shape or not a.nbytes:
        return False
    rows = a.shape[0]
    step = max(_BLOCK_BYTES * rows // a.nbytes, 1)
    bits = f"u{a.dtype.itemsize}"
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        if not np.array_equal(a.rows(start, stop).read().view(bits), b.rows(start, stop).read().view(bits)):
            return False
    return True


def _check_alike(first: TensorFile, other: TensorFile) -> None:
    foreign = "The shards are not from one checkpoint. Copy them again."
    for having, lacking in ((first, other), (other, first)):
        if names := [name for name in having.tensors if name not in lacking.tensors]:
            raise JaxmpError(f"{some(names)} is in {having.path.name} but missing from {lacking.path}. {foreign}")
    for name, tensor in first.tensors.items():
        theirs = other.tensors[name]
        if (tensor.shape, tensor.dtype) != (theirs.shape, theirs.dtype):
            raise JaxmpError(
                f"{name} is {theirs.dtype} of the shape {theirs.shape} in {other.path}, but {tensor.dtype} of the "
                f"shape {tensor.shape} in {first.path.name}. {foreign}"
            )
    expected, found = first.facts.get("iteration"), other.facts.get("iteration")
    if expected is not None and found is not None and found != expected:
        raise JaxmpError(f"{other.path} is from iteration {found}, but {first.path.name} is from {expected}. {foreign}")
