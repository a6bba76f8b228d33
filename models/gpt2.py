"""GPT-2."""

from dataclasses import dataclass
from typing import Protocol, Unpack

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import Hooks, Model
from jaxmp.models.config import Config
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.mlp import Activation
from jaxmp.nn.pooler import pooler_for


@dataclass(frozen=True, kw_only=True)
class GPT2Config(Config):
    """The defaults are those of the released models."""

    architecture = "gpt2"

    max_positions: int = 1024
    mlp_size: int | None = None  # by default, 4 x hidden_size
    activation: Activation = "gelu_tanh"
    norm_eps: float = 1e-5
    dropout: float = 0.1
    attention_dropout: float = 0.1
    embedding_dropout: float = 0.1
    init_std: float = 0.02

    def build(self, rngs: nnx.Rngs) -> "GPT2":
        return GPT2(self, rngs=rngs)


class GPT2(Model):
    """A causal decoder with learned positions and a tied output."""

    config: GPT2Config

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        size = config.hidden_size
        init = nnx.initializers.normal(config.init_std)
        self.embedding = nn.Embedding(config.vocab_size, size, init=init, rngs=rngs)
        self.positions = nn.Embedding(config.max_positions, size, axis="positions", init=init, rngs=rngs)
        self.dropout = nn.Dropout(config.embedding_dropout, rngs=rngs)
        self.layers = nn.Stack(lambda rngs: gpt_block(config, rngs), config.num_layers, rngs=rngs)
        self.norm = nn.LayerNorm(size, eps=config.norm_eps, rngs=rngs)
        self.pooler = pooler_for(config, rngs)

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        x = self.dropout(self._embed(inputs) + self.positions(inputs.positions))
        return self.norm(self.layers(x, mask=inputs.mask, **hooks))

    @property
    def position_limit(self) -> int:
        return self.positions.rows


class GPTBlockConfig(Protocol):
    """The fields of a config that `gpt_block` reads."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def num_layers(self) -> int: ...
    @property
    def num_heads(self) -> int: ...
    @property
    def mlp_size(self) -> int | None: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def norm_eps(self) -> float: ...
    @property
    def dropout(self) -> float: ...
    @property
    def attention_dropout(self) -> float: ...
    @property
    def init_std(self) -> float: ...


def gpt_block(config: GPTBlockConfig, rngs: nnx.Rngs, block_type: type[nn.Block] = nn.Block) -> nn.Block:
    """GPT-2's block. GLM has the same, and BERT has the same layers in another order."""
    size = config.hidden_size
    init = nnx.initializers.normal(config.init_std)
    output_init = nnx.initializers.normal(config.init_std / (2 * config.num_layers) ** 0.5)
    attention = nn.Attention(
        size,
        config.num_heads,
        dropout=config.attention_dropout,
        output_dropout=config.dropout,
        init=init,
        output_init=output_init,
        rngs=rngs,
    )
    mlp = nn.MLP(
        size,
        config.mlp_size or 4 * size,
        activation=config.activation,
        output_dropout=config.dropout,
        init=init,
        output_init=output_init,
        rngs=rngs,
    )
    return block_type(attention, mlp, lambda: nn.LayerNorm(size, eps=config.norm_eps, rngs=rngs))


_BASE = GPT2Config(vocab_size=50257, hidden_size=768, num_layers=12, num_heads=12, eos_token_id=(50256,))

PRESETS = {
    "gpt2": _BASE,
    "gpt2-medium": _BASE.replace(hidden_size=1024, num_layers=24, num_heads=16),
    "gpt2-large": _BASE.replace(hidden_size=1280, num_layers=36, num_heads=20),
    "gpt2-xl": _BASE.replace(hidden_size=1600, num_layers=48, num_heads=25),
}
