"""Getting a batch of prompts ready on the host: where each ends, what follows it, and a bucketed length."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmp.decoding.protocol import Generator
from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import round_up
from jaxmp.kernels.attention.mask import Mask
from jaxmp.nn.inputs import Inputs
from jaxmp.sharding.padded import pad_ends
from jaxmp.types import Array


class Origin(NamedTuple):
    """What the passes after the first need to know of the prompts."""

    first: Array  # [batch]: the index of the first real token
    last: Array  # [batch]: the index of the last
    positions: Array  # [batch, seq] or [batch, 2, seq]
    next_position: Array  # [batch] or [batch, 2]
    position_step: Array  # the same shape: what each further token adds
    history: Array  # [batch, seq]: the real tokens, moved to the right end, after -1s
    source: Inputs | None  # an encoder's inputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prompt:
    """A batch of prompts, padded on the right to a bucketed length. See `Origin` for the arrays."""

    inputs: Inputs
    last: np.ndarray
    next_position: np.ndarray
    position_step: np.ndarray
    # Whether reading it in parts gives what reading it whole does.
    can_be_cut: bool = dataclasses.field(metadata={"static": True})

    @property
    def length(self) -> int:
        return self.inputs.shape[1]

    @property
    def source_length(self) -> int:
        """That of an encoder's inputs, or 0."""
        return 0 if self.inputs.source is None else self.inputs.source.shape[1]

    @staticmethod
    def joined(prompts: Sequence["Prompt"]) -> "Prompt":
        """As one batch, at the length of the longest."""

        def join(*arrays: np.ndarray) -> np.ndarray:
            widest = np.max([x.shape for x in arrays], axis=0)[1:]
            return np.concatenate([pad_ends(np.asarray(x), (len(x), *widest)) for x in arrays])

        return jax.tree.map(join, *prompts)

    def with_rows(self, count: int) -> "Prompt":
        """With copies of the last row added, up to `count` rows."""
        rows = np.minimum(np.arange(count), len(self.last) - 1)
        return jax.tree.map(lambda x: np.asarray(x)[rows], self)

    def head(self, length: int) -> Inputs:
        """The first `length` tokens, with their mask."""
        if length == self.length:
            return self.inputs
        mask = dataclasses.replace(self.inputs.mask, keys=_real_tokens(self.inputs)[:, :length])
        return dataclasses.replace(self.tokens(0, length), mask=mask)

    def tokens(self, start: int, length: int) -> Inputs:
        """`length` tokens from `start` on, which may pass the end. They have no mask."""

        def cut(x: Array, axis: int) -> np.ndarray:
            return np.take(x, start + np.arange(length), axis, mode="clip")

        inputs = self.inputs
        return Inputs(
            ids=None if inputs.ids is None else cut(inputs.ids, 1),
            embeds=None if inputs.embeds is None else cut(inputs.embeds, 1),
            mask=Mask(),
            positions=cut(inputs.positions, -1),
        )

    def visible(self, slots: int) -> np.ndarray:
        """[batch, slots]: what each prompt's last token sees, and so what a new token does."""
        dense = self.inputs.mask.dense
        seen = _real_tokens(self.inputs) if dense is None else np.asarray(dense)[np.arange(len(dense)), self.last]
        return np.pad(seen, [(0, 0), (0, slots - self.length)])

    def origin(self, length: int) -> Origin:
        """With arrays for prompts of up to `length` tokens."""
        inputs = self.inputs
        real = _real_tokens(inputs)
        history = np.full((len(real), length), -1, np.int32)
        if inputs.ids is not None:
            for row, ids, keep in zip(history, inputs.ids, real, strict=True):
                row[-keep.sum() :] = ids[keep]
        first = real.argmax(1).astype(np.int32)
        positions = self.tokens(0, length).positions
        return Origin(first, self.last, positions, self.next_position, self.position_step, history, inputs.source)


def bucket_of_rows(count: int, on_cpu: bool) -> int:
    """`count` rounded up to a power of two while idle rows cost little, and from there on by at most a quarter."""
    return _rounded_up(count, coarse_up_to=8 if on_cpu else 16)


def bucket(length: int) -> int:
    """`length` rounded up to 32, 64, 128 or 256, and from there on by at most a quarter."""
    return max(_rounded_up(length, coarse_up_to=256), 32)


def _rounded_up(size: int, coarse_up_to: int) -> int:
    power_of_two = 1 << (size - 1).bit_length()
    return power_of_two if size <= coarse_up_to else round_up(size, power_of_two // 8)


def read_prompt(model: Generator, inputs: Inputs, max_new_tokens: int) -> Prompt:
    if inputs.mask.segments is not None:
        raise JaxmpError("generate takes one prompt a row, so it takes no segment_ids.")
    _check_no_row_is_empty(inputs)
    if inputs.source is not None:
        _check_no_row_is_empty(inputs.source)

    real = _real_tokens(inputs)
    positions = [row[..., keep] for row, keep in zip(np.asarray(inputs.positions), real, strict=True)]
    step = np.array([model.position_step(row) for row in positions], np.int32)
    last_position = np.stack([row[..., -1] for row in positions])

    # The last new token is never fed back, so it needs no position.
    furthest = int((last_position + step * (max_new_tokens - 1)).max())
    limit = model.position_limit
    if limit is not None and furthest >= limit:
        raise JaxmpError(
            f"max_new_tokens={max_new_tokens} would reach position {furthest}, but the model has {limit} "
            f"positions (0 to {limit - 1}). Ask for at most {max_new_tokens - (furthest - limit + 1)} new tokens."
        )

    last = real.shape[1] - 1 - real[:, ::-1].argmax(1)
    mask = inputs.mask
    is_causal = mask.causal and mask.prefix_length is None and mask.dense is None
    can_be_cut = is_causal and inputs.source is None and model.reads_prompts_in_parts
    return Prompt(_bucketed(inputs), last.astype(np.int32), last_position + step, step, can_be_cut)


def _check_no_row_is_empty(inputs: Inputs) -> None:
    has_token = _real_tokens(inputs).any(1)
    if not has_token.all():
        raise JaxmpError(f"Row {has_token.argmin()} of the attention mask hides every token. Give it a prompt.")


def _real_tokens(inputs: Inputs) -> np.ndarray:
    """[batch, seq] booleans, False on padding."""
    mask = inputs.mask
    if mask.dense is not None:
        return np.asarray(mask.dense.any(1))
    if mask.keys is not None:
        return np.asarray(mask.keys)
    return np.ones(inputs.shape, bool)


def _bucketed(inputs: Inputs) -> Inputs:
    """`inputs` with hidden padding on the right, where it moves no position and no prefix."""
    length = inputs.shape[1]
    # A decoder that starts from its one start token has nothing to bucket.
    extra = 0 if inputs.source is not None and length == 1 else bucket(length) - length

    def pad(array: Array, *axes: int) -> np.ndarray:
        return np.pad(array, [(0, extra if axis in axes else 0) for axis in range(array.ndim)])

    dense = None if inputs.mask.dense is None else pad(inputs.mask.dense, 1, 2)
    return dataclasses.replace(
        inputs,
        ids=None if inputs.ids is None else pad(inputs.ids, 1),
        embeds=None if inputs.embeds is None else pad(inputs.embeds, 1),
        positions=pad(inputs.positions, inputs.positions.ndim - 1),
        mask=dataclasses.replace(inputs.mask, keys=pad(_real_tokens(inputs), 1), dense=dense),
        source=None if inputs.source is None else _bucketed(inputs.source),
    )
