"""Blank infilling, the way of reading a sequence that GLM, ChatGLM-6B and GLM-130B share.

The context holds mask tokens, and is attended to in both directions. The text for each mask, its blank, follows the
context, starts with the `sop` (start of piece) token, and is attended to causally.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxmp.data.padding import Arrays
from jaxmp.data.tokenising import plain_ids
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import namespace, running_maximum
from jaxmp.models.base import Keywords, Model
from jaxmp.models.config import Config
from jaxmp.models.text_format import MASKS, SeparateAnswerFormat, has_mask, mask_indices
from jaxmp.nn.ids import as_integers
from jaxmp.nn.inputs import Inputs, count_positions, read_positions
from jaxmp.sharding.tracing import is_traced
from jaxmp.types import Array


@dataclass(frozen=True, kw_only=True)
class BlankConfig(Config):
    """With these ids, which come from the tokenizer, positions and prefix lengths follow from the text."""

    sop_token_id: int | None = None
    mask_token_ids: tuple[int, ...] = ()
    gmask_token_id: int | None = None


class BlankModel(Model):
    """Positions are [batch, 2, seq]. The first row is the position in the context, which a blank takes from its mask.
    The second is the block position: 0 in the context, and 1, 2, ... within a blank.

    A model without `positions_2d` has only the first row, and counts on through a [gMASK] blank.
    """

    keywords = (*Model.keywords, "prefix_length")

    config: BlankConfig

    @property
    def positions_2d(self) -> bool:
        return True

    def position_step(self, positions: np.ndarray) -> int | tuple[int, int]:
        if self.positions_2d:
            in_blank = positions[1, -1] > 0
            return (0, 1) if in_blank else (1, 0)
        counts_on = positions[-1] > positions[:-1].max(initial=-1)
        return int(counts_on)

    def _inputs(self, keywords: Keywords, labels: Array | None) -> Inputs:
        inputs = self._read(keywords, causal=True)
        batch, length = inputs.shape
        positions = None
        if "position_ids" in keywords:
            shape = (batch, 2, length) if self.positions_2d else (batch, length)
            positions = read_positions(keywords["position_ids"], shape)

        prefix_given = "prefix_length" in keywords
        if prefix_given:
            prefix = _read_prefix(keywords["prefix_length"], batch, length)
        elif positions is not None and self.positions_2d:
            prefix = (positions[:, 1] > 0).argmax(1)
        else:
            prefix = self._find(inputs, [self.config.sop_token_id]).argmax(1)
        if inputs.mask.segments is not None and not is_traced(prefix) and prefix.any():
            raise JaxmpError(
                "A row has one context and its blanks, so segment_ids cannot pack several. Give each its own row, or "
                "for plain causal text pass prefix_length=0."
            )

        if positions is None:
            positions = self._positions(inputs, prefix, prefix_given)
        mask = inputs.mask
        if mask.dense is None or prefix_given:
            mask = dataclasses.replace(mask, causal=True, prefix_length=prefix.astype(np.int32))
        return dataclasses.replace(inputs, mask=mask, positions=positions)

    def _find(self, inputs: Inputs, tokens: Sequence[int | None]) -> Array:
        """[batch, seq] booleans: where the real tokens are one of `tokens`."""
        found: Array = np.zeros(inputs.shape, bool)
        for token in tokens:
            if token is not None and inputs.ids is not None:
                found = (inputs.ids == token) | found
        return found if inputs.mask.keys is None else inputs.mask.keys & found

    def _positions(self, inputs: Inputs, prefix: Array, prefix_given: bool) -> Array:
        """The n-th blank belongs to the n-th mask. In a row without a mask, positions count as usual."""
        xp = namespace(inputs, prefix)
        counted = count_positions(inputs)
        index = xp.arange(inputs.shape[1])
        after_context = index >= prefix[:, None]
        is_mask = ~after_context & self._find(inputs, [*self.config.mask_token_ids, self.config.gmask_token_id])
        starts_blank = after_context & self._find(inputs, [self.config.sop_token_id])
        if prefix_given:  # the first blank starts there, whatever its first token is
            starts_blank |= index == prefix[:, None]

        mask_count = is_mask.sum(1, keepdims=True)
        in_blank = after_context & (mask_count > 0)
        blank_number = xp.clip(xp.cumsum(starts_blank, 1) - 1, 0, xp.maximum(mask_count - 1, 0))
        masks_first = xp.argsort(~is_mask, axis=1, stable=True)
        own_mask = xp.take_along_axis(masks_first, blank_number, 1)
        if not self.positions_2d:
            in_blank &= ~xp.take_along_axis(self._find(inputs, [self.config.gmask_token_id]), own_mask, 1)
        positions = xp.where(in_blank, xp.take_along_axis(counted, own_mask, 1), counted)
        if not self.positions_2d:
            return positions

        block_positions = xp.where(in_blank, index + 1 - running_maximum(xp.where(starts_blank, index, 0)), 0)
        if inputs.mask.keys is not None:
            block_positions = xp.where(inputs.mask.keys, block_positions, 0)
        return xp.stack([positions, block_positions], axis=1)


def _read_prefix(value: object, batch: int, length: int) -> Array:
    prefix = as_integers(value, "prefix_length")
    if prefix.shape not in ((), (1,), (batch,)):
        raise JaxmpError(f"prefix_length must be one number per row, ({batch},), not of the shape {prefix.shape}.")
    if not is_traced(prefix):
        wrong = prefix[(prefix < 0) | (prefix > length)]
        if wrong.size:
            raise JaxmpError(f"prefix_length must be between 0 and the sequence's {length} tokens, not {wrong[0]}.")
    return namespace(prefix).broadcast_to(prefix, (batch,))


class BlankFormat(SeparateAnswerFormat):
    """What the text formats of GLM and ChatGLM share."""

    can_be_backbone = False

    def document_prefix(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        return ()

    def causal_inputs(self) -> Arrays:
        return {"prefix_length": np.array(0)}

    def fills_blanks(self, tokenizer: Tokenizer) -> bool:
        return tokenizer.settings.family in ("glm", "glm130b")  # ChatGLM-6B's tokenizer opens the blank by itself


def command_id(tokenizer: Tokenizer, role: str) -> int:
    """The id of one of GLM's command tokens, such as "cls", "sop" or "mask"."""
    index = tokenizer.specials.roles.get(role)
    if index is None:
        raise JaxmpError(f"This tokenizer lacks GLM's command tokens, such as {role}. Give the model's own.")
    return index


def blank_context(tokenizer: Tokenizer, text: str) -> list[int]:
    """The context for a prompt, as in the scripts of GLM and GLM-130B.

    A prompt without a mask token is to be continued, and gets one at its end.
    """
    roles = tokenizer.specials.roles
    if not has_mask(text):
        text += " [MASK]" if roles["gmask"] is None else " [gMASK]"
    for token in MASKS:
        if token in text and tokenizer.token_to_id(token) is None:
            raise JaxmpError(f"This model was trained without {token}. Use [MASK].")
    ids = plain_ids(tokenizer, text)
    if tokenizer.settings.family == "glm130b":
        open_ended = bool(mask_indices(tokenizer, ids[-1:]))
    else:  # the Hub's tokenizer, which puts an end token after every text, does so after [gMASK] too
        open_ended = ids[-1] == roles["gmask"] and not tokenizer.specials.suffix
    context = [roles.get("cls"), *ids]
    if not open_ended:
        context.append(roles["eos"])
    return [index for index in context if index is not None]
