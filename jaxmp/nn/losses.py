"""Cross-entropy and log-probabilities of validated labels, from logits or fused with the output layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from numpy.typing import ArrayLike

from jaxmp.errors import JaxmpError
from jaxmp.kernels.cross_entropy import LogitInputs, chunked_loss_sum, chunked_token_losses, compute_token_losses
from jaxmp.nn.ids import check_labels
from jaxmp.nn.params import true_value
from jaxmp.nn.setup import setup_of
from jaxmp.sharding.placement import Placement
from jaxmp.types import Array


def cross_entropy(logits: jax.Array, labels: ArrayLike, label_smoothing: float = 0.0) -> tuple[jax.Array, jax.Array]:
    """The summed cross-entropy of `logits` [..., vocab], and the number of labels in the sum.

    Negative labels are ignored. Only per-token sums cross between devices.
    """
    labels = _checked(labels, logits.shape[:-1], logits.shape[-1], label_smoothing)
    losses, _ = compute_token_losses(Placement(), logits.astype(jnp.float32), labels, label_smoothing)
    return losses.sum(), _count(labels)


def fused_cross_entropy(
    module: nnx.Module, x: jax.Array, table: nnx.Param, bias: nnx.Param | None, labels: ArrayLike, smoothing: float
) -> tuple[jax.Array, jax.Array]:
    """`cross_entropy(logits_of(module, x, table, bias), labels)`, a chunk of labelled tokens at a time."""
    labels = _checked(labels, x.shape[:-1], table.shape[0], smoothing)
    inputs = LogitInputs(x, true_value(table), None if bias is None else true_value(bias))
    return chunked_loss_sum(setup_of(module), smoothing, inputs, jnp.asarray(labels)), _count(labels)


def log_probs_of(logits: jax.Array, labels: ArrayLike) -> jax.Array:
    """The log-probability of each label, or 0 if it is negative."""
    labels = _checked(labels, logits.shape[:-1], logits.shape[-1], smoothing=0)
    losses, _ = compute_token_losses(Placement(), logits.astype(jnp.float32), labels, smoothing=0)
    return 0 - losses  # a negation would give -0


def fused_log_probs(
    module: nnx.Module, x: jax.Array, table: nnx.Param, bias: nnx.Param | None, labels: ArrayLike
) -> jax.Array:
    """`log_probs_of(logits_of(module, x, table, bias), labels)`, a chunk of labelled tokens at a time."""
    labels = _checked(labels, x.shape[:-1], table.shape[0], smoothing=0)
    inputs = LogitInputs(x, true_value(table), None if bias is None else true_value(bias))
    return 0 - chunked_token_losses(setup_of(module), inputs, jnp.asarray(labels))


def _checked(value: ArrayLike, shape: tuple[int, ...], vocab: int, smoothing: float) -> Array:
    if not 0 <= smoothing <= 1:
        raise JaxmpError(f"label_smoothing must be between 0 and 1, not {smoothing!r}.")
    labels = check_labels(value, vocab)
    if labels.shape != shape:
        raise JaxmpError(f"labels has the shape {labels.shape}, but there must be one per token: {shape}.")
    return labels


def _count(labels: Array) -> jax.Array:
    return jnp.sum(labels >= 0, dtype=jnp.float32)
