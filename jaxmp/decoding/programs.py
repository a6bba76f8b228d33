"""The compiled programs of generation. Their first arguments are static: those decide the program."""

from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.decoding import loop, passes
from jaxmp.decoding.loop import Pause, Progress
from jaxmp.decoding.options import StaticOptions, TracedOptions
from jaxmp.decoding.packed import Span
from jaxmp.decoding.passes import Past
from jaxmp.decoding.prompt import Origin
from jaxmp.decoding.protocol import Generator
from jaxmp.decoding.search import Hypotheses
from jaxmp.decoding.slots import CacheSize, held_slots
from jaxmp.decoding.weights import for_prompts, for_steps, moved
from jaxmp.nn.fixed_cache import STACKED_CACHE_AXES, count_slots, take_slots
from jaxmp.nn.inputs import Inputs
from jaxmp.sharding.compiler import compiler_options
from jaxmp.sharding.padded import pad_ends
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.tracing import abstract_array
from jaxmp.types import Array


class Shapes(NamedTuple):
    """The shapes and dtypes of a `Past`, in a form that can be a static argument."""

    structure: jax.tree_util.PyTreeDef
    arrays: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, past: Past) -> "Shapes":
        arrays, structure = jax.tree.flatten(past)
        return cls(structure, tuple(map(abstract_array, arrays)))


class Programs(NamedTuple):
    move: jax.stages.Wrapped
    prefill: jax.stages.Wrapped
    prefill_packed: jax.stages.Wrapped
    prefill_more: jax.stages.Wrapped
    decode: jax.stages.Wrapped
    enlarge: jax.stages.Wrapped
    replace_row: jax.stages.Wrapped
    unpack_into_row: jax.stages.Wrapped


@cache
def programs_for(placement: Placement, quantized: bool = False) -> Programs:
    jit = partial(
        jax.jit, compiler_options=compiler_options(placement, training=False, decoding=True, quantized=quantized)
    )
    return Programs(
        move=jit(moved, static_argnums=(0, 1)),
        prefill=jit(_prefill, static_argnums=(0, 1)),
        prefill_packed=jit(_prefill_packed, static_argnums=0),
        prefill_more=jit(_prefill_more, static_argnums=(0, 1), donate_argnames="past"),
        decode=jit(_decode, static_argnums=(0, 1, 2), donate_argnames="past"),
        enlarge=jit(_enlarge, static_argnums=(0, 1)),
        replace_row=jit(_replace_row, static_argnums=0, donate_argnames="past"),
        unpack_into_row=jit(_unpack_into_row, static_argnums=0, donate_argnames="past"),
    )


def _prefill(
    graphdef: nnx.GraphDef[Generator], size: CacheSize, weights: nnx.State, inputs: Inputs, last: Array
) -> Past:
    return passes.read_first(for_prompts(graphdef, weights), size, inputs, last)


def _prefill_packed(graphdef: nnx.GraphDef[Generator], weights: nnx.State, inputs: Inputs) -> Past:
    return passes.read_packed(for_prompts(graphdef, weights), inputs)


def _prefill_more(
    graphdef: nnx.GraphDef[Generator],
    size: CacheSize,
    weights: nnx.State,
    past: Past,
    tokens: Inputs,
    start: Array,
    origin: Origin,
    real: Array,
) -> Past:
    return passes.read_more(for_prompts(graphdef, weights), size, past, tokens, start, origin, real)


def _decode(
    graphdef: nnx.GraphDef[Generator],
    static: StaticOptions,
    size: CacheSize,
    weights: nnx.State,
    traced: TracedOptions,
    origin: Origin,
    past: Past,
    progress: Progress,
    pause: Pause,
) -> tuple[Past, Progress, Hypotheses]:
    return loop.advance(for_steps(graphdef, weights), static, size, traced, origin, past, progress, pause)


def _enlarge(placement: Placement, shapes: Shapes, past: Past | None) -> Past:
    """`past` with empty slots added, up to `shapes`. Without one, all are empty."""
    wanted = jax.tree.unflatten(shapes.structure, shapes.arrays)
    if past is None:
        return _settled(placement, jax.tree.map(jnp.zeros_like, wanted))
    return _settled(placement, jax.tree.map(lambda x, larger: pad_ends(x, larger.shape), past, wanted))


def _replace_row(placement: Placement, past: Past, row: Array, new: Past, new_row: Array) -> Past:
    """`past` with a row of `new` as its `row`. An encoder's keys and values may be shorter in `new`."""

    def replaced(old: jax.Array, new: jax.Array) -> jax.Array:
        new = pad_ends(new, (*new.shape[:2], *old.shape[2:]))
        if placement.ways("batch") == 1:
            return jax.lax.dynamic_update_slice_in_dim(old, jax.lax.dynamic_slice_in_dim(new, new_row, 1, 1), row, 1)
        # XLA would all-gather an array to read or update a slice of a sharded dimension.
        chosen = jnp.where(_is_row(new, new_row), new, 0).sum(1, keepdims=True)
        return jnp.where(_is_row(old, row), chosen, old)

    layers = jax.tree.map(replaced, past.layers, new.layers)
    return _settled(placement, Past(layers, past.hidden.at[row].set(new.hidden[new_row])))


def _unpack_into_row(placement: Placement, past: Past, row: Array, packed: Past, span: Span) -> Past:
    """`past` with the prompt at `span` of `packed` as its `row`. The slots that it leaves empty hold other tokens."""
    packed_row, start, length = map(jnp.asarray, span)
    last = length - 1
    layers = [
        take_slots(placement, new, start + held_slots(last[None], count_slots(old))[0])
        for old, new in zip(past.layers, packed.layers, strict=True)
    ]
    hidden = placement.settle(packed.hidden[:, start + last, None], (None,) * 3)
    return _replace_row(placement, past, row, Past(layers, hidden), packed_row)


def _is_row(stacked: jax.Array, row: Array) -> jax.Array:
    return (jnp.arange(stacked.shape[1]) == row)[:, None, None, None]


def _settled(placement: Placement, past: Past) -> Past:
    layers = jax.tree.map(lambda x: placement.settle(x, STACKED_CACHE_AXES), past.layers)
    return Past(layers, placement.settle(past.hidden, (None,) * 3))
