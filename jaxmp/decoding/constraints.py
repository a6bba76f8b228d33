"""What lowers or forbids a token. Every array here stays sharded over the vocabulary."""

import jax
import jax.numpy as jnp

from jaxmp.decoding.options import StaticOptions, TracedOptions
from jaxmp.kernels.array_ops import take_rows
from jaxmp.sharding.placement import Placement
from jaxmp.types import Array

SCORE_AXES = ("batch", None, "vocab")


def apply_constraints(
    placement: Placement,
    static: StaticOptions,
    traced: TracedOptions,
    scores: jax.Array,
    history: Array,
    tokens: Array,
    index: jax.Array,
) -> jax.Array:
    """`scores` [batch, lanes, vocab] for the token after the prompt `history` and `index` [batch] new `tokens`.

    Both hold -1 where there is no token.
    """
    batch, lanes, vocab = scores.shape
    if static.glm_rules:
        history = history[:, :0]  # they do not look at the prompt
    # The padding keeps the text longer than an n-gram.
    history = jnp.pad(history, [(0, 0), (static.ngram, 0)], constant_values=-1)
    prompt_length = history.shape[1]
    text = jnp.concatenate([jnp.broadcast_to(history[:, None], (batch, lanes, prompt_length)), tokens], -1)

    penalty = traced.repetition_penalty
    if penalty is not None:
        is_repeat = _is_among(placement, text, vocab)
        penalised = jnp.where(scores < 0, scores * penalty, scores / penalty)
        scores = jnp.where(is_repeat, penalised, scores)

    is_end = (jnp.arange(vocab)[:, None] == traced.end_ids).any(-1)
    banned = ~traced.allowed | (is_end & (index < traced.min_new_tokens)[:, None, None])
    if static.ngram:
        endings = _ngram_endings(text, prompt_length + index, static.ngram)
        banned = banned | _is_among(placement, endings, vocab)
    return placement.constrain(jnp.where(banned, -jnp.inf, scores), SCORE_AXES)


def _is_among(placement: Placement, ids: jax.Array, vocab: int) -> jax.Array:
    """[batch, lanes, vocab] booleans: whether each token is among its lane's `ids` [batch, lanes, n]."""

    def mark(row: jax.Array, ids: jax.Array) -> jax.Array:
        return row.at[ids].set(True, mode="drop")

    blank = placement.constrain(jnp.zeros((*ids.shape[:2], vocab), bool), SCORE_AXES)
    ids = jnp.where(ids < 0, vocab, ids)  # -1 would wrap round, but an id past the end is dropped
    return placement.constrain(jax.vmap(jax.vmap(mark))(blank, ids), SCORE_AXES)


def _ngram_endings(text: jax.Array, length: jax.Array, n: int) -> jax.Array:
    """The last token of each n-gram in `text` that starts with the text's last n - 1 tokens, else -1."""
    count = text.shape[-1] - n + 1
    tail = take_rows(text.swapaxes(1, 2), length[:, None] + jnp.arange(1 - n, 0)).swapaxes(1, 2)
    match = text[..., :count] >= 0
    for offset in range(n - 1):
        match &= text[..., offset : offset + count] == tail[..., offset, None]
    return jnp.where(match, text[..., n - 1 :], -1)
