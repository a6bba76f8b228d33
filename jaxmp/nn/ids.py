"""Checking ids against the table that they index, before any cast can hide a bad one."""

from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxmp.errors import JaxmpError
from jaxmp.sharding.transfers import to_host
from jaxmp.types import Array


class TokenNames(Protocol):
    """The part of a tokenizer that lets an error name the token of a bad id."""

    def id_to_token(self, index: int, /) -> str | None: ...


class _Outlier(NamedTuple):
    where: list[int]
    value: int


def as_array(value: object, name: str) -> Array:
    """A tracer as it is, and anything else as a NumPy array with its own dtype."""
    if isinstance(value, jax.core.Tracer):
        return value
    try:
        return to_host(value)
    except ValueError:
        raise JaxmpError(
            f"The rows of {name} differ in length. Pad them to one length, and pass an attention_mask."
        ) from None


def as_integers(value: object, name: str) -> Array:
    array = as_array(value, name)
    if array.size and not np.issubdtype(array.dtype, np.integer):
        example = f" (such as {array.flat[0]})" if isinstance(array, np.ndarray) else ""
        remedy = "Encode text with a tokenizer." if array.dtype.kind in "US" else "Pass them as int32 or int64."
        raise JaxmpError(f"{name} must be integers, not {array.dtype}{example}. {remedy}")
    return array


def check_ids(value: object, rows: int, name: str = "input_ids", tokenizer: TokenNames | None = None) -> Array:
    """`value` as int32, if every id is a row of the table. A tracer's values cannot be checked."""
    return _check_tokens(as_integers(value, name), rows, name, tokenizer)


def check_labels(value: object, rows: int, tokenizer: TokenNames | None = None) -> Array:
    """As `check_ids`, but a negative label, which means "ignore", becomes -1."""
    labels = as_integers(value, "labels")
    if labels.dtype.kind == "i":
        labels = labels.clip(-1, None)
    return _check_tokens(labels, rows, "labels", tokenizer, least=-1)


def check_positions(value: object, rows: int | None, name: str = "position_ids") -> Array:
    """`value` as int32, if every position is in a table of `rows` rows (None: there is no table)."""
    positions = as_integers(value, name)
    limit = rows or 2**31
    bad = _first_outside(positions, 0, limit)
    if bad is not None:
        raise JaxmpError(
            f"Position {bad.value} ({name}{bad.where}) is outside the model's {limit} positions "
            f"(0 to {limit - 1}). Shorten the text, or correct the positions."
        )
    return positions.astype(np.int32)


def _check_tokens(ids: Array, rows: int, name: str, tokenizer: TokenNames | None, least: int = 0) -> Array:
    bad = _first_outside(ids, least, rows)
    if bad is None:
        return ids.astype(np.int32)
    token = None if tokenizer is None else tokenizer.id_to_token(bad.value)
    spelling = f" ({token!r})" if token else ""
    if bad.value < 0:
        remedy = "Pad with a real id and pass an attention_mask; only labels may be negative."
    else:
        remedy = (
            f"If the token was added to the tokenizer, call jaxmp.resize_embeddings(model, {bad.value + 1}), or pad "
            "with an existing id. Otherwise the tokenizer is not this model's."
        )
    raise JaxmpError(
        f"{name}{bad.where} is id {bad.value}{spelling}, but the embedding table has {rows} rows "
        f"(ids 0 to {rows - 1}). {remedy}"
    )


def _first_outside(array: Array, least: int, limit: int) -> _Outlier | None:
    if isinstance(array, jax.core.Tracer) or not array.size:
        return None
    if int(array.min()) >= least and int(array.max()) < limit:
        return None
    where = np.argwhere((array < least) | (array >= limit))[0]
    return _Outlier(where.tolist(), int(array[tuple(where)]))
