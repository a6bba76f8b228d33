"""ChatGLM2, ChatGLM3 and GLM-4: the LLaMA decoder, with rotation on half of each head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.models.llama import Llama, LlamaConfig
from jaxmp.nn.block import FeedForward
from jaxmp.nn.norm import start_branch


@dataclass(frozen=True, kw_only=True)
class GLM4Config(LlamaConfig):
    """The defaults are those of ChatGLM2, ChatGLM3 and GLM-4-9B."""

    architecture = "glm4"

    qkv_bias: bool = True
    rotary_fraction: float = 0.5
    sandwich_norm: bool = False  # the GLM-4-0414 models normalise each branch's output too

    @property
    def rotary(self) -> nn.Rotary:
        size = int(self.head_size * min(self.rotary_fraction, 1))
        return nn.Rotary(size=size, theta=self.rope_theta, scaling=self.rope_scaling, interleaved=True)

    def make_block(self, attention: nn.Attention, mlp: FeedForward, norm: Callable[[], nn.RMSNorm]) -> nn.Block:
        block_type = SandwichBlock if self.sandwich_norm else nn.Block
        return block_type(attention, mlp, norm)

    def build(self, rngs: nnx.Rngs) -> "GLM4":
        return GLM4(self, rngs=rngs)


class SandwichBlock(nn.Block):
    """Each branch has a norm after it, as well as before."""

    def __init__(
        self, attention: nn.Attention, mlp: FeedForward, norm: Callable[[], nn.LayerNorm | nn.RMSNorm]
    ) -> None:
        super().__init__(attention, mlp, norm)
        self.attention_output_norm = norm()
        self.mlp_output_norm = norm()

    def __call__(self, x: jax.Array, **context: Any) -> jax.Array:
        x, normalized = start_branch(self.attention_norm, x)
        x = x + self.attention_output_norm(self.attention(normalized, **context))
        x, normalized = start_branch(self.mlp_norm, x)
        return x + self.mlp_output_norm(self._feed_forward(normalized, context.get("mask")))


class GLM4(Llama):
    """A causal decoder: ChatGLM2, ChatGLM3 and GLM-4."""

    config: GLM4Config


_6B = GLM4Config(
    vocab_size=65024,
    hidden_size=4096,
    num_layers=28,
    num_heads=32,
    num_kv_heads=2,
    mlp_size=13696,
    eos_token_id=(2,),
    pad_token_id=0,
)
_9B = _6B.replace(
    vocab_size=151552, num_layers=40, norm_eps=1.5625e-7, eos_token_id=(151329, 151336, 151338), pad_token_id=151329
)

PRESETS = {
    "chatglm2-6b": _6B.replace(max_positions=32768),
    "chatglm3-6b": _6B.replace(max_positions=8192),
    "glm-4-9b": _9B.replace(max_positions=8192),
    "glm-4-9b-chat": _9B.replace(max_positions=131072, rope_theta=5e6),
    "glm-4-9b-chat-1m": _9B.replace(max_positions=1048576, rope_theta=1e8, num_kv_heads=4),
}
