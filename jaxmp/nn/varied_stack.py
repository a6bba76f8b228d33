"""A stack whose layers differ in how they attend, at the cost of one whose layers are all alike.

`Stack.mixed` would trace and slice out each run of like layers, so an interleaved pattern would cost by its depth.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.nn.attention.layer import Attention
from jaxmp.nn.attention.variants import Variant
from jaxmp.nn.cache import Cache
from jaxmp.nn.fixed_cache import FixedCache
from jaxmp.nn.stack import Stack
from jaxmp.nn.stacking import Build, group_of
from jaxmp.sharding.axes import GROUP_KEY
from jaxmp.types import PyTree


class VariedStack(Stack):
    """As `Stack.mixed(builds)`, but the attention of each layer follows its entry in `variants`."""

    def __init__(self, builds: Sequence[Build], variants: Sequence[Variant], *, rngs: nnx.Rngs) -> None:
        self._add_groups(builds, rngs)
        self.variants = tuple(variants)

    def __call__(
        self,
        x: jax.Array,
        *args: object,
        cache: Cache | None = None,
        states: list[jax.Array] | None = None,
        **kwargs: object,
    ) -> PyTree:
        view = self if isinstance(cache, FixedCache) else self._with_variants()
        return Stack.__call__(view, x, *args, cache=cache, states=states, **kwargs)

    def _kind_of_layer(self) -> tuple[int, ...]:
        """In generation, layers that differ in their reach have caches of different sizes."""
        kinds = list(zip(self.group_of_layer, self.variants, strict=False))
        return tuple(map(kinds.index, kinds))

    def _specialise(self, block: nnx.Module, number: int) -> None:
        _assign(block, [self.variants[number]])

    def _with_variants(self) -> Stack:
        """A view that shares the variables. The rows exist only there, so that no checkpoint holds them."""
        view = nnx.merge(*nnx.split(self))
        for block, numbers in view.groups():
            _assign(block, [self.variants[number] for number in numbers])
        return view


def _assign(block: nnx.Module, variants: Sequence[Variant]) -> None:
    attentions = [module for _, module in nnx.iter_modules(block) if isinstance(module, Attention)]
    for attention in attentions:
        attention.variants = tuple(variants)
        if len(set(variants)) > 1:
            attention.row = nnx.Variable(jnp.arange(len(variants)))
            attention.row.set_metadata(GROUP_KEY, group_of(attention))
