"""Megatron's indexed data sets: PREFIX.bin holds the tokens, and PREFIX.idx where each sequence starts."""

import array
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxmp.data.files import check_file, replace_file
from jaxmp.errors import JaxmpError

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document boundaries
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by Megatron's codes
_INT32 = 4
_UINT16 = 8


@dataclass(frozen=True)
class Indexed:
    """Document i is tokens[starts[i]:starts[i + 1]]. The tokens stay on the disk."""

    path: Path
    dtype: np.dtype
    starts: np.ndarray

    def read(self, start: int, stop: int) -> np.ndarray:
        # Not a memory map, whose pages would count as the process's memory.
        return np.fromfile(self.path, self.dtype, stop - start, offset=start * self.dtype.itemsize)


def indexed_prefix(path: Path) -> Path | None:
    """The prefix, if `path` is one, or either of its files."""
    if path.suffix in (".bin", ".idx"):
        return path.with_suffix("")
    return path if not path.exists() and Path(f"{path}.idx").exists() else None


def read_indexed(prefix: Path) -> Indexed:
    index_file = Path(f"{prefix}.idx")
    token_file = Path(f"{prefix}.bin")
    index_size = check_file(index_file)
    token_size = check_file(token_file)
    with index_file.open("rb") as file:
        magic, version, code, sequences, documents = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC or version != 1 or code not in _DTYPES:
            raise JaxmpError(f"{index_file} is not a Megatron index of token ids. Make it with --dataset-impl mmap.")
        if index_size < _HEADER.size + (4 + 8) * sequences + 8 * documents:
            raise JaxmpError(f"{index_file} is cut short. Copy it again.")
        lengths = np.fromfile(file, "<i4", sequences)
        byte_offsets = np.fromfile(file, "<i8", sequences)
        first_sequences = np.fromfile(file, "<i8", documents)  # of each document

    dtype = np.dtype(_DTYPES[code])
    edges = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])  # each sequence's first token, and the total
    if (
        (lengths < 0).any()
        or (byte_offsets != edges[:-1] * dtype.itemsize).any()
        or ((first_sequences < 0) | (first_sequences > sequences)).any()
    ):
        raise JaxmpError(f"{index_file} is damaged: its lengths and offsets disagree. Copy or make it again.")
    described = edges[-1] * dtype.itemsize
    if token_size != described:
        raise JaxmpError(
            f"{token_file} has {token_size:,} bytes, but {index_file.name} describes {described:,}. "
            "Copy both files again."
        )
    return Indexed(token_file, dtype, np.unique(np.concatenate([[0], edges[first_sequences], edges[-1:]])))


def write_indexed(prefix: Path, sequences: Iterable[tuple[Sequence[int], bool]], vocab_size: int) -> None:
    """Each sequence is some ids, and whether they end a document. The index appears last, and only when complete."""
    code = _UINT16 if vocab_size <= 2**16 else _INT32
    dtype = np.dtype(_DTYPES[code])
    lengths = array.array("i")
    first_sequences = array.array("q", [0])
    with Path(f"{prefix}.bin").open("wb") as file:
        for ids, ends_document in sequences:
            file.write(np.asarray(ids, dtype).tobytes())
            lengths.append(len(ids))
            if ends_document:
                first_sequences.append(len(lengths))
        file.flush()
        os.fsync(file.fileno())

    sizes = np.asarray(lengths, "<i4")
    byte_offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize
    header = _HEADER.pack(_MAGIC, 1, code, len(sizes), len(first_sequences))
    body = sizes.tobytes() + byte_offsets.tobytes() + np.asarray(first_sequences, "<i8").tobytes()
    replace_file(Path(f"{prefix}.idx"), header + body)
