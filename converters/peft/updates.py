"""A LoRA adapter's update of one weight, as it comes out of a PEFT file."""

from typing import NamedTuple

import numpy as np

from jaxmp.tensor import Tensor


class Update(NamedTuple):
    """What is added to one weight: scale * b @ a. For experts, both factors have a leading axis of them."""

    a: Tensor
    b: Tensor
    scale: float
    magnitude: Tensor | None = None  # DoRA's, which each row of the sum is then rescaled to

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


def padded(update: Update | None, shape: tuple[int, ...], rank: int, scale: float) -> tuple[Tensor, Tensor]:
    """A and B of this rank, such that scale * B @ A is the update of a weight of this shape. None gives zeros."""
    if update is not None and (update.rank, update.scale) == (rank, scale):
        return update.a, update.b
    *experts, outputs, inputs = shape
    a = np.zeros((*experts, rank, inputs), np.float32)
    b = np.zeros((*experts, outputs, rank), np.float32)
    if update is not None:
        a[..., : update.rank, :] = update.a.read()
        b[..., : update.rank] = update.b.read().astype(np.float32) * (update.scale / scale)
    return Tensor.of(a), Tensor.of(b)


def common_size(updates: list[Update]) -> tuple[int, float]:
    """A rank and a scale that all of the `updates` can be `padded` to."""
    return max(update.rank for update in updates), max(update.scale for update in updates) or 1.0
