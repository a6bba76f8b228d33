"""An optimiser update whose state lives in the host's memory, and visits the devices a part at a time."""

from collections.abc import Callable
from functools import partial

import jax
import optax
from flax import nnx
from jax.tree_util import KeyPath

from jaxmp.types import PyTree

HOST_MEMORY = "pinned_host"
_PARTS = 12

_Update = Callable[[optax.OptState], tuple[nnx.State, optax.OptState]]


def offloaded_update(
    update: _Update, params: nnx.State, state: optax.OptState, after: PyTree
) -> tuple[nnx.State, optax.OptState]:
    """`update(state)`, the new `params` and `state`. No part of the state is fetched before `after` is computed.

    An Optax update takes the whole tree. So it is traced once for each part, and only that part of its result is
    used: the rest, with the fetches that feed it, is dead code.
    """
    results, structure = jax.tree.flatten((params, state))
    weight_count = len(jax.tree.leaves(params))
    for part in _parts(params, state):
        fetched = jax.tree.map(partial(_to_device, after=after), state)
        new = jax.tree.leaves(update(fetched))
        for index in part:
            is_offloaded = index >= weight_count and new[index].ndim > 0
            results[index] = jax.device_put(new[index], jax.memory.Space.Host) if is_offloaded else new[index]
        after = [results[index] for index in part]  # the next part waits for this one
    return jax.tree.unflatten(structure, results)


def _to_device(array: jax.Array, after: PyTree) -> jax.Array:
    if not array.ndim:  # scalars are never offloaded
        return array
    array, _ = jax.lax.optimization_barrier((array, after))
    return jax.device_put(array, jax.memory.Space.Device)


def _parts(params: nnx.State, state: optax.OptState) -> list[list[int]]:
    """The leaves of (params, state), by index, in groups of about equal size. A weight goes with its own state."""
    weights = jax.tree.leaves_with_path(params)
    sizes = [0] * _PARTS
    part_of_weight = {}
    for path, weight in sorted(weights, key=lambda item: -item[1].size):
        smallest = sizes.index(min(sizes))
        part_of_weight[path] = smallest
        sizes[smallest] += weight.size

    def part_of(path: KeyPath) -> int:
        """The path of a weight's state ends in the weight's own. Other state, such as a count, joins part 0."""
        for start in range(len(path)):
            if path[start:] in part_of_weight:
                return part_of_weight[path[start:]]
        return 0

    parts: list[list[int]] = [[] for _ in sizes]
    for index, (path, _) in enumerate([*weights, *jax.tree.leaves_with_path(state)]):
        parts[part_of(path)].append(index)
    # Smallest first: each part frees its gradients, and the state of the larger parts reuses that memory.
    return [parts[index] for index in sorted(range(_PARTS), key=sizes.__getitem__) if parts[index]]
