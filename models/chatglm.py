"""ChatGLM-6B and GLM-130B: blank infilling with rotary positions and DeepNorm blocks."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.models.base import Hooks
from jaxmp.models.blanks import BlankConfig, BlankFormat, BlankModel, command_id
from jaxmp.models.text_format import Prompt, plain_prompt, text_before_mask
from jaxmp.nn.attention.layer import head_size
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.mlp import Activation
from jaxmp.nn.pooler import pooler_for


class ChatGLMFormat(BlankFormat):
    """A row is the prompt, [gMASK], `sop` and the answer. The model finds the blank's positions from these ids."""

    def generation_prompt(self, tokenizer: Tokenizer, text: str) -> Prompt:
        after = [command_id(tokenizer, "gmask"), command_id(tokenizer, "sop")]
        return dataclasses.replace(plain_prompt(tokenizer, text), after=after)

    def classification_prompt(self, tokenizer: Tokenizer, text: str, *, cloze: bool) -> Prompt:
        return self.generation_prompt(tokenizer, text_before_mask(text))


@dataclass(frozen=True, kw_only=True)
class ChatGLMConfig(BlankConfig):
    """The defaults are ChatGLM-6B's."""

    architecture = "chatglm"
    text_format = ChatGLMFormat()

    mlp_size: int
    max_positions: int = 2048  # the length it was trained for; longer inputs are not refused
    positions_2d: bool = True
    residual_scale: float = 56**0.5  # ChatGLM-6B's code uses its 28 layers here, whatever the config says
    activation: Activation = "gelu_tanh"
    gated: bool = False
    norm_eps: float = 1e-5
    dropout: float = 0.0
    init_std: float = 0.02

    @property
    def rotary(self) -> nn.Rotary:
        # Each row of positions rotates its own part of a head.
        rows = 2 if self.positions_2d else 1
        return nn.Rotary(size=head_size(self.hidden_size, self.num_heads) // rows, half_precision=True)

    def build(self, rngs: nnx.Rngs) -> "ChatGLM":
        return ChatGLM(self, rngs=rngs)


class DeepNormBlock(nn.Block):
    """The residual starts from the normalised value, scaled up."""

    def __init__(self, attention: nn.Attention, mlp: nn.MLP, norm: Callable[[], nn.LayerNorm], scale: float) -> None:
        super().__init__(attention, mlp, norm)
        self.scale = scale

    def __call__(self, x: jax.Array, **context: Any) -> jax.Array:
        x = self.attention_norm(x)
        x = self.mlp_norm(self.scale * x + self.attention(x, **context))
        return self.scale * x + self.mlp(x)


class ChatGLM(BlankModel):
    """Blank infilling with rotary positions and DeepNorm: ChatGLM-6B and GLM-130B."""

    config: ChatGLMConfig

    def __init__(self, config: ChatGLMConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        size = config.hidden_size
        init = nnx.initializers.normal(config.init_std)

        def block(rngs: nnx.Rngs) -> nn.Block:
            attention = nn.Attention(size, config.num_heads, output_dropout=config.dropout, init=init, rngs=rngs)
            mlp = nn.MLP(
                size,
                config.mlp_size,
                activation=config.activation,
                gated=config.gated,
                output_dropout=config.dropout,
                init=init,
                rngs=rngs,
            )
            norm = partial(nn.LayerNorm, size, eps=config.norm_eps, rngs=rngs)
            return DeepNormBlock(attention, mlp, norm, config.residual_scale)

        self.rotary = config.rotary
        self.embedding = nn.Embedding(config.vocab_size, size, init=init, rngs=rngs)
        self.layers = nn.Stack(block, config.num_layers, rngs=rngs)
        self.norm = nn.LayerNorm(size, eps=config.norm_eps, rngs=rngs)
        self.pooler = pooler_for(config, rngs)

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        rotation = self.rotary(inputs.positions)
        x = self.layers(self._embed(inputs), mask=inputs.mask, rotation=rotation, **hooks)
        return self.norm(x)

    @property
    def positions_2d(self) -> bool:
        return self.config.positions_2d


PRESETS = {
    "chatglm-6b": ChatGLMConfig(
        vocab_size=130528,
        hidden_size=4096,
        num_layers=28,
        num_heads=32,
        mlp_size=16384,
        pad_token_id=3,
        mask_token_ids=(130000,),
        gmask_token_id=130001,
        sop_token_id=130004,
        eos_token_id=(130005,),
    ),
    "glm-130b": ChatGLMConfig(
        vocab_size=150528,
        hidden_size=12288,
        num_layers=70,
        num_heads=96,
        mlp_size=32768,
        positions_2d=False,
        residual_scale=140**0.5,
        activation="gelu",
        gated=True,
        mask_token_ids=(150000, 150002),
        gmask_token_id=150001,
        sop_token_id=150004,
        eos_token_id=(150005, 20002),
    ),
}
