"""Resizing a model's vocabulary."""

import dataclasses
from typing import ClassVar, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.axes import axes_of
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.storage import store
from jaxmp.sharding.transfers import to_host


@runtime_checkable
class _Configured(Protocol):
    """A module that keeps its config, as the shipped models do."""

    config: object


@runtime_checkable
class _VocabConfig(Protocol):
    """A dataclass that states the size of the vocabulary."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    vocab_size: int


def resize_embeddings[M: nnx.Module](model: M, size: int) -> M:
    """Give every `vocab` axis of `model` the length `size`, in place, and return the model.

    New rows are the mean of the old ones, which leaves the other tokens' probabilities almost unchanged. Build
    optimisers and training steps afterwards.
    """
    size = whole_number("The vocabulary size", size)
    weights = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]
    weights = [weight for weight in weights if "vocab" in axes_of(weight, weight.ndim)]
    if not weights:
        raise JaxmpError("This model has no parameter with a 'vocab' axis. Use jaxmp.nn.Embedding in it.")
    tokenizer = getattr(model, "tokenizer", None)
    rows = weights[0].shape[_vocab_dim(weights[0])]
    if tokenizer is not None and size < min(rows, len(tokenizer)):
        raise JaxmpError(
            f"A size of {size} would drop rows that the tokenizer's {len(tokenizer)} ids need. "
            "Pass the new total, not the number of added tokens, or set model.tokenizer = None first."
        )
    for weight in weights:
        _resize(weight, size, placement_of(model))
    for _, module in nnx.iter_modules(model):
        if isinstance(module, _Configured) and isinstance(module.config, _VocabConfig):
            module.config = dataclasses.replace(module.config, vocab_size=size)
    return model


def _vocab_dim(weight: nnx.Param) -> int:
    return axes_of(weight, weight.ndim).index("vocab")


def _resize(weight: nnx.Param, size: int, placement: Placement) -> None:
    # On the host, so that the mean has the same bits on every mesh.
    dim = _vocab_dim(weight)
    rows = np.moveaxis(np.asarray(jax.tree.map(to_host, weight.get_value())), dim, 0)
    mean = rows.mean(0, dtype=np.float64).astype(rows.dtype)
    added = np.broadcast_to(mean, (max(size - len(rows), 0), *rows.shape[1:]))
    resized = np.moveaxis(np.concatenate([rows[:size], added]), 0, dim)
    if placement.mesh is None:
        weight.set_value(jnp.asarray(resized))
    else:
        weight.set_value(store(weight.replace(resized), placement).get_value())
