"""The bounded KV cache shows each token exactly those within its reach."""

import jax
import numpy as np
import pytest

from jaxmp.decoding.slots import CacheSize, FirstPass, LaterPass
from jaxmp.kernels.attention.window import Reach

# Whole, padded on the left, on the right, and on both sides with a hole.
REAL = np.array([[flag == "1" for flag in row] for row in ("11111111", "00011111", "11000000", "01101110")])
FIRST = REAL.argmax(1)
LAST = np.array([7, 7, 1, 6])
STEPS = 16


@pytest.mark.parametrize("part", [0, 3])
@pytest.mark.parametrize(
    ("reach", "lanes"), [(Reach(1), 2), (Reach(5), 1), (Reach(11), 3), (Reach(40), 3), (Reach(4, chunked=True), 3)]
)
def test_each_token_sees_its_own_ancestors_within_reach(reach, lanes, part):
    batch, length = REAL.shape
    size = CacheSize(length, lanes, STEPS, part)
    assert size.within(reach) <= lanes * reach.size + part

    # Each key is the number of its slot in a cache of all tokens.
    keys = np.broadcast_to(np.arange(part or length)[:, None], (batch, 1, part or length, 1))
    held = np.array(FirstPass(size, LAST).contents(keys, reach))[:, 0, :, 0]

    @jax.jit
    def targets_and_mask(slots, visible):
        later = LaterPass(size, FIRST, LAST, slots, visible)
        return later.targets(reach), later.mask(reach).dense

    def check_pass(slots, visible):
        targets, mask = jax.device_get(targets_and_mask(slots, visible))
        tokens = np.argwhere(slots < size.slots)
        for row, token in tokens:
            held[row, targets[row, token]] = slots[row, token]
        assert (targets[slots == size.slots] == held.shape[1]).all()
        for row, token in tokens:
            seen = np.append(np.flatnonzero(visible[row, token]), slots[row, token])
            places = np.where(seen <= LAST[row], seen, LAST[row] + 1 + (seen - LAST[row] - 1) // lanes) - FIRST[row]
            same_chunk = places // reach.size == places[-1] // reach.size
            in_reach = same_chunk if reach.chunked else places > places[-1] - reach.size
            assert sorted(held[row, mask[row, token]]) == seen[:-1][in_reach[:-1]].tolist()

    real = np.pad(REAL, [(0, 0), (0, lanes * STEPS)])
    for start in range(part, length, part) if part else ():
        own = start + np.arange(part)
        check_pass(
            np.where(own <= LAST[:, None], own, size.slots), real[:, None] & (np.arange(size.slots) <= own[:, None])
        )

    visible = real[:, None].repeat(lanes, 1)
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        slots = LAST[:, None] + 1 + step * lanes + np.arange(lanes)
        visible = visible[:, rng.integers(lanes, size=lanes)]  # the beams change parents
        visible |= np.arange(size.slots) == slots[..., None]
        check_pass(slots, visible)
