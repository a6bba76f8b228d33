"""One block of a `Stack` as a pure function, which any runner can scan, checkpoint or pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from flax import nnx

from jaxmp.errors import JaxmpError
from jaxmp.nn import taps
from jaxmp.nn.cache import Entries, LayerCache
from jaxmp.nn.experts import usage
from jaxmp.nn.experts.in_stack import Origins, reading_from
from jaxmp.types import PyTree


class Arguments(NamedTuple):
    """What every block gets after `x`."""

    args: Sequence[object]
    kwargs: Mapping[str, object]


class Outputs(NamedTuple):
    """What a runner collects from each layer, besides its result."""

    changed: dict[int, jax.Array]  # the state that the layer updated, by the index of its leaf
    entries: Entries
    block_input: jax.Array | None
    extras: PyTree
    events: list[taps.Event | taps.Repeated]
    usages: usage.Usages


@dataclass(frozen=True)
class BlockCall:
    """Which outputs are wanted. That is decided once, since a backward pass may trace the block again, elsewhere."""

    keeps_input: bool
    records_events: bool
    records_usage: bool

    def __call__(
        self,
        graphdef: nnx.GraphDef[nnx.Module],
        state: nnx.State,
        x: jax.Array,
        arguments: Arguments,
        past: Entries | None = None,
        origins: Origins | None = None,
        row: jax.Array | None = None,
    ) -> tuple[jax.Array, Outputs]:
        """With `past`, the block gets a cache that holds it. With `origins`, it reads its experts at their `row`."""
        before = jax.tree.leaves(state)
        block = nnx.merge(graphdef, state, copy=True)
        cache = LayerCache(dict(past or {}))
        keywords = arguments.kwargs if past is None else {**arguments.kwargs, "cache": cache}
        with (
            taps.recording(on=self.records_events) as events,
            usage.recording(on=self.records_usage) as usages,
            reading_from(origins or {}, row, block),
        ):
            y, extras = split_result(block(x, *arguments.args, **keywords))
        after = jax.tree.leaves(nnx.state(block))
        changed = {index: new for index, new in enumerate(after) if new is not before[index]}
        block_input = x if self.keeps_input else None
        return y.astype(x.dtype), Outputs(changed, cache.entries, block_input, extras, events, usages)


def split_result(result: jax.Array | tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
    """A block's `x`, and its extra outputs or None."""
    if not isinstance(result, tuple):
        return result, None
    if len(result) != 2:
        raise JaxmpError(f"A block returned {len(result)} values. Return x, or x and one tree of extra outputs.")
    return result
