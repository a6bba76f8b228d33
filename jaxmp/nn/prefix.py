"""Prefix tuning: learned keys and values that every query of a self-attention sees."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.nn.adapters import Adapter, add_adapters
from jaxmp.nn.attention.layer import Attention, CrossAttention
from jaxmp.nn.cache import KeysValues
from jaxmp.nn.linear import DEFAULT_INIT
from jaxmp.nn.params import param, read
from jaxmp.nn.paths import places
from jaxmp.nn.stacking import layer_dims


class Prefix(Adapter):
    """One attention layer's learned keys and values. They have no position, so the tokens keep theirs."""

    kind = "prefix"

    def __init__(self, attention: Attention, *, length: int, rngs: nnx.Rngs) -> None:
        super().__init__(length=whole_number("The prefix length", length))
        heads, head_dim, _ = layer_dims(attention.key.weight)
        dims = [heads, ("positions", length), head_dim]
        self.keys = param(dims, DEFAULT_INIT, rngs=rngs)
        self.values = param(dims, DEFAULT_INIT, rngs=rngs)

    @classmethod
    def fits(cls, owner: object) -> bool:
        return super().fits(owner) and not isinstance(owner, CrossAttention)

    def __call__(self, keys: jax.Array, values: jax.Array) -> KeysValues:
        """The prefix, and then `keys` and `values` [batch, heads, slots, head_dim]."""

        def prepend(learned: nnx.Param, of_tokens: jax.Array) -> jax.Array:
            batch, heads, _, _ = of_tokens.shape
            prefix = jnp.repeat(read(self, learned), heads // learned.shape[0], 0)  # as the tokens' heads are repeated
            return jnp.concatenate([jnp.broadcast_to(prefix, (batch, *prefix.shape)), of_tokens], axis=2)

        return prepend(self.keys, keys), prepend(self.values, values)


def add_prefix[M: nnx.Module](model: M, length: int = 16, *, seed: int = 0) -> M:
    """Freeze `model`, and give each self-attention `length` trainable keys and values, in place."""
    paths = []
    for path, node in places(model):
        if isinstance(node, Attention) and not _is_cross_attention(path, node):
            if node.prefix is not None:
                raise JaxmpError("This model has a prefix already. Go on training it.")
            paths.append(path)
    if not paths:
        raise JaxmpError("add_prefix takes a model with jaxmp.nn.Attention layers.")
    add_adapters(model, Prefix, paths, {"length": length}, seed)
    return model


def _is_cross_attention(path: str, attention: Attention) -> bool:
    """A plain `Attention` learns its role only when it is called, so in a user's model its name must tell."""
    return isinstance(attention, CrossAttention) or path.endswith("cross_attention")
