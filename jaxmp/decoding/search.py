"""What greedy decoding, sampling and beam search share: their interface, and the filters on a step's scores."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.decoding.constraints import SCORE_AXES, apply_constraints
from jaxmp.decoding.options import StaticOptions, TracedOptions
from jaxmp.kernels.top_k import top_k
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.seeds import as_key
from jaxmp.types import Array

# Top-p looks for its threshold this far below the best score, and narrows that range to float32's precision.
_NUCLEUS_RANGE = 32
_BISECTIONS = 26


class Hypotheses(NamedTuple):
    tokens: Array  # [batch, lanes, capacity], -1 after the end token
    lengths: Array  # [batch, lanes], without the end token
    scores: Array  # [batch, lanes]

    @classmethod
    def empty(cls, static: StaticOptions, batch: int, score: float) -> "Hypotheses":
        shape = batch, static.lanes
        tokens = np.full((*shape, static.capacity), -1, np.int32)
        return cls(tokens, np.zeros(shape, np.int32), np.full(shape, score, np.float32))


class SearchState(NamedTuple):
    live: Hypotheses  # the texts that are being extended. Their scores are plain sums of log-probabilities.
    finished: Hypotheses | None  # only beam search keeps these apart: the best first, with -inf in empty places
    done: Array  # [batch, lanes or 1]. A row ends once all of it is true.


class Choice(NamedTuple):
    """The outcome of one step."""

    state: SearchState
    tokens: jax.Array  # [batch, lanes]
    parents: jax.Array | None  # [batch, lanes]: the lane that each token continues. None means its own.


class Search(ABC):
    """A way of choosing tokens: a state, a step over it, and the result."""

    def __init__(self, placement: Placement, static: StaticOptions, traced: TracedOptions, history: Array) -> None:
        self.placement = placement
        self.static = static
        self.traced = traced
        self.history = history

    @staticmethod
    @abstractmethod
    def start(static: StaticOptions, batch: int) -> SearchState:
        """The state before the first token, on the host."""

    @abstractmethod
    def choose(self, state: SearchState, logits: jax.Array, index: jax.Array) -> Choice:
        """Choose each lane's next token from `logits` [batch, lanes, vocab]. Each row has `index` [batch] so far."""

    @abstractmethod
    def finish(self, state: SearchState) -> Hypotheses:
        """The results, with the length penalty in their scores."""

    def _appended(self, texts: Array, tokens: jax.Array, index: jax.Array) -> jax.Array:
        """`texts` [batch, n, capacity] with `tokens` [batch, n] at each row's `index`."""
        return jnp.where(jnp.arange(self.static.capacity) == index[:, None, None], tokens[..., None], texts)

    def _filtered(self, scores: jax.Array, tokens: Array, index: jax.Array) -> jax.Array:
        """`scores` under the constraints and, when sampling, the temperature, top-k, top-p and min-p."""
        scores = apply_constraints(self.placement, self.static, self.traced, scores, self.history, tokens, index)
        if not self.static.sample:
            return scores
        scores = scores / self.traced.temperature
        kept = scores >= self._threshold(scores)
        if self.traced.min_p is not None:
            kept &= scores >= scores.max(-1, keepdims=True) + jnp.log(self.traced.min_p)
        return jnp.where(kept, scores, -jnp.inf)

    def _threshold(self, scores: jax.Array) -> jax.Array | float:
        """The lowest score that top-k and top-p keep."""
        top_p = self.traced.top_p
        if not self.static.top_k:
            return -jnp.inf if top_p is None else _nucleus_threshold(scores, top_p)
        best, _ = top_k(self.placement, scores, self.static.top_k)
        if top_p is not None:
            probabilities = jax.nn.softmax(best)
            mass_before = jnp.cumsum(probabilities, -1) - probabilities
            best = jnp.where(mass_before < top_p, best, jnp.inf)
        return best.min(-1, keepdims=True)

    def _with_noise(self, scores: jax.Array, index: jax.Array) -> jax.Array:
        """When sampling, add Gumbel noise. The best of the noisy scores are then a sample without replacement."""
        if not self.static.sample:
            return scores

        def noise(index: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.gumbel(jax.random.fold_in(as_key(self.traced.seed), index), shape)

        if self.static.rows_alone:
            drawn = jax.vmap(lambda index: noise(index, scores.shape[1:]))(index)
        else:
            drawn = noise(index.max(), scores.shape)  # the rows that still run have all made as many tokens
        return self.placement.constrain(scores + drawn, SCORE_AXES)

    def _is_end(self, tokens: jax.Array) -> jax.Array:
        return (tokens[..., None] == self.traced.end_ids).any(-1)

    def _normalised(self, sums: Array, lengths: Array, ended: Array | bool) -> jax.Array:
        """Summed log-probabilities over length^penalty. Only transformers' rules count the end token."""
        if not self.static.glm_rules:
            lengths = lengths + ended
        return jnp.divide(sums, jnp.maximum(lengths, 1).astype(jnp.float32) ** self.traced.length_penalty)


def _nucleus_threshold(scores: jax.Array, top_p: Array) -> jax.Array:
    """The highest threshold that keeps `top_p` of the mass. By bisection, because sorting would all-gather the row."""
    probabilities = jax.nn.softmax(scores)

    def narrow(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.where(scores >= middle, probabilities, 0).sum(-1, keepdims=True) >= top_p
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    best = scores.max(-1, keepdims=True)
    low, _ = jax.lax.fori_loop(0, _BISECTIONS, narrow, (best - _NUCLEUS_RANGE, best))
    return low
