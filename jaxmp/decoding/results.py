"""What generation returns."""

from dataclasses import dataclass

import numpy as np

from jaxmp.decoding.protocol import Generator
from jaxmp.decoding.search import Hypotheses
from jaxmp.options.decoding import DecodingOptions
from jaxmp.types import Array


@dataclass(frozen=True)
class Generated:
    """A row per sequence. A prompt's `num_return_sequences` rows are neighbours, the best beam first.

    ids: [rows, max_new_tokens], the new tokens, then the end token if one came, then padding.
    lengths: [rows], the new tokens without the end token.
    scores: [rows], the summed log-probability, the end token's included, over length^length_penalty.
    """

    ids: np.ndarray
    lengths: np.ndarray
    scores: np.ndarray


def results_of(found: Hypotheses, model: Generator, options: DecodingOptions, end_ids: Array) -> Generated:
    def best_rows(x: Array) -> np.ndarray:
        """[batch, lanes, ...] as [batch * num_return_sequences, ...]."""
        return np.asarray(x)[:, : options.num_return_sequences].reshape(-1, *x.shape[2:])

    tokens = best_rows(found.tokens)[:, : options.max_new_tokens]
    ids = np.where(tokens < 0, _padding_id(model, end_ids), tokens)
    return Generated(ids, best_rows(found.lengths), best_rows(found.scores))


def _padding_id(model: Generator, end_ids: Array) -> int:
    """The config's padding id if the embedding table has it, or else the first end token, or else 0."""
    pad = model.config.pad_token_id
    if pad is not None and pad < model.embedding.rows:
        return pad
    return int(end_ids[0]) if len(end_ids) else 0
