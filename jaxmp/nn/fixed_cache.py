"""The KV cache of generation. It has a fixed number of slots, and a loop over the layers updates it in place.

Like layers share one array, [layers, batch, heads, slots, head_dim]. Its rows divide over the mesh. Its heads are
padded until they do, so that it can leave a program without moving. On a CPU the values have their slots
last, since a step sums over those, and only a sum over the last axis is vectorised.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxmp.kernels.array_ops import pad_to, round_up
from jaxmp.kernels.attention.mask import Mask
from jaxmp.kernels.attention.window import Reach
from jaxmp.nn.cache import CACHE_AXES, Cache, Entries, KeysValues, LayerCache
from jaxmp.sharding.placement import Placement
from jaxmp.types import PyTree

STACKED_CACHE_AXES = (None, *CACHE_AXES)

Index = jax.Array | int  # of a layer. It is traced inside a loop over layers.
# Applies a layer to `x`, given its index among the like layers and its cache. Returns `x` and the extra outputs.
Layer = Callable[[jax.Array, Index, LayerCache], tuple[jax.Array, PyTree]]


class FirstSlots(Protocol):
    """The slots of the first pass, whose tokens attend only to each other."""

    def contents(self, x: jax.Array, reach: Reach | None) -> jax.Array:
        """The cache of a layer with this reach, from the pass's keys or values."""
        ...


class LaterSlots(Protocol):
    """The slots of a later pass, whose tokens are written to the cache and then attend to it."""

    def targets(self, reach: Reach | None) -> jax.Array:
        """[batch, tokens]: each token's slot. One past the end is not written."""
        ...

    def mask(self, reach: Reach | None) -> Mask: ...


@dataclass(kw_only=True)
class FixedCache(Cache):
    """`layers` has the stacked entries of each series of like layers."""

    placement: Placement

    def walk(self, series: Sequence[Layer], first: int, repeats: int, x: jax.Array) -> tuple[jax.Array, list[PyTree]]:
        """Apply a layer of each of `series` in turn, `repeats` times. Their entries start at `layers[first]`.

        Returns `x`, and the stacked extra outputs of each series.
        """
        raise NotImplementedError

    def _pinned(self, entries: list[Entries]) -> list[Entries]:
        return jax.tree.map(lambda x: self.placement.constrain(x, STACKED_CACHE_AXES), entries)


@dataclass(kw_only=True)
class EmptyCache(FixedCache):
    """The first pass makes the arrays, since only the layers know their shapes."""

    slots: FirstSlots

    def walk(self, series: Sequence[Layer], first: int, repeats: int, x: jax.Array) -> tuple[jax.Array, list[PyTree]]:
        def repeat(x: jax.Array, index: jax.Array) -> tuple[jax.Array, tuple[list[Entries], list[PyTree]]]:
            entries, extras = [], []
            for layer in series:
                cache = _EmptyLayer(slots=self.slots)
                x, extra = layer(x, index, cache)
                entries.append({name: self._kept(*pair) for name, pair in cache.entries.items()})
                extras.append(extra)
            return x, (entries, extras)

        x, stacked = jax.lax.scan(repeat, x, jnp.arange(repeats))
        entries, extras = stacked
        self.layers[first:] = self._pinned(entries)
        return x, extras

    def _kept(self, keys: jax.Array, values: jax.Array) -> KeysValues:
        placement = self.placement
        return _as_kept(placement, keys), _flipped_on_cpu(placement, _as_kept(placement, values))


@dataclass(kw_only=True)
class FilledCache(FixedCache):
    slots: LaterSlots
    unrolled: bool = False

    def walk(self, series: Sequence[Layer], first: int, repeats: int, x: jax.Array) -> tuple[jax.Array, list[PyTree]]:
        Carry = tuple[jax.Array, list[Entries]]

        def repeat(carry: Carry, index: Index) -> tuple[Carry, list[PyTree]]:
            x, before = carry
            entries, extras = [], []
            for layer, own in zip(series, before, strict=True):
                cache = _FilledLayer(dict(own), placement=self.placement, slots=self.slots, index=index)
                x, extra = layer(x, index, cache)
                entries.append(cache.entries)
                extras.append(extra)
            return (x, self._pinned(entries)), extras

        own = slice(first, first + len(series))
        carry = x, self.layers[own]
        if self.unrolled:
            by_repeat = []
            for index in range(repeats):
                carry, extras = repeat(carry, index)
                by_repeat.append(extras)
            extras = jax.tree.map(lambda *parts: jnp.stack(parts), *by_repeat)
        else:
            carry, extras = jax.lax.scan(repeat, carry, jnp.arange(repeats))
        x, self.layers[own] = carry
        return x, extras


@dataclass(kw_only=True)
class _EmptyLayer(LayerCache):
    slots: FirstSlots

    def extend(self, new: KeysValues, mask: Mask | None, reach: Reach | None) -> tuple[KeysValues, Mask | None]:
        keys, values = new
        self.entries["self"] = self.slots.contents(keys, reach), self.slots.contents(values, reach)
        return new, mask


@dataclass(kw_only=True)
class _FilledLayer(LayerCache):
    """Its `entries` are stacked, and it is the layer at `index` of them."""

    placement: Placement
    slots: LaterSlots
    index: Index

    def extend(self, new: KeysValues, mask: Mask | None, reach: Reach | None) -> tuple[KeysValues, Mask | None]:
        targets = self.slots.targets(reach)
        keys, values = self.entries["self"]
        keys = self._written(keys, new[0], targets, slots_last=False)
        values = self._written(values, new[1], targets, slots_last=_flips_values(self.placement))
        self.entries["self"] = keys, values
        return self._own("self", heads=new[0].shape[1]), self.slots.mask(reach)

    def memory(self, project: Callable[[], KeysValues], heads: int) -> KeysValues:
        return self._own("memory", heads)

    def _own(self, name: str, heads: int) -> KeysValues:
        keys, values = (take_layer(x, self.index) for x in self.entries[name])
        return keys[:, :heads], _flipped_on_cpu(self.placement, values[:, :heads])

    def _written(self, stacked: jax.Array, new: jax.Array, targets: jax.Array, slots_last: bool) -> jax.Array:
        """Each device writes to its own shard. XLA would transpose the whole array for a scatter that it can split."""
        placement = self.placement
        write = partial(_write, slots_last=slots_last)
        if placement.single_device:
            return write(stacked, self.index, new, targets)
        spec = placement.compute(stacked.shape, STACKED_CACHE_AXES).spec
        specs = spec, PartitionSpec(), PartitionSpec(*spec[1:]), PartitionSpec(*spec[1:2])
        return placement.shard_map(write, specs, spec)(
            stacked, jnp.asarray(self.index), _as_kept(placement, new), targets
        )


def take_layer(stacked: jax.Array, index: Index) -> jax.Array:
    if isinstance(index, int):
        return jax.lax.index_in_dim(stacked, index, keepdims=False)
    return jax.lax.dynamic_index_in_dim(stacked, index, keepdims=False, allow_negative_indices=False)


def count_slots(entries: Entries) -> int:
    keys, _ = entries["self"]
    return keys.shape[3]


def take_slots(placement: Placement, entries: Entries, slots: jax.Array) -> Entries:
    """These `slots` of every layer and row of a decoder's stacked entries."""
    keys, values = entries["self"]
    take = partial(jnp.take, indices=slots, mode="clip")
    return {"self": (take(keys, axis=3), take(values, axis=4 if _flips_values(placement) else 3))}


def _write(stacked: jax.Array, layer: Index, new: jax.Array, targets: jax.Array, slots_last: bool) -> jax.Array:
    batch, heads, _, _ = new.shape
    head = layer, jnp.arange(batch)[:, None, None], jnp.arange(heads)[:, None]
    places = (*head, slice(None), targets[:, None]) if slots_last else (*head, targets[:, None])
    return stacked.at[places].set(new.astype(stacked.dtype), mode="drop", wrap_negative_indices=False)


def _flips_values(placement: Placement) -> bool:
    return placement.is_on_cpu and placement.ways("head_dim") == 1  # a rule for it would then shard the slots


def _flipped_on_cpu(placement: Placement, values: jax.Array) -> jax.Array:
    return values.mT if _flips_values(placement) else values


def _as_kept(placement: Placement, x: jax.Array) -> jax.Array:
    """One layer's keys or values, padded as XLA pads an uneven sharding."""
    if placement.is_on_cpu:
        x = x.astype(jnp.float32)  # to write to a 16-bit array, XLA would convert all of it and back
    x = placement.constrain(x, CACHE_AXES)
    return placement.constrain(pad_to(x, 1, round_up(x.shape[1], placement.ways("heads"))), CACHE_AXES)
