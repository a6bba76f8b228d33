"""A data set as the training loop sees it. Any batch, and any rows of a batch, can be built on their own."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from jaxmp.errors import JaxmpError
from jaxmp.types import PyTree

Collate = Callable[[list[Any]], PyTree]  # makes a batch from a user's own examples, whatever they are
Draw = tuple[int, int] | None  # seeds a batch's randomness: in training, the run's seed and the batch's number
_MAX_FINGERPRINTED = 2048  # the most examples that are hashed of a data set that is read one at a time
_HASHED_AT_ONCE = 2**22  # elements of an array


class Extent(NamedTuple):
    """How much of a batch's rows is real, for one stack of layers."""

    lengths: np.ndarray  # [examples], or [examples, n] if each has n rows
    width: int  # that they are padded to
    min_width: int = 0  # of the longest row, if it also has padding before its last token

    @property
    def required_width(self) -> int:
        return max(int(self.lengths.max()), self.min_width)


class Examples:
    """The base of the tasks' data sets. A user's own is wrapped by `as_examples`."""

    packs = False  # whether its padding has no effect, so that a step may leave out what lies past the `extents`
    repeatable = True  # whether every process gets the same rows when it asks for them
    prompt_format: str | None = None  # how a task has turned text into prompts; checkpoints note it for `generate`
    corrected = False  # whether release 0.1.0 made other examples of the same files, by leaving something out

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> PyTree:
        """The given `rows` of the batch of the examples `indices`. Its other dimensions may not depend on `rows`."""
        raise NotImplementedError

    def extents(self, indices: np.ndarray) -> list[Extent]:
        """For the batch of `indices`, if they are known: that of the model's own rows, and then an encoder's."""
        return []

    def with_widths(self, widths: Sequence[int]) -> "Examples":
        """The same examples, with every batch padded to `widths`: one for each of the `extents`."""
        raise NotImplementedError

    def get_mask_representatives(self) -> np.ndarray | None:
        """The indices of some examples, if known, such that what is true of their masks is true of all."""
        return None

    def fingerprint(self) -> str:
        """Differs between data sets that give different batches."""
        raise NotImplementedError

    def further_facts(self) -> dict[str, object]:
        """What else identifies the batches. A resumed run compares those of the facts that it has stored."""
        return {}

    def count(self) -> int:
        """The examples as the user counts them. One of those, such as a conversation, may be several here."""
        return len(self)

    def first(self, count: int) -> "Examples":
        return _FirstOf(self, count)

    def picked(self, indices: np.ndarray) -> "Examples":
        return _Picked(self, indices)


class _Picked(Examples):
    def __init__(self, whole: Examples, indices: np.ndarray) -> None:
        self._whole = whole
        self._indices = indices
        self.repeatable = whole.repeatable

    def __len__(self) -> int:
        return len(self._indices)

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> PyTree:
        return self._whole.batch(self._indices[indices], rows, draw)


class _FirstOf(Examples):
    """The first examples of a data set. It also has the attributes of that data set's own class."""

    def __init__(self, whole: Examples, count: int) -> None:
        self._whole = whole
        self._count = min(count, len(whole))

    def __len__(self) -> int:
        return self._count

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> PyTree:
        return self._whole.batch(indices, rows, draw)

    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint(), self._count)

    def __getattr__(self, name: str) -> object:
        return getattr(self._whole, name)


@runtime_checkable
class _Indexable(Protocol):
    """A list, or a data set of PyTorch or Hugging Face."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def as_examples(data: object, collate: Collate | None = None, name: str = "data") -> Examples:
    """A user's data as `Examples`. Errors call it `name`."""
    if isinstance(data, Examples):
        examples = data
    elif isinstance(data, Mapping) and collate is None:
        examples = _Columns(data, name)
    elif isinstance(data, _Indexable) and not isinstance(data, str | bytes | Mapping):
        examples = _Items(data, collate)
    else:
        raise JaxmpError(
            f"{name} must be a dict of arrays with one row an example, or a sequence of examples (which collate "
            f"needs), not {type(data).__name__}. A stream cannot be resumed: for one, use jaxmp.train_step."
        )
    if not len(examples):
        raise JaxmpError(f"{name} has no examples.")
    return examples


def digest(*parts: object) -> str:
    """A hash of arrays, bytes and JSON values. Runs store such hashes, so it must never change."""
    summary = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            summary.update(f"{part.shape}".encode())
            # Equal numbers hash alike, whatever their width.
            dtype = {"i": np.int64, "u": np.int64, "f": np.float32}.get(part.dtype.kind, part.dtype)
            for block in np.array_split(np.atleast_1d(part), part.size // _HASHED_AT_ONCE + 1):
                summary.update(block.astype(dtype).tobytes())
        elif isinstance(part, bytes):
            summary.update(part)
        else:
            summary.update(json.dumps(part, sort_keys=True, default=str).encode())
    return summary.hexdigest()[:32]


class _Columns(Examples):
    """A dict of arrays, with one row for each example."""

    def __init__(self, columns: Mapping[str, object], name: str) -> None:
        self.columns = {key: _stack(value, f"{name}[{key!r}]") for key, value in columns.items()}
        sizes = {key: len(value) if value.ndim else None for key, value in self.columns.items()}
        if len(set(sizes.values())) != 1 or None in sizes.values():
            raise JaxmpError(f"Every array of {name} needs one row an example, but the rows are {sizes}.")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> dict[str, np.ndarray]:
        return {key: value[indices[rows]] for key, value in self.columns.items()}

    def get_mask_representatives(self) -> np.ndarray:
        return np.arange(len(self))

    def fingerprint(self) -> str:
        return digest(*(part for key in sorted(self.columns) for part in (key, self.columns[key])))


class _Items(Examples):
    """A sequence of examples, which are stacked or collated."""

    repeatable = False  # it may augment at random

    def __init__(self, items: _Indexable, collate: Collate | None) -> None:
        self.items = items
        self.collate = collate

    def __len__(self) -> int:
        return len(self.items)

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> PyTree:
        if self.collate is None:
            return _stack_examples([self.items[int(index)] for index in indices[rows]])
        # Its padding may depend on every example, so each process collates them all.
        whole = self.collate([self.items[int(index)] for index in indices])
        if isinstance(whole, Mapping):  # JAX would take a mapping of another class for a leaf
            whole = dict(whole)
        arrays = jax.tree.map(lambda x: _stack(x, "What collate returns"), whole, is_leaf=lambda x: isinstance(x, list))
        if any(x.shape[:1] != indices.shape for x in jax.tree.leaves(arrays)):
            raise JaxmpError("collate must return arrays with one row an example.")
        return jax.tree.map(lambda x: x[rows], arrays)

    def fingerprint(self) -> str:
        sample = np.unique(np.linspace(0, len(self) - 1, _MAX_FINGERPRINTED).astype(int))
        first_reading = self._digest_of(sample[:16])
        if self._digest_of(sample[:16]) != first_reading:  # it augments at random, so only its length identifies it
            return digest(len(self))
        return self._digest_of(sample)

    def _digest_of(self, indices: np.ndarray) -> str:
        leaves = []
        for index in indices:
            leaves += jax.tree.leaves(self.batch(np.array([index]), np.array([0]), None))
        return digest(len(self), *leaves)


def _stack_examples(examples: list[PyTree], name: str = "Each example") -> PyTree:
    first = examples[0]
    if isinstance(first, Mapping):
        if any(not isinstance(example, Mapping) or example.keys() != first.keys() for example in examples):
            raise JaxmpError(f"Every example needs the same keys, here {list(first)}.")
        return {key: _stack_examples([example[key] for example in examples], repr(key)) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack_examples(list(column)) for column in zip(*examples, strict=True))
    return _stack(examples, name)


def _stack(rows: object, name: str) -> np.ndarray:
    try:
        array = np.asarray(rows)
    except ValueError:
        raise JaxmpError(
            f"{name} differs in shape between examples. Pad them to one length (labels with -100), or pass collate=."
        ) from None
    if array.dtype.kind in "OUS":
        raise JaxmpError(f"{name} holds {array.dtype} values. Tokenise them, or pass collate= to do so.")
    return array
