"""What a batch holds, for the progress line."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jaxmp.data.examples import Extent
from jaxmp.types import PyTree


@dataclass(frozen=True)
class Counts:
    examples: int
    tokens: int  # without the padding
    labels: int | None


def count_batch(rows: PyTree, examples: int, extents: list[Extent]) -> Counts:
    """The counts of a global batch of `examples`.

    What its `extents` do not say is extrapolated from the `rows` that this process has.
    """
    arrays = {}
    if isinstance(rows, Mapping):
        arrays = {name: x for name, x in rows.items() if isinstance(x, np.ndarray)}

    def extrapolated(mask: np.ndarray) -> int:
        return round(mask.sum() * examples / len(mask))

    if extents:
        tokens = sum(int(extent.lengths.sum()) for extent in extents)
    else:
        tokens = sum(extrapolated(mask) for mask in _token_masks(arrays))
    labels = extrapolated(arrays["labels"] >= 0) if "labels" in arrays else None
    return Counts(examples, tokens, labels)


def _token_masks(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """For each array of ids, where it is not padding."""
    masks = []
    labels = arrays.get("labels")
    if "decoder_input_ids" in arrays:
        masks.append(_token_mask(arrays["decoder_input_ids"], arrays.get("decoder_attention_mask"), labels))
        labels = None  # they say nothing about the encoder's rows
    if "input_ids" in arrays:
        masks.append(_token_mask(arrays["input_ids"], arrays.get("attention_mask"), labels))
    return masks


def _token_mask(ids: np.ndarray, attention_mask: np.ndarray | None, labels: np.ndarray | None) -> np.ndarray:
    if attention_mask is not None and attention_mask.shape == ids.shape:
        return attention_mask != 0
    if labels is not None and labels.shape == ids.shape:
        # Padding is then what follows a row's last label.
        labels_from_here_on = np.cumsum(labels[..., ::-1] >= 0, -1)[..., ::-1]
        return labels_from_here_on > 0
    return np.ones(ids.shape, bool)
