"""Filling the blanks of a prompt one by one, as the scripts of GLM and GLM-130B do."""

from typing import Any

import numpy as np

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.decoding.generate import generate
from jaxmp.models.base import Model
from jaxmp.models.blanks import blank_context, command_id
from jaxmp.models.text_format import mask_indices


def fill_blanks(model: Model, tokenizer: Tokenizer, context: list[int], **options: Any) -> list[list[int]]:
    """The context's pieces between its masks, in turn with the ids generated for each mask.

    Each blank sees the earlier ones. `options` are `generate`'s.
    """
    sop = command_id(tokenizer, "sop")
    if options.get("eos_token_id") is None:
        options["eos_token_id"] = [*tokenizer.specials.stop, command_id(tokenizer, "eos")]
    masks = mask_indices(tokenizer, context)
    pieces = [context[: masks[0]]]
    # The context and the blanks so far, and each token's position and block position.
    ids = list(context)
    positions = [(index, 0) for index in range(len(context))]
    for mask, next_mask in zip(masks, [*masks[1:], len(context)], strict=True):
        if model.positions_2d:
            ids.append(sop)
            positions.append((mask, 1))
            out = generate(model, **_with_positions(ids, positions, len(context)), **options)
        else:  # GLM-130B reads earlier blanks in the place of their masks
            filled = [token for piece in pieces for token in piece]
            out = generate(model, [[*filled, *context[mask:], sop]], **options)
        blank = out.ids[0, : out.lengths[0]].tolist()
        pieces += [blank, context[mask + 1 : next_mask]]
        # As upstream, a blank that was cut off does not show its last token to the later ones.
        shown = blank[: out.ids.shape[1] - 1]
        ids += shown
        positions += [(mask, block_position) for block_position in range(2, len(shown) + 2)]
    return pieces


def first_blank(model: Model, tokenizer: Tokenizer, text: str) -> dict[str, Any]:
    """The inputs with which `fill_blanks` starts, to check them beforehand."""
    context = blank_context(tokenizer, text)
    ids = [*context, command_id(tokenizer, "sop")]
    if not model.positions_2d:
        return {"input_ids": [ids]}
    positions = [*((index, 0) for index in range(len(context))), (mask_indices(tokenizer, context)[0], 1)]
    return _with_positions(ids, positions, len(context))


def _with_positions(ids: list[int], positions: list[tuple[int, int]], context_length: int) -> dict[str, Any]:
    return {"input_ids": [ids], "position_ids": [np.transpose(positions)], "prefix_length": context_length}
