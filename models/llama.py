"""LLaMA 1 to 3.x, and the models that share its maths, such as SmolLM2."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.kernels.attention.window import Reach
from jaxmp.models.base import Hooks, Model, Readout
from jaxmp.models.config import Config
from jaxmp.models.text_format import CAUSAL, MASKED_CAUSAL, TextFormat
from jaxmp.nn.attention.layer import QKNorm, head_size
from jaxmp.nn.attention.variants import Variant
from jaxmp.nn.block import FeedForward
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.lengths import sequence_lengths
from jaxmp.nn.mlp import Activation
from jaxmp.nn.params import Initializer
from jaxmp.nn.pooler import pooler_for
from jaxmp.nn.rotary import Rotation, TemperatureTuning
from jaxmp.nn.varied_stack import VariedStack


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Config):
    """The defaults are LLaMA's: no biases, no dropout and an output matrix of its own."""

    architecture = "llama"

    mlp_size: int
    num_kv_heads: int | None = None  # by default, num_heads
    head_dim: int | None = None  # by default, hidden_size / num_heads
    max_positions: int = 2048  # the length it was trained for; longer inputs are not refused
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: nn.RopeScaling | None = None
    tie_embeddings: bool = False
    activation: Activation = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    dropout: float = 0.0  # on the outputs of attention and the MLP
    attention_dropout: float = 0.0
    init_std: float = 0.02
    bos_token_id: int | None = None

    @property
    def head_size(self) -> int:
        return head_size(self.hidden_size, self.num_heads, self.num_kv_heads, self.head_dim)

    @property
    def rotary(self) -> nn.Rotary:
        return nn.Rotary(size=self.head_size, theta=self.rope_theta, scaling=self.rope_scaling)

    @property
    def text_format(self) -> TextFormat:
        """Under dynamic scaling, padding on the right needs a mask, or it would count in the length."""
        is_dynamic = self.rope_scaling is not None and self.rope_scaling.kind == "dynamic"
        return MASKED_CAUSAL if is_dynamic else CAUSAL

    @property
    def attention_scale(self) -> float:
        return self.head_size**-0.5

    @property
    def qk_norm_kind(self) -> QKNorm | None:
        """The `qk_norm` of `nn.Attention`. Layers that do not rotate leave out "l2"."""
        return None

    @property
    def temperature_tuning(self) -> TemperatureTuning | None:
        """How the layers that do not rotate scale their queries."""
        return None

    def window_of(self, number: int) -> int | None:
        """The sliding window of this layer, counted from 0."""
        return None

    def chunk_of(self, number: int) -> int | None:
        """The size of the chunks within which this layer attends."""
        return None

    def rotates(self, number: int) -> bool:
        """Whether this layer has rotary positions."""
        return True

    def is_sparse(self, number: int) -> bool:
        """Whether this layer, counted from 0, has a mixture of experts in place of the MLP."""
        return False

    def make_mlp(self, sparse: bool, init: Initializer, rngs: nnx.Rngs) -> FeedForward:
        """The feed-forward part of the layers for which `is_sparse` gives `sparse`."""
        return nn.MLP(
            self.hidden_size,
            self.mlp_size,
            activation=self.activation,
            gated=True,
            bias=self.mlp_bias,
            output_dropout=self.dropout,
            init=init,
            rngs=rngs,
        )

    def make_block(self, attention: nn.Attention, mlp: FeedForward, norm: Callable[[], nn.RMSNorm]) -> nn.Block:
        """How a layer's parts are put together. Each call of `norm` makes a new norm."""
        return nn.Block(attention, mlp, norm)

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"rope_scaling": None if self.rope_scaling is None else self.rope_scaling.to_dict()}

    def build(self, rngs: nnx.Rngs) -> "Llama":
        return Llama(self, rngs=rngs)


class Llama(Model):
    """A causal decoder with rotary positions, RMSNorm and a gated MLP."""

    config: LlamaConfig

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        size = config.hidden_size
        init = nnx.initializers.normal(config.init_std)

        def block(sparse: bool, rngs: nnx.Rngs) -> nn.Block:
            attention = nn.Attention(
                size,
                config.num_heads,
                num_kv_heads=config.num_kv_heads,
                head_dim=config.head_dim,
                bias=config.qkv_bias,
                output_bias=config.output_bias,
                scale=config.attention_scale,
                window=config.window_of(0),
                chunk=config.chunk_of(0),
                qk_norm=config.qk_norm_kind,
                qk_norm_eps=config.norm_eps,
                dropout=config.attention_dropout,
                output_dropout=config.dropout,
                init=init,
                rngs=rngs,
            )
            mlp = config.make_mlp(sparse, init, rngs)
            return config.make_block(attention, mlp, lambda: nn.RMSNorm(size, eps=config.norm_eps, rngs=rngs))

        self.rotary = config.rotary
        self.embedding = nn.Embedding(config.vocab_size, size, init=init, rngs=rngs)
        self.layers = _stack(config, block, rngs)
        self.norm = nn.RMSNorm(size, eps=config.norm_eps, rngs=rngs)
        self.head = None if config.tie_embeddings else nn.Embedding(config.vocab_size, size, init=init, rngs=rngs)
        self.pooler = pooler_for(config, rngs)

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        x = self.layers(self._embed(inputs), mask=inputs.mask, rotation=self._rotation(inputs), **hooks)
        return self.norm(x)

    def readout(self, hidden: jax.Array) -> Readout:
        return Readout(hidden, (self.head or self.embedding).weight)

    @property
    def reads_prompts_in_parts(self) -> bool:
        return not self.rotary.is_dynamic  # then every token is rotated by the length of the whole prompt

    def _rotation(self, inputs: Inputs) -> Rotation:
        """What the layers need to know of the tokens' positions."""
        lengths = sequence_lengths(inputs) if self.rotary.is_dynamic else None
        rotation = self.rotary(inputs.positions, lengths)
        tuning = self.config.temperature_tuning
        return rotation if tuning is None else replace(rotation, query_scales=tuning(inputs.positions))


def _stack(config: LlamaConfig, block: Callable[[bool, nnx.Rngs], nn.Block], rngs: nnx.Rngs) -> nn.Stack:
    """The dense layers form one group, and the sparse layers another, however they differ in their attention."""
    numbers = range(config.num_layers)
    build_of = {sparse: partial(block, sparse) for sparse in (False, True)}
    builds = [build_of[config.is_sparse(number)] for number in numbers]
    reaches = [Reach.of(config.window_of(number), config.chunk_of(number)) for number in numbers]
    variants = [Variant(reaches[number], config.rotates(number)) for number in numbers]
    if set(variants) != {Variant(reaches[0])}:  # `block` makes the first layer's reach, and always rotates
        return VariedStack(builds, variants, rngs=rngs)
    if len(set(builds)) > 1:
        return nn.Stack.mixed(builds, rngs=rngs)
    return nn.Stack(builds[0], config.num_layers, rngs=rngs)


def sized[C: LlamaConfig](base: C, *, size: int, layers: int, heads: int, kv_heads: int, mlp: int) -> C:
    """A preset with the settings of `base`."""
    return base.replace(hidden_size=size, num_layers=layers, num_heads=heads, num_kv_heads=kv_heads, mlp_size=mlp)


# Each generation's settings, at the size of the first LLaMA-7B.
_V1 = LlamaConfig(
    vocab_size=32000,
    hidden_size=4096,
    num_layers=32,
    num_heads=32,
    mlp_size=11008,
    norm_eps=1e-6,
    bos_token_id=1,
    eos_token_id=(2,),
)
_V2 = _V1.replace(norm_eps=1e-5, max_positions=4096)
_V3 = _V2.replace(
    vocab_size=128256, bos_token_id=128000, eos_token_id=(128001, 128008, 128009), rope_theta=5e5, max_positions=8192
)
_V31 = _V3.replace(max_positions=131072, rope_scaling=nn.RopeScaling(kind="llama3", factor=8.0))
_V32 = _V31.replace(rope_scaling=nn.RopeScaling(kind="llama3", factor=32.0), tie_embeddings=True)

PRESETS = {
    "llama-7b": sized(_V1, size=4096, layers=32, heads=32, kv_heads=32, mlp=11008),
    "llama-13b": sized(_V1, size=5120, layers=40, heads=40, kv_heads=40, mlp=13824),
    "llama-30b": sized(_V1, size=6656, layers=60, heads=52, kv_heads=52, mlp=17920),
    "llama-65b": sized(_V1.replace(norm_eps=1e-5), size=8192, layers=80, heads=64, kv_heads=64, mlp=22016),
    "llama-2-7b": sized(_V2, size=4096, layers=32, heads=32, kv_heads=32, mlp=11008),
    "llama-2-13b": sized(_V2, size=5120, layers=40, heads=40, kv_heads=40, mlp=13824),
    "llama-2-70b": sized(_V2, size=8192, layers=80, heads=64, kv_heads=8, mlp=28672),
    "llama-3-8b": sized(_V3, size=4096, layers=32, heads=32, kv_heads=8, mlp=14336),
    "llama-3-70b": sized(_V3, size=8192, layers=80, heads=64, kv_heads=8, mlp=28672),
    "llama-3.1-8b": sized(_V31, size=4096, layers=32, heads=32, kv_heads=8, mlp=14336),
    "llama-3.1-70b": sized(_V31, size=8192, layers=80, heads=64, kv_heads=8, mlp=28672),
    "llama-3.1-405b": sized(_V31, size=16384, layers=126, heads=128, kv_heads=8, mlp=53248),
    "llama-3.2-1b": sized(_V32, size=2048, layers=16, heads=32, kv_heads=8, mlp=8192),
    "llama-3.2-3b": sized(_V32, size=3072, layers=28, heads=24, kv_heads=8, mlp=8192),
    "llama-3.3-70b": sized(_V31, size=8192, layers=80, heads=64, kv_heads=8, mlp=28672),
    "smollm2-135m": LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        num_layers=30,
        num_heads=9,
        num_kv_heads=3,
        mlp_size=1536,
        rope_theta=1e5,
        max_positions=8192,
        tie_embeddings=True,
    ),
}
