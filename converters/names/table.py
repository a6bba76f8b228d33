"""A table of names: which of our parameters each PyTorch tensor holds, and how."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

Packing = Literal["plain", "per_head", "rotary_pairs", "transposed"]

EACH_EXPERT = "*"  # in their name, an expert's number
QKV = ("attention.query", "attention.key", "attention.value")


@dataclass(frozen=True)
class Fused:
    """Modules of ours that one tensor holds, in row order. The packings are:

    plain: each shard holds its rows of the first, then of the second, and so on.
    per_head: the rows of head 0 of each, then of head 1.
    rotary_pairs: within a head, the channels that rotate together are neighbours.
    transposed: as plain, but stored [in, out].
    """

    paths: tuple[str, ...]
    packing: Packing = "plain"


@dataclass(frozen=True)
class Tied:
    """A tensor that may be tied to our module `original`, as an output layer is to the embedding.

    If the model has a module at `path`, the tensor is that module's. Otherwise it is a copy of `original`, which a
    file may leave out, and which an export holds only if `written`.
    """

    original: str
    path: str = ""
    written: bool = False


Row = str | Fused | Tied
# From their module or tensor to ours. "{}" is a layer's number. A row is skipped wherever the model lacks its modules.
Table = Mapping[str, Row]


def prefixed(theirs: str, table: Table, ours: str) -> Table:
    """`table` under a prefix on each side."""
    return {theirs + name: _under(ours, row) for name, row in table.items()}


def layer(theirs: str, table: Table) -> Table:
    """The rows of one block, for every layer. `theirs` is the prefix of their layers, such as "model.layers.{}."."""
    return prefixed(theirs, table, "layers.{}.")


def _under(prefix: str, row: Row) -> Row:
    if isinstance(row, Fused):
        return replace(row, paths=tuple(prefix + path for path in row.paths))
    if isinstance(row, Tied):
        return replace(row, original=prefix + row.original, path=prefix + row.path if row.path else "")
    return prefix + row
