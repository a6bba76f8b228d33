"""A language model's keywords, checked and in one form.

The code here runs on NumPy arrays, where it can raise, and on tracers alike.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import namespace, running_maximum, segment_starts
from jaxmp.kernels.attention.mask import Mask
from jaxmp.nn.ids import TokenNames, as_array, as_integers, check_ids, check_positions
from jaxmp.types import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Inputs:
    """One batch for one stack of layers. It has `ids` [batch, seq] or `embeds` [batch, seq, size]."""

    ids: Array | None = None
    embeds: Array | None = None
    mask: Mask
    positions: Array  # [batch, seq], or [batch, 2, seq] for the GLM family
    key_positions: Array | None = None  # while decoding, the positions of the KV cache's slots
    token_types: Array | None = None
    source: "Inputs | None" = None  # an encoder's inputs

    @property
    def shape(self) -> tuple[int, int]:
        """(batch, seq)."""
        return _batch_and_length(self.ids, self.embeds)


def read_inputs(
    keywords: Mapping[str, object],
    table: tuple[int, int],
    tokenizer: TokenNames | None,
    *,
    causal: bool,
    prefix: str = "",
) -> Inputs:
    """The ids or embeddings and the mask among `keywords`, for an embedding table of the shape `table`.

    The keywords' names start with `prefix`, as in "decoder_input_ids". The positions are the tokens' indices,
    until the model puts its own in their place.
    """
    rows, size = table
    ids_name = f"{prefix}input_ids"
    embeds_name = f"{prefix}inputs_embeds"
    mask_name = f"{prefix}attention_mask"
    if (keywords.get(ids_name) is None) == (keywords.get(embeds_name) is None):
        raise JaxmpError(f"Pass exactly one of {ids_name} and {embeds_name}.")
    ids = _read_ids(keywords.get(ids_name), ids_name, rows, tokenizer)
    embeds = _read_embeds(keywords.get(embeds_name), embeds_name, size)
    shape = _batch_and_length(ids, embeds)

    mask = _read_mask(keywords.get(mask_name), mask_name, shape, causal)
    given_segments = keywords.get(f"{prefix}segment_ids")
    if given_segments is not None:
        segments = read_positions(given_segments, shape, "segment_ids")
        mask = dataclasses.replace(mask, segments=check_positions(segments, None, "segment_ids"))
    return Inputs(ids=ids, embeds=embeds, mask=mask, positions=_token_indices(shape))


def read_positions(value: object, shape: tuple[int, ...], name: str = "position_ids") -> Array:
    """Per-token integers of `shape`. One row may stand for the whole batch."""
    array = as_integers(value, name)
    accepted = [shape, (1, *shape[1:])]
    if len(shape) == 2:
        accepted.append(shape[1:])
    if array.shape not in accepted:
        raise JaxmpError(f"{name} must have the shape {shape}, not {array.shape}.")
    return namespace(array).broadcast_to(array, shape)


def count_positions(inputs: Inputs) -> Array:
    """0, 1, 2, ... from the first real token of each row or segment, and 0 on padding."""
    mask = inputs.mask
    xp = namespace(mask.keys, mask.segments)
    index = _token_indices(inputs.shape)
    start = 0 if mask.keys is None else mask.keys.argmax(1)[:, None]
    if mask.segments is not None:
        start = xp.maximum(start, running_maximum(xp.where(segment_starts(mask.segments), index, 0)))
    positions = index - start
    if mask.keys is not None:
        positions = xp.where(mask.keys, positions, 0)
    return positions.astype(np.int32)


def _token_indices(shape: tuple[int, int]) -> np.ndarray:
    return np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)


def _batch_and_length(ids: Array | None, embeds: Array | None) -> tuple[int, int]:
    tokens = embeds if ids is None else ids
    assert tokens is not None
    return tokens.shape[0], tokens.shape[1]


def _read_ids(value: object, name: str, rows: int, tokenizer: TokenNames | None) -> Array | None:
    if value is None:
        return None
    ids = check_ids(value, rows, name, tokenizer)
    if ids.ndim != 2 or not ids.size:
        raise JaxmpError(
            f"{name} must be [batch, seq] with at least one token, not of the shape {ids.shape}. "
            "Pass one sequence as [ids]."
        )
    return ids


def _read_embeds(value: object, name: str, size: int) -> Array | None:
    if value is None:
        return None
    embeds = value if isinstance(value, jax.Array) else as_array(value, name)
    if embeds.ndim != 3 or embeds.shape[2] != size or not embeds.size:
        raise JaxmpError(f"{name} must be [batch, seq, {size}], not {embeds.shape}.")
    return embeds


def _read_mask(value: object, name: str, shape: tuple[int, int], causal: bool) -> Mask:
    if value is None:
        return Mask(causal=causal)
    mask = as_array(value, name)
    batch, length = shape
    if mask.shape not in (shape, (batch, 1, length, length), (1, 1, length, length)):
        hint = " Pass GLM's prefix lengths as prefix_length=." if mask.ndim < 2 else ""
        raise JaxmpError(f"{name} must have the shape {shape} or {(batch, 1, length, length)}, not {mask.shape}.{hint}")
    if isinstance(mask, np.ndarray):
        others = mask[(mask != 0) & (mask != 1)]
        if others.size:
            raise JaxmpError(
                f"{name} must hold 1 (attend) and 0 (hide), but holds {others[0]}. "
                "For an additive mask, pass `mask == 0`."
            )
    if mask.ndim == 2:
        return Mask(causal=causal, keys=mask != 0)
    return Mask(dense=namespace(mask).broadcast_to(mask[:, 0] != 0, (batch, length, length)))
