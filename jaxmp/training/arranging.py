"""Inspecting a batch's masks on the host, so that cuDNN can be given lengths and offsets in place of a dense mask."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from flax import nnx

from jaxmp.data.examples import Examples
from jaxmp.kernels.array_ops import segment_starts
from jaxmp.nn.arrangement import ARRANGEMENT, Arrangement
from jaxmp.nn.attention.layer import Attention
from jaxmp.nn.setup import placement_of
from jaxmp.training.loss import does_read_arrangement, has_fused_loss
from jaxmp.training.result import LossFn

Batch = Mapping[str, np.ndarray | Arrangement]
_PADDING_MASKS = ("attention_mask", "decoder_attention_mask")
# How many documents of a row cuDNN is prepared for. Each count is a compilation, and a larger one takes more memory.
_SEGMENT_COUNTS = (8, 32)
_ROWS_PER_CHUNK = 1024


def can_arrange(model: nnx.Module, loss_fn: LossFn) -> bool:
    """Only jaxmp's own layers and losses are known to treat tokens one by one, and to read an `Arrangement`."""
    is_all_ours = all(type(module).__module__.startswith("jaxmp.") for _, module in nnx.iter_modules(model))
    return is_all_ours and does_read_arrangement(loss_fn) and has_fused_loss(model)


def wants_mask_facts(model: nnx.Module, loss_fn: LossFn, *, training: bool) -> bool:
    """Only cuDNN needs them. The portable attention reads the masks itself, and new facts would recompile the step."""
    device = placement_of(model).device
    layers = (module for _, module in nnx.iter_modules(model) if isinstance(module, Attention))
    uses_cudnn = any(layer.why_portable(device, training) is None for layer in layers)
    return uses_cudnn and can_arrange(model, loss_fn)


def has_masks(batch: Batch) -> bool:
    return any(batch.get(name) is not None for name in (*_PADDING_MASKS, "segment_ids"))


def mask_facts(batch: Batch) -> Arrangement:
    """What is true of the masks of a whole, checked batch."""
    masks = [batch[name] for name in _PADDING_MASKS if batch.get(name) is not None]
    segments = batch.get("segment_ids")
    return Arrangement(
        right_padded=bool(masks) and all(map(_is_right_padded, masks)),
        most_segments=_most_segments(np.atleast_2d(segments)) if isinstance(segments, np.ndarray) else None,
    )


def list_mask_facts(examples: Examples) -> list[Arrangement]:
    """One or two sets of facts, of which the last is true of every batch. It is empty if those cannot be known."""
    indices = examples.get_mask_representatives()
    if indices is None:
        return []
    found = []
    for start in range(0, len(indices), _ROWS_PER_CHUNK):
        chunk = indices[start : start + _ROWS_PER_CHUNK]
        batch = examples.batch(chunk, np.arange(len(chunk)), None)
        if not has_masks(batch):
            return []
        found.append(mask_facts(batch))
    facts = Arrangement(right_padded=all(each.right_padded for each in found))
    if batch.get("segment_ids") is None:
        return [facts]
    segment_counts = [each.most_segments for each in found if each.most_segments is not None]
    if len(segment_counts) == len(found):
        return [replace(facts, most_segments=max(segment_counts))]
    # A few rows with too many segments must not put every batch on the slower path.
    return [replace(facts, most_segments=_SEGMENT_COUNTS[-1]), facts]


def select_mask_facts(batch: Batch, choices: Sequence[Arrangement]) -> Arrangement:
    """The first of `choices` that is true of a whole, checked batch, or else the batch's own facts."""
    own = mask_facts(batch)

    def is_true(facts: Arrangement) -> bool:
        if facts.right_padded and not own.right_padded:
            return False
        if facts.most_segments is None:
            return True
        return own.most_segments is not None and own.most_segments <= facts.most_segments

    return next(filter(is_true, choices), own)


def with_mask_facts(batch: Batch) -> Batch:
    """`batch`, with the facts added to any arrangement that it has."""
    if not has_masks(batch):
        return batch
    return {**batch, ARRANGEMENT: with_facts(batch.get(ARRANGEMENT), mask_facts(batch))}


def with_facts(arrangement: object, facts: Arrangement) -> Arrangement:
    if not isinstance(arrangement, Arrangement):
        return facts
    return replace(arrangement, right_padded=facts.right_padded, most_segments=facts.most_segments)


def _is_right_padded(mask: object) -> bool:
    if not isinstance(mask, np.ndarray):  # it is on the devices
        return False
    real = mask != 0
    return bool((real[..., :-1] >= real[..., 1:]).all())


def _most_segments(segments: np.ndarray) -> int | None:
    """The first of `_SEGMENT_COUNTS` that suffices for every row, if one does and all segments are contiguous."""
    runs = segment_starts(segments).sum(1) + 1
    distinct = segment_starts(np.sort(segments, axis=1)).sum(1) + 1
    if (runs != distinct).any():
        return None
    return next((count for count in _SEGMENT_COUNTS if count >= runs.max()), None)
