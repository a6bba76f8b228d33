"""Which token is in which slot of the KV cache.

A row's prompt fills its first slots, and its new tokens follow. A prompt's beams or samples, its *lanes*, share the
row: each step takes a slot per lane, and a mask says which slots each lane descends from. So the prompt is stored once,
and when beams change parents only the mask is reordered.

A layer with a window or chunks has fewer slots, which form a ring: slot `s` is kept at `s` modulo the ring's size.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import pad_to, take_rows
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.window import Reach
from jaxmp.nn.arrangement import ArrangedMask
from jaxmp.types import Array


@dataclass(frozen=True)
class CacheSize:
    prompt: int  # the most tokens of a prompt
    lanes: int
    capacity: int  # the most new tokens of a lane
    part: int = 0  # the most tokens of a prompt that one pass adds to earlier ones

    @property
    def slots(self) -> int:
        return self.prompt + self.lanes * self.capacity

    def within(self, reach: Reach | None) -> int:
        """The slots of a layer with this reach. A slot of a ring comes round again only when no query sees it."""
        return self.slots if reach is None else min(self.slots, self.lanes * reach.size + self.part)


@dataclass(frozen=True)
class FirstPass:
    """The start of the prompts, or all of them. `last` [batch] is the slot of each prompt's last token."""

    size: CacheSize
    last: Array

    def contents(self, x: jax.Array, reach: Reach | None) -> jax.Array:
        tokens = x.shape[2]
        slots = self.size.within(reach)
        if tokens <= slots:
            return pad_to(x, 2, slots)
        held = held_slots(jnp.minimum(self.last, tokens - 1), slots)
        return jax.vmap(partial(jnp.take, axis=1, mode="clip"))(x, held)


@dataclass(frozen=True)
class LaterPass:
    """A further part of the prompts, or a step.

    first, last: [batch], the slots of each prompt's first and last real token.
    slots: [batch, tokens], those of the pass's tokens. Padding has one past the end.
    visible: [batch, tokens, all slots], what each token would see if no layer had a reach.
    """

    size: CacheSize
    first: Array
    last: Array
    slots: jax.Array
    visible: jax.Array

    def targets(self, reach: Reach | None) -> jax.Array:
        size = self.size.within(reach)
        return jnp.where(self.slots < self.size.slots, self.slots % size, size)

    def mask(self, reach: Reach | None) -> Mask:
        newest = jnp.where(self.slots < self.size.slots, self.slots, 0).max(1)
        if reach is None:
            # Attention skips the slots that it knows to be empty.
            written = jnp.arange(self.size.slots) <= newest[:, None]
            return ArrangedMask(dense=self.visible, keys=written, right_padded=True)

        held = held_slots(newest, self.size.within(reach))
        descends = take_rows(self.visible.swapaxes(1, 2), held).swapaxes(1, 2)
        in_reach = self._in_text(held)[:, None] >= reach.first_key(self._in_text(self.slots))[..., None]
        return Mask(dense=descends & in_reach & (held >= 0)[:, None])

    def _in_text(self, slots: jax.Array) -> jax.Array:
        """The place of each slot's token in its lane's text."""
        last = self.last[:, None]
        return jnp.where(slots <= last, slots, last + 1 + (slots - last - 1) // self.size.lanes) - self.first[:, None]


def held_slots(newest: jax.Array, size: int) -> jax.Array:
    """[batch, size]: the slot that each place of a ring holds once `newest` is written. It is negative if none."""
    return newest[:, None] - (newest[:, None] - jnp.arange(size)) % size
