"""Padding rows of ids to a common width."""

from collections.abc import Sequence

import numpy as np

IGNORED = -100  # the label of a token that the loss leaves out
Arrays = dict[str, np.ndarray]


def padded(rows: Sequence[Sequence[int]], width: int, fill: int = 0) -> np.ndarray:
    """The rows as one array [rows, width], padded on the right."""
    array = np.full((len(rows), width), fill, np.int64)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


def padding_mask(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """The attention mask of `padded(rows, width)`: True for the real tokens."""
    lengths = np.array([len(row) for row in rows])
    return np.arange(width) < lengths[:, None]


def pad_rows(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The rows padded to the longest, and their attention mask."""
    width = max(map(len, rows))
    return padded(rows, width), padding_mask(rows, width)


class Widths:
    """The few widths that batches of these `lengths` are padded to.

    Each width costs a compilation, and padding costs every step. So beside the longest length, a quantile becomes a
    width only if it saves a quarter of the next one. Widths are rounded up to 8, as far as `limit` allows.
    """

    def __init__(
        self, lengths: Sequence[int], limit: int | None = None, quantiles: Sequence[float] = (0.9, 0.99)
    ) -> None:
        longest = max(lengths)

        def rounded(length: int) -> int:
            width = -(-length // 8) * 8
            return min(width, max(limit, longest)) if limit else width

        self.choices = [rounded(longest)]
        for quantile in sorted(quantiles, reverse=True):
            width = rounded(int(np.quantile(lengths, quantile, method="higher")))
            if width <= 0.75 * self.choices[0]:
                self.choices.insert(0, width)

    def fit(self, lengths: Sequence[int]) -> int:
        """The narrowest width that holds rows of these lengths."""
        longest = max(lengths)
        return next(width for width in self.choices if width >= longest)
