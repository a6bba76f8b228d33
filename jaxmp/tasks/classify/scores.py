"""The score of each class, for a batch that `Texts` made."""

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import make_one_hot
from jaxmp.models.base import Model
from jaxmp.nn.arrangement import ARRANGEMENT, arranged, packing_of
from jaxmp.nn.packing import packed_as
from jaxmp.training.loss import reads_arrangement
from jaxmp.types import PyTree

_NOT_INPUTS = ("classes", "places", "words", ARRANGEMENT)


@reads_arrangement
def class_scores(model: Model, batch: PyTree) -> jax.Array:
    """[batch, classes]: the head's logits, each label word's logit, or the summed log-probability of its tokens."""
    cloze = "words" in batch
    row_for_each_class = cloze and batch["words"].ndim == 3
    keywords = {name: value for name, value in batch.items() if name not in _NOT_INPUTS}
    if row_for_each_class:
        keywords = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), keywords)
    inputs = model.prepare(keywords)
    packed_inputs = arranged(inputs, batch.get(ARRANGEMENT))
    packing = packing_of(packed_inputs.mask)
    with packed_as(packing):
        hidden = model.features(packed_inputs)
        if packing is not None:
            hidden = packing.unpack(hidden)
        if not cloze:
            class_logits = model.classify(hidden, inputs)
            assert class_logits is not None
            return class_logits

    places = batch["places"].reshape(len(hidden), -1)
    words = batch["words"].reshape(len(hidden), -1)
    logits = model.logits(jnp.take_along_axis(hidden, places[..., None], axis=1))
    # A comparison rather than a gather, so that each device looks only at its own shard of the vocabulary.
    is_word = make_one_hot(words, logits.shape[-1])
    if not row_for_each_class:
        return jnp.where(is_word, logits, 0).sum(-1)
    return jnp.where(is_word, jax.nn.log_softmax(logits), 0).sum((1, 2)).reshape(batch["words"].shape[:2])
