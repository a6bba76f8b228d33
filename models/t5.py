"""T5 1.0 and 1.1, Flan-T5 and mT5."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.data.padding import Arrays, padded
from jaxmp.data.tokenising import plain_ids
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.kernels.array_ops import namespace
from jaxmp.models.base import Hooks, Keywords, Model, Readout
from jaxmp.models.config import Config
from jaxmp.models.text_format import MASK, Pair, Prompt, SeparateAnswerFormat, plain_prompt
from jaxmp.nn.arrangement import packing_of
from jaxmp.nn.attention.layer import CrossAttention
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.mlp import Activation
from jaxmp.nn.norm import start_branch
from jaxmp.nn.packing import packed_as
from jaxmp.nn.pooler import pooler_for
from jaxmp.types import Array

_normal = nnx.initializers.normal
_FIRST_SENTINEL = "<extra_id_0>"


class T5Format(SeparateAnswerFormat):
    """The encoder reads the prompt, and the decoder its start token and then the answer."""

    objectives = ("span",)
    chats = False
    can_be_backbone = False
    encoder_decoder = True

    def classification_prompt(self, tokenizer: Tokenizer, text: str, *, cloze: bool) -> Prompt:
        """As in pre-training, a sentinel marks the blank, and the decoder repeats it before the word."""
        prompt = plain_prompt(tokenizer, text.replace(MASK, _FIRST_SENTINEL))
        if MASK not in text:
            return prompt
        return dataclasses.replace(prompt, answer_prefix=plain_ids(tokenizer, _FIRST_SENTINEL))

    def answer_inputs(self, config: Config, pairs: Sequence[Pair], starts: Sequence[int], width: int) -> Arrays:
        assert isinstance(config, T5Config)
        rows = [[config.decoder_start_token_id, *pair.answer[:-1]] for pair in pairs]
        return {"decoder_input_ids": padded(rows, width)}


@dataclass(frozen=True, kw_only=True)
class T5Config(Config):
    """The defaults are those of T5 1.1, Flan-T5 and mT5."""

    architecture = "t5"
    text_format = T5Format()

    mlp_size: int
    head_dim: int = 64
    num_decoder_layers: int | None = None  # by default, num_layers
    activation: Activation = "gelu_tanh"
    gated: bool = True
    tie_embeddings: bool = False
    scale_output: bool | None = None  # by hidden_size^-0.5; by default, only when the output is tied
    num_buckets: int = 32
    max_distance: int = 128
    norm_eps: float = 1e-6
    dropout: float = 0.1
    decoder_start_token_id: int = 0
    eos_token_id: tuple[int, ...] = (1,)
    pad_token_id: int | None = 0

    @property
    def scales_output(self) -> bool:
        return self.tie_embeddings if self.scale_output is None else self.scale_output

    def build(self, rngs: nnx.Rngs) -> "T5":
        return T5(self, rngs=rngs)


class DecoderBlock(nn.Block):
    """Self-attention, attention over the encoder's output, and an MLP."""

    def __init__(
        self, attention: nn.Attention, cross_attention: nn.Attention, mlp: nn.MLP, norm: Callable[[], nn.RMSNorm]
    ) -> None:
        super().__init__(attention, mlp, norm)
        self.cross_attention_norm = norm()
        self.cross_attention = cross_attention

    def __call__(self, x: jax.Array, **context: Any) -> jax.Array:
        """`context` also holds `memory`, the encoder's output, and its `memory_mask`."""
        memory = context.pop("memory")
        memory_mask = context.pop("memory_mask")
        cache = context.get("cache")
        x, normalized = start_branch(self.attention_norm, x)
        x, normalized = start_branch(self.cross_attention_norm, x + self.attention(normalized, **context))
        x = x + self.cross_attention(normalized, memory=memory, mask=memory_mask, cache=cache)
        x, normalized = start_branch(self.mlp_norm, x)
        return x + self.mlp(normalized)


def _attention(config: T5Config, rngs: nnx.Rngs, kind: type[nn.Attention] = nn.Attention) -> nn.Attention:
    size = config.hidden_size
    return kind(
        size,
        config.num_heads,
        head_dim=config.head_dim,
        bias=False,
        scale=1.0,  # the queries' initial size makes up for it
        dropout=config.dropout,
        output_dropout=config.dropout,
        init=_normal(size**-0.5),
        query_init=_normal((size * config.head_dim) ** -0.5),
        output_init=_normal((config.num_heads * config.head_dim) ** -0.5),
        rngs=rngs,
    )


def _block(config: T5Config, rngs: nnx.Rngs, *, decoder: bool) -> nn.Block:
    size = config.hidden_size
    mlp = nn.MLP(
        size,
        config.mlp_size,
        activation=config.activation,
        gated=config.gated,
        bias=False,
        dropout=config.dropout,
        output_dropout=config.dropout,
        init=_normal(size**-0.5),
        output_init=_normal(config.mlp_size**-0.5),
        rngs=rngs,
    )
    norm = partial(nn.RMSNorm, size, eps=config.norm_eps, rngs=rngs)
    if decoder:
        return DecoderBlock(_attention(config, rngs), _attention(config, rngs, CrossAttention), mlp, norm)
    return nn.Block(_attention(config, rngs), mlp, norm)


class Coder(nnx.Module):
    """The encoder or the decoder. All its layers share one table of biases by relative position."""

    def __init__(self, config: T5Config, *, decoder: bool, rngs: nnx.Rngs) -> None:
        size = config.hidden_size
        num_layers = config.num_layers
        if decoder and config.num_decoder_layers:
            num_layers = config.num_decoder_layers
        bias_axes = {"positions": config.num_buckets, "heads": config.num_heads}

        self.buckets = _buckets(config.num_buckets, config.max_distance, bidirectional=not decoder)
        self.position_bias = nn.param(bias_axes, _normal(size**-0.5), rngs=rngs)
        self.dropout = nn.Dropout(config.dropout, rngs=rngs)
        self.layers = nn.Stack(lambda rngs: _block(config, rngs, decoder=decoder), num_layers, rngs=rngs)
        self.norm = nn.RMSNorm(size, eps=config.norm_eps, rngs=rngs)

    def __call__(self, x: jax.Array, inputs: Inputs, **context: Any) -> jax.Array:
        bias = self._bias(inputs)
        with packed_as(packing_of(inputs.mask)):  # the encoder's tokens are packed apart from the decoder's
            x = self.layers(self.dropout(x), mask=inputs.mask, bias=bias, **context)
            return self.dropout(self.norm(x))

    def _bias(self, inputs: Inputs) -> nn.RelativeBias | jax.Array:
        by_distance = nn.read(self, self.position_bias)[jnp.array(self.buckets)].T
        if inputs.key_positions is None:
            return nn.RelativeBias(by_distance)
        # In a decoding step, the KV cache's slots are not in the order of their positions.
        max_distance = len(self.buckets) // 2
        distance = inputs.key_positions[:, None, :] - inputs.positions[:, :, None]
        bias = jnp.swapaxes(by_distance[:, distance.clip(-max_distance, max_distance) + max_distance], 0, 1)
        return nn.constrain(self, bias, ("batch", "heads", None, None))


class T5(Model):
    """An encoder and a decoder. Labels are aligned with the decoder's logits."""

    keywords = (
        "input_ids",
        "inputs_embeds",
        "attention_mask",
        "decoder_input_ids",
        "decoder_inputs_embeds",
        "decoder_attention_mask",
    )
    shift_labels = False

    config: T5Config

    def __init__(self, config: T5Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        vocab = config.vocab_size
        size = config.hidden_size
        self.embedding = nn.Embedding(vocab, size, init=_normal(1.0), rngs=rngs)
        self.encoder = Coder(config, decoder=False, rngs=rngs)
        self.decoder = Coder(config, decoder=True, rngs=rngs)
        self.head = None if config.tie_embeddings else nn.Embedding(vocab, size, init=_normal(size**-0.5), rngs=rngs)
        self.pooler = pooler_for(config, rngs)

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        source = inputs.source
        assert source is not None
        # While decoding, the KV cache already holds all that the decoder needs of the encoder.
        decoding = inputs.key_positions is not None
        memory = jnp.zeros(()) if decoding else self.encoder(self._embed(source), source)
        return self.decoder(self._embed(inputs), inputs, memory=memory, memory_mask=source.mask, **hooks)

    def readout(self, hidden: jax.Array) -> Readout:
        scale = self.config.hidden_size**-0.5 if self.config.scales_output else 1
        return Readout(hidden * scale, (self.head or self.embedding).weight)

    def pooled_index(self, inputs: Inputs) -> Array:
        return np.zeros(inputs.shape[0], np.int32)  # the decoder's first step

    def _inputs(self, keywords: Keywords, labels: Array | None) -> Inputs:
        source = self._read(keywords, causal=False)
        batch = source.shape[0]
        if source.mask.dense is not None:
            raise JaxmpError("T5 takes attention_mask as [batch, seq], because the decoder reads it too.")
        if "decoder_input_ids" not in keywords and "decoder_inputs_embeds" not in keywords:
            keywords = {**keywords, "decoder_input_ids": self._default_decoder_ids(batch, labels)}
        inputs = self._with_positions(self._read(keywords, causal=True, prefix="decoder_"))
        if inputs.shape[0] != batch:
            raise JaxmpError(f"The encoder's inputs have {batch} rows, but the decoder's have {inputs.shape[0]}.")
        return dataclasses.replace(inputs, source=source)

    def _default_decoder_ids(self, batch: int, labels: Array | None) -> Array:
        """The start token, and then any labels but the last."""
        start = np.full((batch, 1), self.config.decoder_start_token_id)
        if labels is None or labels.ndim != 2 or len(labels) != batch:
            return start
        xp = namespace(labels)
        ids = xp.where(labels < 0, self.config.pad_token_id or 0, labels)
        return xp.concatenate([start, ids[:, :-1]], 1)


def _buckets(count: int, max_distance: int, *, bidirectional: bool) -> tuple[int, ...]:
    """The bucket of each key-minus-query offset within `max_distance`: one each nearby, and logarithmic further out."""
    offset = np.arange(-max_distance, max_distance + 1)
    if bidirectional:
        count //= 2  # later keys take the second half
        distance = np.abs(offset)
    else:
        distance = np.maximum(-offset, 0)
    exact = count // 2
    # In float32, as the original: some distances lie right on a bucket's edge.
    far = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / math.log(max_distance / exact) * (count - exact)
    bucket = np.where(distance < exact, distance, np.minimum(exact + far.astype(int), count - 1))
    if bidirectional:
        bucket = np.where(offset > 0, bucket + count, bucket)
    return tuple(bucket.tolist())


def _presets(family: str, sizes: Mapping[str, Mapping[str, int]], **shared: object) -> dict[str, T5Config]:
    return {f"{family}-{name}": T5Config.from_dict({**size, **shared}) for name, size in sizes.items()}


_V10 = {
    "small": {"hidden_size": 512, "mlp_size": 2048, "num_layers": 6, "num_heads": 8},
    "base": {"hidden_size": 768, "mlp_size": 3072, "num_layers": 12, "num_heads": 12},
    "large": {"hidden_size": 1024, "mlp_size": 4096, "num_layers": 24, "num_heads": 16},
    "3b": {"hidden_size": 1024, "mlp_size": 16384, "num_layers": 24, "num_heads": 32, "head_dim": 128},
    "11b": {"hidden_size": 1024, "mlp_size": 65536, "num_layers": 24, "num_heads": 128, "head_dim": 128},
}
_V11 = {
    "small": {"hidden_size": 512, "mlp_size": 1024, "num_layers": 8, "num_heads": 6},
    "base": {"hidden_size": 768, "mlp_size": 2048, "num_layers": 12, "num_heads": 12},
    "large": {"hidden_size": 1024, "mlp_size": 2816, "num_layers": 24, "num_heads": 16},
    "xl": {"hidden_size": 2048, "mlp_size": 5120, "num_layers": 24, "num_heads": 32},
    "xxl": {"hidden_size": 4096, "mlp_size": 10240, "num_layers": 24, "num_heads": 64},
}

PRESETS = {
    **_presets("t5", _V10, vocab_size=32128, activation="relu", gated=False, tie_embeddings=True),
    **_presets("t5-v1.1", _V11, vocab_size=32128),
    **_presets("flan-t5", _V11, vocab_size=32128),
    **_presets("mt5", _V11, vocab_size=250112),
}
