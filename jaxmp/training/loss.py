"""The language-model loss."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import namespace, segment_starts
from jaxmp.nn.arrangement import ARRANGEMENT, arranged, packing_of
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.experts import usage
from jaxmp.nn.ids import check_labels
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.losses import cross_entropy, fused_cross_entropy
from jaxmp.nn.packing import Packing, packed_as
from jaxmp.types import Array, PyTree

_READS_ARRANGEMENT = "reads_arrangement"


class FusedLossModel(Protocol):
    """A model that hands over its last hidden state and output matrix, so that the loss never holds all the logits."""

    embedding: Embedding
    tokenizer: Tokenizer | None

    def prepare(self, keywords: Mapping[str, object], labels: Array, /) -> Inputs: ...

    def features(self, inputs: Inputs, /) -> jax.Array: ...

    def readout(self, hidden: jax.Array, /) -> tuple[jax.Array, nnx.Param, nnx.Param | None]:
        """The output layer's input, weight and bias."""


class OutputLayer(NamedTuple):
    """What the logits are made of, and the label that each row of them predicts. Both may be packed."""

    module: nnx.Module
    hidden: jax.Array
    weight: nnx.Param
    bias: nnx.Param | None
    labels: Array
    packing: Packing | None


def has_fused_loss(model: object) -> TypeGuard[FusedLossModel]:
    return all(hasattr(model, name) for name in ("prepare", "features", "readout"))


def reads_arrangement[F](loss_fn: F) -> F:
    """Marks a loss whose batch may hold an `Arrangement`, and so be packed."""
    vars(loss_fn)[_READS_ARRANGEMENT] = True
    return loss_fn


def does_read_arrangement(loss_fn: Callable[..., object]) -> bool:
    return getattr(without_partial(loss_fn), _READS_ARRANGEMENT, False)


def without_partial(function: Callable[..., object]) -> Callable[..., object]:
    return function.func if isinstance(function, partial) else function


@reads_arrangement
def lm_loss(
    model: nnx.Module, batch: Mapping[str, PyTree], label_smoothing: float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """The summed cross-entropy of `batch["labels"]`, and the number of labels in the sum.

    The other entries are the model's keywords. Negative labels are ignored. For causal models the labels are
    shifted here, so `labels=input_ids` works; for GLM, T5 and BERT they are already aligned with the logits.
    A model of your own returns logits, or an object with `.logits`, and counts as causal unless it has
    `shift_labels = False`. A sparse model's balance loss, if it is on, is added to the mean.
    """
    if usage.is_recording():  # a training step adds the balance loss itself, and an evaluation leaves it out
        return _cross_entropy(model, batch, label_smoothing)
    with usage.recording() as usages:
        total, weight = _cross_entropy(model, batch, label_smoothing)
    if usage.has_balance_loss(usages):
        total += usage.balance_loss(usages) * weight
    return total, weight


def _cross_entropy(
    model: nnx.Module, batch: Mapping[str, PyTree], label_smoothing: float
) -> tuple[jax.Array, jax.Array]:
    if not has_fused_loss(model):
        return cross_entropy(*own_logits(model, batch), label_smoothing)
    layer = output_layer_of(model, batch)
    return fused_cross_entropy(layer.module, layer.hidden, layer.weight, layer.bias, layer.labels, label_smoothing)


def own_logits(model: nnx.Module, batch: Mapping[str, PyTree]) -> tuple[jax.Array, Array]:
    """Those of a user's model, and the label that each predicts."""
    keywords, labels = _split(batch)
    if not callable(model):
        raise JaxmpError(f"lm_loss calls the model, but {type(model).__name__} has no __call__. Give a loss_fn.")
    output = model(**keywords)
    logits = getattr(output, "logits", output)
    return logits, _aligned(model, check_labels(labels, logits.shape[-1]), keywords.get("segment_ids"))


def output_layer_of(model: FusedLossModel, batch: Mapping[str, PyTree]) -> OutputLayer:
    """Run the model up to its output layer."""
    inputs, labels = prepare_batch(model, batch)
    labels = _aligned(model, labels, inputs.mask.segments)
    inputs = arranged(inputs, batch.get(ARRANGEMENT))
    packing = packing_of(inputs.mask)
    if packing is not None:
        labels = packing.pack(jnp.asarray(labels) + 1) - 1  # packing fills with 0, which becomes the ignored -1
    with packed_as(packing):
        hidden, weight, bias = model.readout(model.features(inputs))
    assert isinstance(model, nnx.Module)
    return OutputLayer(model, hidden, weight, bias, labels, packing)


def prepare_batch(model: FusedLossModel, batch: Mapping[str, PyTree]) -> tuple[Inputs, Array]:
    """The checked inputs and labels of a batch."""
    keywords, unchecked = _split(batch)
    labels = check_labels(unchecked, model.embedding.rows, model.tokenizer)
    inputs = model.prepare(keywords, labels)
    if labels.shape != inputs.shape:
        raise JaxmpError(f"labels has the shape {labels.shape}, but there must be one per token: {inputs.shape}.")
    return inputs, labels


def _split(batch: Mapping[str, PyTree]) -> tuple[dict[str, PyTree], Array]:
    """The model's keywords, and the labels."""
    if not isinstance(batch, Mapping) or batch.get("labels") is None:
        raise JaxmpError(
            'The batch must be a dict with "labels" and the model\'s keywords, such as '
            '{"input_ids": ids, "labels": ids}. For other batches, give train_step a loss_fn.'
        )
    keywords = {name: value for name, value in batch.items() if name not in ("labels", ARRANGEMENT)}
    return keywords, batch["labels"]


def shifts_labels(model: object) -> bool:
    return getattr(model, "shift_labels", True)


def _aligned(model: object, labels: Array, segments: Array | None) -> Array:
    """Each label at the position of the logits that predict it."""
    if not shifts_labels(model):
        return labels
    xp = namespace(labels, segments)
    if segments is not None:  # one document's end does not predict the next one's start
        labels = xp.where(segment_starts(xp.asarray(segments)), -1, labels)
    return xp.concatenate([labels[..., 1:], xp.full_like(labels[..., :1], -1)], axis=-1)
