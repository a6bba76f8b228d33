"""The model's passes in generation: over the start of the prompts, packed ones, a further part, and one step."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.decoding.prompt import Origin
from jaxmp.decoding.protocol import Generator
from jaxmp.decoding.slots import CacheSize, FirstPass, LaterPass
from jaxmp.kernels.array_ops import pad_to, take_rows
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.matmul.few_tokens import unrolls_layers
from jaxmp.nn.cache import Entries
from jaxmp.nn.fixed_cache import EmptyCache, FilledCache
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.setup import execution_of, placement_of
from jaxmp.types import Array


class Past(NamedTuple):
    """What stays on the devices between programs."""

    layers: list[Entries]  # the KV cache
    hidden: jax.Array  # [batch, lanes, size]: the last hidden state, from which the next logits come


def read_first(model: Generator, size: CacheSize, inputs: Inputs, last: Array) -> Past:
    """`last` [batch] is the slot of each prompt's last token, which may come in a later part."""
    placement = placement_of(model)
    cache = EmptyCache(placement=placement, slots=FirstPass(size, last))
    hidden = take_rows(model.features(inputs, cache=cache), jnp.asarray(last)[:, None])
    return Past(cache.layers, placement.settle(hidden.repeat(size.lanes, 1), (None,) * 3))


def read_packed(model: Generator, inputs: Inputs) -> Past:
    """Rows with several prompts each. Every token keeps its slot, in layers with a window too, and its hidden state."""
    placement = placement_of(model)
    rows, width = inputs.shape
    size = CacheSize(prompt=width, lanes=1, capacity=0, part=width)
    cache = EmptyCache(placement=placement, slots=FirstPass(size, jnp.full(rows, width - 1)))
    hidden = model.features(inputs, cache=cache)
    return Past(cache.layers, placement.settle(hidden, ("batch", None, None)))


def read_more(
    model: Generator, size: CacheSize, past: Past, tokens: Inputs, start: Array, origin: Origin, real: Array
) -> Past:
    """Add the prompts' `tokens` from the slot `start` on. `real` [batch, all slots] is False on padding."""
    own_slots = start + jnp.arange(tokens.shape[1])
    visible = jnp.logical_and(real[:, None], jnp.arange(size.slots) <= own_slots[:, None])
    slots = jnp.where(own_slots <= origin.last[:, None], own_slots, size.slots)
    layers, hidden = _later_pass(model, size, past, tokens, origin, slots, visible)

    at_last = take_rows(hidden, jnp.subtract(origin.last, start)[:, None])
    hidden = jnp.where((origin.last >= start)[:, None, None], at_last, past.hidden)
    return Past(layers, placement_of(model).settle(hidden, (None,) * 3))


def step(
    model: Generator, size: CacheSize, past: Past, ids: jax.Array, index: jax.Array, origin: Origin, visible: jax.Array
) -> tuple[Past, jax.Array]:
    """Feed `ids` [batch, lanes], which are each row's `index`-th new tokens.

    `visible` [batch, lanes, all slots] is what they descend from. It is returned with their own slots added.
    """
    slots = (origin.last + 1 + index * size.lanes)[:, None] + jnp.arange(size.lanes)
    visible |= jnp.arange(size.slots) == slots[..., None]
    visible = placement_of(model).constrain(visible, ("batch", None, None))
    positions = _new_positions(origin, jnp.broadcast_to(index[:, None], ids.shape))
    tokens = Inputs(ids=ids, mask=Mask(), positions=positions)
    return Past(*_later_pass(model, size, past, tokens, origin, slots, visible)), visible


def _later_pass(
    model: Generator, size: CacheSize, past: Past, tokens: Inputs, origin: Origin, slots: jax.Array, visible: jax.Array
) -> tuple[list[Entries], jax.Array]:
    inputs = Inputs(
        ids=tokens.ids,
        embeds=tokens.embeds,
        mask=Mask(dense=visible),
        positions=tokens.positions,
        key_positions=_positions_of_slots(size, origin),
        source=origin.source,
    )
    later = LaterPass(size, origin.first, origin.last, slots, visible)
    placement = placement_of(model)
    unrolled = execution_of(model).decoding and unrolls_layers(placement, math.prod(tokens.shape))
    cache = FilledCache(list(past.layers), placement=placement, slots=later, unrolled=unrolled)
    hidden = model.features(inputs, cache=cache)
    return cache.layers, hidden


def _positions_of_slots(size: CacheSize, origin: Origin) -> jax.Array:
    of_prompt = pad_to(jnp.asarray(origin.positions), origin.positions.ndim - 1, size.slots)
    index = (jnp.arange(size.slots) - origin.last[:, None] - 1) // size.lanes
    is_new = jnp.expand_dims(index >= 0, range(1, of_prompt.ndim - 1))
    return jnp.where(is_new, _new_positions(origin, index), of_prompt)


def _new_positions(origin: Origin, indices: jax.Array) -> jax.Array:
    """The positions, [batch, n] or [batch, 2, n], of the new tokens with these `indices` [batch, n]."""
    indices = jnp.expand_dims(indices, range(1, origin.next_position.ndim))
    return origin.position_step[..., None] * indices + origin.next_position[..., None]
