"""Beam search, by the rules of transformers or of GLM's evaluator.

They differ in whether the end token counts in a hypothesis's length, in the bound that ends the search, and in
whether the constraints see the prompt.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.decoding.options import StaticOptions
from jaxmp.decoding.search import Choice, Hypotheses, Search, SearchState
from jaxmp.kernels.top_k import top_k


class _Candidates(NamedTuple):
    """Ways to extend a beam by a token, the best first. Each array is [batch, candidates]."""

    sums: jax.Array  # of the log-probabilities
    parents: jax.Array
    tokens: jax.Array


class BeamSearch(Search):
    @staticmethod
    def start(static: StaticOptions, batch: int) -> SearchState:
        live = Hypotheses.empty(static, batch, score=-np.inf)
        live.scores[:, 0] = 0  # at first only one beam is live, or all would make the same choices
        return SearchState(live, Hypotheses.empty(static, batch, score=-np.inf), done=np.zeros((batch, 1), bool))

    def choose(self, state: SearchState, logits: jax.Array, index: jax.Array) -> Choice:
        live, finished, done = state
        assert finished is not None
        beams = self.static.lanes
        totals = self._filtered(jax.nn.log_softmax(logits), live.tokens, index) + live.scores[..., None]
        sums, parents, tokens = self._candidates(totals, index)
        texts = self._appended(jnp.take_along_axis(live.tokens, parents[..., None], 1), tokens, index)
        ends = self._is_end(tokens)
        lengths = jnp.broadcast_to(index[:, None], tokens.shape)

        # An end token counts only among the best `beams` candidates.
        finishes = ends & (jnp.arange(sums.shape[1]) < beams) & ~done
        scores = jnp.where(finishes, self._normalised(sums, lengths, ended=True), -jnp.inf)
        finished = self._best_of(finished, Hypotheses(texts, lengths, scores))

        live_sums, order = jax.lax.top_k(jnp.where(ends, -jnp.inf, sums), beams)
        live = _reordered(Hypotheses(texts, lengths + 1, sums), order)._replace(scores=live_sums)

        # The search is over once even the worst finished hypothesis is as good as the best unfinished one.
        best = sums.max(1, keepdims=True) if self.static.glm_rules else live_sums[:, :1]
        done |= finished.scores[:, -1:] >= self._normalised(best, index[:, None], ended=True)
        return Choice(
            SearchState(live, finished, done),
            tokens=jnp.take_along_axis(tokens, order, 1),
            parents=jnp.take_along_axis(parents, order, 1),
        )

    def finish(self, state: SearchState) -> Hypotheses:
        """Where the search was cut short, the live beams compete with the finished ones."""
        live, finished, done = state
        assert finished is not None
        scores = jnp.where(done, -jnp.inf, self._normalised(live.scores, live.lengths, ended=False))
        return self._best_of(finished, live._replace(scores=scores))

    def _candidates(self, totals: jax.Array, index: jax.Array) -> _Candidates:
        """The best entries of `totals` [batch, beams, vocab]: enough to fill every beam even if many of them end."""
        batch, beams, vocab = totals.shape
        wanted = beams * max(2, 1 + len(self.traced.end_ids))
        per_beam = min(wanted, vocab)
        noisy_sums, tokens = top_k(self.placement, self._with_noise(totals, index), per_beam)
        sums = jnp.take_along_axis(totals, tokens, -1, mode="clip") if self.static.sample else noisy_sums

        _, best = jax.lax.top_k(noisy_sums.reshape(batch, -1), min(wanted, beams * per_beam))
        sums = jnp.take_along_axis(sums.reshape(batch, -1), best, 1)
        tokens = jnp.take_along_axis(tokens.reshape(batch, -1), best, 1)
        return _Candidates(sums, best // per_beam, tokens)

    def _best_of(self, first: Hypotheses, second: Hypotheses) -> Hypotheses:
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), first, second)
        _, order = jax.lax.top_k(both.scores, self.static.lanes)
        return _reordered(both, order)


def _reordered(hypotheses: Hypotheses, order: jax.Array) -> Hypotheses:
    """The hypotheses at the indices `order` [batch, n]."""
    return Hypotheses(
        tokens=jnp.take_along_axis(hypotheses.tokens, order.reshape(*order.shape, 1), 1),
        lengths=jnp.take_along_axis(hypotheses.lengths, order, 1),
        scores=jnp.take_along_axis(hypotheses.scores, order, 1),
    )
