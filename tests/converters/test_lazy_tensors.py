"""Lazy tensors give NumPy's results, and read no more than they must."""

import numpy as np
import pytest

from jaxmp.tensor import Tensor, concatenate

VALUES = np.arange(48, dtype=np.float32).reshape(8, 6)


def watched(values, *, rows=True, blocks=False):
    """A tensor, and a list that gains the size of each read."""
    sizes = []

    def read(index):
        sizes.append(values[index].size)
        return values[index]

    read_rows = (lambda start, stop: read(slice(start, stop))) if rows else None
    return Tensor(values.shape, values.dtype, lambda: read(...), read_rows, read if blocks else None), sizes


@pytest.mark.parametrize(
    ("indices", "whole", "by_rows", "by_blocks"),
    [
        ([np.s_[2:4, 1:3], np.s_[2:4, 3:5]], [48], [12], [8]),
        ([np.s_[1:2, :2], np.s_[6:7, 4:], np.s_[1:2, :2]], [48], [36], [2, 2]),
        ([np.s_[:, :]] * 2, [48], [48], [48]),
    ],
    ids=["neighbours", "apart", "copies"],
)
def test_blocks(indices, whole, by_rows, by_blocks):
    for access, reads in [({"rows": False}, whole), ({}, by_rows), ({"blocks": True}, by_blocks)]:
        tensor, sizes = watched(VALUES, **access)
        found = tensor.astype(np.dtype(np.float16)).blocks(indices)
        assert [block.tolist() for block in found] == [VALUES[index].tolist() for index in indices]
        assert {block.dtype.name for block in found} == {"float16"}
        assert sizes == reads


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_a_reshaped_concatenation(axis):
    parts, sizes = zip(*map(watched, np.split(VALUES, 2, axis)), strict=True)
    rows = concatenate(parts, axis).reshape((4, 2, 6)).rows(1, 4).rows(0, 2)
    assert np.array_equal(rows.read(), VALUES.reshape(4, 2, 6)[1:3])
    assert sizes == ([12], [12])
