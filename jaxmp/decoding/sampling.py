"""Greedy decoding and sampling."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.decoding.options import StaticOptions
from jaxmp.decoding.search import Choice, Hypotheses, Search, SearchState
from jaxmp.kernels.array_ops import make_one_hot


class Sampler(Search):
    """Every lane takes its own best, or sampled, token."""

    @staticmethod
    def start(static: StaticOptions, batch: int) -> SearchState:
        live = Hypotheses.empty(static, batch, score=0)
        return SearchState(live, None, done=np.zeros(live.scores.shape, bool))

    def choose(self, state: SearchState, logits: jax.Array, index: jax.Array) -> Choice:
        live = state.live
        scores = self._with_noise(self._filtered(logits, live.tokens, index), index)
        token = scores.argmax(-1).astype(jnp.int32)
        # A comparison rather than a gather: each device looks at its own shard of the vocabulary.
        is_chosen = make_one_hot(token, logits.shape[-1])
        log_probability = jnp.where(is_chosen, jax.nn.log_softmax(logits), 0).sum(-1)
        # If the constraints leave no token, the text ends without one.
        stopped = state.done | (scores.max(-1) == -jnp.inf)
        done = stopped | self._is_end(token)
        live = Hypotheses(
            tokens=self._appended(live.tokens, jnp.where(stopped, -1, token), index),
            lengths=live.lengths + ~done,
            scores=live.scores + jnp.where(stopped, 0, log_probability),
        )
        return Choice(SearchState(live, None, done), token, parents=None)

    def finish(self, state: SearchState) -> Hypotheses:
        live = state.live
        return live._replace(scores=self._normalised(live.scores, live.lengths, ended=state.done))
