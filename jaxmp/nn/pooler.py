"""The classification head of BERT and GLM, which any model can have."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.nn.building import shard
from jaxmp.nn.dropout import Dropout
from jaxmp.nn.linear import Linear
from jaxmp.nn.params import freeze
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.seeds import as_key, seed_key


class PoolerConfig(Protocol):
    """The fields of a model's config that describe its head."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def num_classes(self) -> int | None: ...

    @property
    def dropout(self) -> float: ...


class Pooler(nnx.Module):
    """tanh(dense(x)) of one token's state [batch, size], then float32 class scores if there are classes."""

    def __init__(self, size: int, num_classes: int | None, *, dropout: float = 0.0, rngs: nnx.Rngs) -> None:
        embed = {"embed": size}
        self.dense = Linear(embed, embed, rngs=rngs)
        self.dropout = Dropout(dropout, rngs=rngs)
        self.classifier = Linear(embed, {"classes": num_classes}, rngs=rngs) if num_classes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        x = jnp.tanh(self.dense(x))
        return x if self.classifier is None else self.classifier(self.dropout(x)).astype(jnp.float32)


def pooler_for(config: PoolerConfig, rngs: nnx.Rngs) -> Pooler | None:
    """The head that the config asks for, if it has classes."""
    if not config.num_classes:
        return None
    return Pooler(config.hidden_size, config.num_classes, dropout=config.dropout, rngs=rngs)


def add_pooler(model: Any, names: tuple[str, ...], seed: int) -> None:
    """Make sure that `model` has a trainable head for these classes. A dense layer that it has already stays."""
    config = model.config
    if config.num_classes != len(names) or config.class_names not in (names, ()):
        rngs = nnx.Rngs(as_key(seed_key(seed)))
        fresh = Pooler(config.hidden_size, len(names), dropout=config.dropout, rngs=rngs)
        fresh.eval()
        if model.pooler is not None:
            fresh.dense = model.pooler.dense
        model.pooler = nnx.data(fresh)
    model.config = config.replace(num_classes=len(names), class_names=names)
    freeze(model.pooler, False)
    shard(model, placement_of(model).mesh)
