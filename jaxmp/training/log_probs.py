"""The log-probability of each label: what losses other than the cross-entropy are made of."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import JaxmpError
from jaxmp.nn.losses import fused_log_probs, log_probs_of
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.tracing import is_traced, staging
from jaxmp.training.batch import check_batch, place_batch, to_arrays
from jaxmp.training.loss import has_fused_loss, lm_loss, output_layer_of, own_logits, shifts_labels
from jaxmp.types import PyTree


def token_log_probs(model: nnx.Module, batch: Mapping[str, PyTree]) -> jax.Array:
    """[batch, seq], in float32: at [b, t], the log-probability of `batch["labels"][b, t]`.

    The batch is `lm_loss`'s. The result is 0 where a label is negative, and for a causal model at the first token of
    a row or a document, which nothing predicts. It is differentiable. The logits exist only a chunk at a time, in the
    backward pass too, unless the model is your own and returns them.

    >>> log_likelihoods = jaxmp.token_log_probs(model, {"input_ids": ids, "labels": ids}).sum(1)
    """
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"token_log_probs takes an nnx.Module first, not {type(model).__name__}.")
    graphdef, state = nnx.split(model)
    runs_as_it_is = staging() or is_traced((state, batch)) or not has_fused_loss(model)
    if runs_as_it_is:
        return _log_probs(model, batch)
    batch = to_arrays(batch)
    check_batch(model, lm_loss, batch)
    log_probs, rng_counts = _compiled(graphdef, state, place_batch(batch, placement_of(model)))
    nnx.update(model, rng_counts)
    return log_probs


@partial(jax.jit, static_argnums=0)
def _compiled(graphdef: nnx.GraphDef[nnx.Module], state: nnx.State, batch: PyTree) -> tuple[jax.Array, nnx.State]:
    model = nnx.merge(graphdef, state, copy=True)
    return _log_probs(model, batch), nnx.state(model, nnx.RngCount)


def _log_probs(model: nnx.Module, batch: Mapping[str, PyTree]) -> jax.Array:
    if has_fused_loss(model):
        layer = output_layer_of(model, batch)
        found = fused_log_probs(layer.module, layer.hidden, layer.weight, layer.bias, layer.labels)
        found = found if layer.packing is None else layer.packing.unpack(found)
    else:
        found = log_probs_of(*own_logits(model, batch))
    if shifts_labels(model):  # each goes back from the token that predicts it to its own
        found = jnp.pad(found[..., :-1], [(0, 0)] * (found.ndim - 1) + [(1, 0)])
    return placement_of(model).settle(found, ("batch",) + (None,) * (found.ndim - 1))
