"""One device's part in a sparse layer: sorting its tokens by expert, and exchanging them with the other devices.

An all-to-all has a fixed size, and a router may send any number of tokens to one device. So tokens travel in rounds,
as many as the busiest pair of devices needs. An even load takes one round, and no load drops a token.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import move_rows
from jaxmp.kernels.grouped_matmul.groups import Groups
from jaxmp.nn.experts.mlps import GatedMLPs
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.tracing import expecting_trips

NO_EXPERT = jnp.iinfo(jnp.int32).max  # the choice of a token that only fills a shape; it sorts last
ROOM_IN_A_ROUND = 1.25  # times the rows that an even load sends from one device to another


class Layout(NamedTuple):
    """Where the experts are: an equal run of them on each device along `axes`, the last ones maybe padding."""

    placement: Placement
    axes: tuple[str, ...]
    experts: int  # in all, without the padding


class _Inputs(NamedTuple):
    """What the result has gradients for."""

    mlps: GatedMLPs  # this device's
    x: jax.Array  # [tokens, size]
    weights: jax.Array  # [tokens, experts per token]


def mix(layout: Layout, mlps: GatedMLPs, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
    """For each token of `x`, the weighted sum of its chosen experts' outputs."""
    if layout.axes:
        return _in_rounds(layout, _Inputs(mlps, x, weights), choices)
    rows = jnp.repeat(x, choices.shape[1], axis=0)
    outputs = _through_own_experts(layout, mlps, rows, choices.ravel(), weights.ravel(), choices.size / layout.experts)
    return _sum_by_token(outputs, len(x))


def _through_own_experts(
    layout: Layout, mlps: GatedMLPs, rows: jax.Array, experts: jax.Array, weights: jax.Array, mean_rows: float
) -> jax.Array:
    """Each row through its expert among this device's. An expert gets `mean_rows` of them on average."""
    order, places = _sorting(experts)
    groups = Groups(_counts(experts, mlps.count), mean_rows, layout.placement)
    outputs = mlps(_move(rows, order, places), _move(weights, order, places), groups)
    return _move(outputs, places, order)


def _round(layout: Layout, choices: jax.Array, number: jax.Array, inputs: _Inputs) -> jax.Array:
    """What the rows that travel in the round with this `number` add to the result."""
    mlps, x, weights = inputs
    devices = jax.lax.axis_size(layout.axes)
    room = _room(layout, choices, mlps.count)
    experts = choices.ravel()

    # The buffer that is sent has `room` slots for each device. They take its next rows, in the order of the experts.
    order, places = _sorting(experts)
    targets = experts // mlps.count
    counts = _counts(targets, devices)
    ends = jnp.cumsum(counts)
    firsts = ends - counts + number * room
    wanted = firsts[:, None] + jnp.arange(room)
    row_of_slot = jnp.where(wanted < ends[:, None], jnp.take(order, wanted, mode="clip"), -1).ravel()
    offsets = places - jnp.take(firsts, targets, mode="clip")
    travels = (targets < devices) & (offsets >= 0) & (offsets < room)
    slot_of_row = jnp.where(travels, targets * room + offsets, -1)

    swap = partial(jax.lax.all_to_all, axis_name=layout.axes, split_axis=0, concat_axis=0, tiled=True)
    rows = swap(_move(jnp.repeat(x, choices.shape[1], axis=0), row_of_slot, slot_of_row))
    row_weights = swap(_move(weights.ravel(), row_of_slot, slot_of_row))
    own_experts = swap(jnp.where(row_of_slot >= 0, experts[row_of_slot] % mlps.count, NO_EXPERT))
    mean_rows = devices * choices.size / layout.experts
    outputs = swap(_through_own_experts(layout, mlps, rows, own_experts, row_weights, mean_rows))
    return _sum_by_token(_move(outputs, slot_of_row, row_of_slot), len(x))


def _room(layout: Layout, choices: jax.Array, experts_per_device: int) -> int:
    """How many rows a device can send to another in one round."""
    tokens, per_token = choices.shape
    even = choices.size * experts_per_device / layout.experts
    most = tokens * min(per_token, experts_per_device)
    # Few rows vary more, and cost next to nothing: three standard deviations spare a decoding step a second round.
    return min(math.ceil(max(ROOM_IN_A_ROUND * even, even + 3 * math.sqrt(even))), most)


def _count_rounds(layout: Layout, choices: jax.Array, experts_per_device: int) -> jax.Array:
    counts = _counts(choices.ravel() // experts_per_device, jax.lax.axis_size(layout.axes))
    room = _room(layout, choices, experts_per_device)
    return (jax.lax.pmax(counts.max(), layout.axes) + room - 1) // room


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_rounds(layout: Layout, inputs: _Inputs, choices: jax.Array) -> jax.Array:
    """The number of rounds is not known when compiling, so the backward pass keeps nothing, and repeats each one."""

    def add_round(number: jax.Array, total: jax.Array) -> jax.Array:
        return total + _round(layout, choices, number, inputs)

    rounds = _count_rounds(layout, choices, inputs.mlps.count)
    with expecting_trips(1):
        return jax.lax.fori_loop(0, rounds, add_round, jnp.zeros_like(inputs.x))


def _forward(layout: Layout, inputs: _Inputs, choices: jax.Array) -> tuple[jax.Array, tuple[_Inputs, jax.Array]]:
    return _in_rounds(layout, inputs, choices), (inputs, choices)


def _backward(layout: Layout, residuals: tuple[_Inputs, jax.Array], gradient: jax.Array) -> tuple[_Inputs, None]:
    inputs, choices = residuals

    def add_round(number: jax.Array, totals: _Inputs) -> _Inputs:
        _, backward = jax.vjp(partial(_round, layout, choices, number), inputs)
        return jax.tree.map(jnp.add, totals, *backward(gradient))

    rounds = _count_rounds(layout, choices, inputs.mlps.count)
    with expecting_trips(1):
        return jax.lax.fori_loop(0, rounds, add_round, jax.tree.map(jnp.zeros_like, inputs)), None


_in_rounds.defvjp(_forward, _backward)


def _sorting(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which row each sorted place holds, and each row's place."""
    order = jnp.argsort(keys)
    return order, jnp.zeros_like(order).at[order].set(jnp.arange(len(keys)), unique_indices=True)


def _counts(keys: jax.Array, size: int) -> jax.Array:
    return (keys[:, None] == jnp.arange(size)).sum(0)


def _move(rows: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    return move_rows(rows[None], sources[None], destinations[None])[0]


def _sum_by_token(rows: jax.Array, tokens: int) -> jax.Array:
    return rows.reshape(tokens, -1, rows.shape[-1]).sum(1)
