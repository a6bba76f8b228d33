"""A model's structure and shapes, traced once and then shared by checking, converting and loading."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.models.config import Config
from jaxmp.sharding.seeds import as_key


@dataclass(frozen=True, eq=False, repr=False)
class Skeleton:
    """The model of `config`, with shapes in place of its arrays. It has no mesh, dtype or adapters yet."""

    config: Config
    graphdef: nnx.GraphDef[nnx.Module]
    shapes: nnx.State

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        """A stand-in for `config.build` under `blueprint`, which runs no constructor. Its arrays are zeros."""
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.shapes)
        return nnx.merge(self.graphdef, zeros)


def skeleton_of(config: Config, known: Skeleton | None = None) -> Skeleton:
    """Trace the model of `config`, unless `known` is its skeleton already."""
    if known is not None and known.config == config:
        return known
    return _traced(config)


@functools.lru_cache(maxsize=32)  # a notebook often loads one model many times
def _traced(config: Config) -> Skeleton:
    graphdefs = []

    def state_of_model() -> nnx.State:
        graphdef, state = nnx.split(config.build(nnx.Rngs(as_key(jax.random.key(0)))))
        graphdefs.append(graphdef)
        return state

    shapes = jax.eval_shape(state_of_model)
    return Skeleton(config, graphdefs[0], shapes)
