"""The loop that makes tokens. Each row is at its own place in its text, so a new prompt can join at any time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.decoding.beam import BeamSearch
from jaxmp.decoding.options import StaticOptions, TracedOptions
from jaxmp.decoding.passes import Past, step
from jaxmp.decoding.prompt import Origin
from jaxmp.decoding.protocol import Generator
from jaxmp.decoding.sampling import Sampler
from jaxmp.decoding.search import Hypotheses, Search, SearchState
from jaxmp.decoding.slots import CacheSize
from jaxmp.nn.setup import placement_of
from jaxmp.types import Array


class Progress(NamedTuple):
    """How far each row is. It is small, and the host holds it between calls of the loop."""

    search: SearchState
    made: Array  # [batch]: how many tokens
    visible: Array  # [batch, lanes, slots]: the slots of the KV cache that each lane descends from
    stopped: Array  # like `search.done`. The host sets it, for a stop string or a row without a prompt.
    finite: Array  # [batch]: whether every logit so far was a number

    @classmethod
    def start(cls, static: StaticOptions, visible: np.ndarray) -> "Progress":
        """Before the first token, for prompts whose last tokens see the slots `visible` [batch, slots]."""
        batch = len(visible)
        search = _search_type(static).start(static, batch)
        return cls(
            search,
            made=np.zeros(batch, np.int32),
            visible=visible[:, None].repeat(static.lanes, 1),
            stopped=np.zeros_like(search.done),
            finite=np.ones(batch, bool),
        )

    def active(self, max_new_tokens: Array) -> Array:
        """[batch, lanes or 1]: what still makes tokens."""
        return ~self.search.done & ~self.stopped & (self.made < max_new_tokens)[:, None]


class Pause(NamedTuple):
    """When the loop returns to the host although some rows are not finished."""

    after_steps: Array
    when_a_row_ends: Array


def advance(
    model: Generator,
    static: StaticOptions,
    size: CacheSize,
    traced: TracedOptions,
    origin: Origin,
    past: Past,
    progress: Progress,
    pause: Pause,
) -> tuple[Past, Progress, Hypotheses]:
    """Make tokens until the pause. The hypotheses are the results, if a row were to end there."""
    placement = placement_of(model)
    search = _search_type(static)(placement, static, traced, origin.history)
    State = tuple[jax.Array, Past, Progress]

    def count_running(progress: Progress) -> jax.Array:
        return jnp.sum(progress.active(traced.max_new_tokens).any(1))

    fewest_running = jnp.where(pause.when_a_row_ends, jnp.maximum(count_running(progress), 1), 1)

    def goes_on(state: State) -> jax.Array:
        steps, _, progress = state
        return (steps < pause.after_steps) & (count_running(progress) >= fewest_running) & progress.finite.all()

    @jax.named_scope("next_token")
    def next_token(state: State) -> State:
        steps, past, progress = state
        active = progress.active(traced.max_new_tokens)
        running = active.any(1)
        index = jnp.asarray(progress.made)

        def where_active(new: Array, old: Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(active, range(2, new.ndim)), new, old)

        logits = model.logits(past.hidden)
        choice = search.choose(progress.search, logits, index)
        visible = jnp.asarray(progress.visible)
        if choice.parents is not None:
            visible = jnp.take_along_axis(visible, choice.parents[..., None], 1)
        # A dead beam may hold any id, and the NaN of a bad one would spread to its neighbours.
        ids = choice.tokens.clip(0, len(traced.allowed) - 1)
        past, visible = step(model, size, past, ids, index, origin, visible)
        progress = progress._replace(
            search=jax.tree.map(where_active, choice.state, progress.search),
            made=index + running,
            visible=visible,
            finite=jnp.isfinite(logits).all((1, 2)) | ~running,
        )
        return steps + 1, past, progress

    def replicated(x: jax.Array) -> jax.Array:
        return placement.settle(x, (None,) * x.ndim)

    _, past, progress = jax.lax.while_loop(goes_on, next_token, (jnp.int32(0), past, progress))
    progress, found = jax.tree.map(replicated, (progress, search.finish(progress.search)))
    return past._replace(hidden=replicated(past.hidden)), progress, found


def _search_type(static: StaticOptions) -> type[Search]:
    return BeamSearch if static.beams else Sampler
