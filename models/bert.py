"""BERT, with the heads that its checkpoint has: masked-token prediction, a pooler, a classifier."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import jax
import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.data.padding import Arrays
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Hooks, Keywords, Model, Readout
from jaxmp.models.config import Config
from jaxmp.models.gpt2 import gpt_block
from jaxmp.models.text_format import Prompt, SeparateAnswerFormat, plain_prompt, text_with_mask
from jaxmp.nn.ids import check_positions
from jaxmp.nn.inputs import Inputs, read_positions
from jaxmp.nn.mlp import ACTIVATIONS, Activation
from jaxmp.nn.pooler import Pooler
from jaxmp.types import Array

NEXT_SENTENCE = ("is_next", "not_next")  # the classes of a pre-trained BERT's own head


class BertFormat(SeparateAnswerFormat):
    """A row is [CLS], one text or two with [SEP] between them, and [SEP]. A label word is predicted at [MASK]."""

    objectives = ()
    chats = False
    answers_at_mask = True
    text_separator = " [SEP] "

    def classification_prompt(self, tokenizer: Tokenizer, text: str, *, cloze: bool) -> Prompt:
        if not cloze:
            return plain_prompt(tokenizer, text)
        return dataclasses.replace(plain_prompt(tokenizer, text_with_mask(text)), mask="in_template")

    def has_pretraining_head(self, config: Config) -> bool:
        return config.class_names == NEXT_SENTENCE

    def context_inputs(self, tokenizer: Tokenizer, contexts: Sequence[Sequence[int]], width: int) -> Arrays:
        inputs = super().context_inputs(tokenizer, contexts, width)
        is_separator = inputs["input_ids"] == tokenizer.token_to_id("[SEP]")
        after_first_separator = np.cumsum(is_separator, axis=1) > is_separator
        return inputs | {"token_type_ids": (after_first_separator & inputs["attention_mask"]).astype(np.int64)}


@dataclass(frozen=True, kw_only=True)
class BertConfig(Config):
    """The defaults are those of the released models."""

    architecture = "bert"
    text_format = BertFormat()

    mlp_size: int | None = None  # by default, 4 x hidden_size
    max_positions: int = 512
    num_token_types: int = 2
    activation: Activation = "gelu"
    norm_eps: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    init_std: float = 0.02
    lm_head: bool = True  # without it, the model gives no logits
    pooler: bool = False  # keep the pooler's dense layer, even without classes

    def build(self, rngs: nnx.Rngs) -> "Bert":
        return Bert(self, rngs=rngs)


class PostNormBlock(nn.Block):
    """The norms follow the residual connections."""

    def __call__(self, x: jax.Array, **context: Any) -> jax.Array:
        x = self.attention_norm(x + self.attention(x, **context))
        return self.mlp_norm(x + self.mlp(x))


class MaskedTokenHead(nnx.Module):
    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        embed = {"embed": config.hidden_size}
        self.dense = nn.Linear(embed, embed, rngs=rngs)
        self.norm = nn.LayerNorm(config.hidden_size, eps=config.norm_eps, rngs=rngs)
        self.bias = nn.param({"vocab": config.vocab_size}, nnx.initializers.zeros, rngs=rngs)


class Bert(Model):
    """An encoder that sees its whole input, with a masked-token head, a classification head, or both."""

    keywords = (*Model.keywords, "token_type_ids")
    shift_labels = False
    generates = False

    config: BertConfig

    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        size = config.hidden_size
        init = nnx.initializers.normal(config.init_std)
        self.embedding = nn.Embedding(config.vocab_size, size, init=init, rngs=rngs)
        self.positions = nn.Embedding(config.max_positions, size, axis="positions", init=init, rngs=rngs)
        self.token_types = nn.Embedding(config.num_token_types, size, axis="positions", init=init, rngs=rngs)
        self.norm = nn.LayerNorm(size, eps=config.norm_eps, rngs=rngs)
        self.dropout = nn.Dropout(config.dropout, rngs=rngs)
        self.layers = nn.Stack(lambda rngs: gpt_block(config, rngs, PostNormBlock), config.num_layers, rngs=rngs)
        self.head = MaskedTokenHead(config, rngs=rngs) if config.lm_head else None
        has_pooler = config.pooler or config.num_classes
        self.pooler = Pooler(size, config.num_classes, dropout=config.dropout, rngs=rngs) if has_pooler else None

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        assert inputs.token_types is not None
        x = self._embed(inputs) + self.token_types(inputs.token_types) + self.positions(inputs.positions)
        return self.layers(self.dropout(self.norm(x)), mask=inputs.mask, **hooks)

    def readout(self, hidden: jax.Array) -> Readout:
        if self.head is None:
            raise JaxmpError("This BERT has no masked-token head. Train it with a loss_fn of your own.")
        hidden = self.head.norm(ACTIVATIONS[self.config.activation](self.head.dense(hidden)))
        return Readout(hidden, self.embedding.weight, self.head.bias)

    @property
    def has_logits(self) -> bool:
        return self.head is not None

    def pooled_index(self, inputs: Inputs) -> Array:
        return np.zeros(inputs.shape[0], np.int32)

    @property
    def position_limit(self) -> int:
        return self.positions.rows

    def _inputs(self, keywords: Keywords, labels: Array | None) -> Inputs:
        inputs = self._with_positions(self._read(keywords, causal=False), keywords.get("position_ids"))
        type_ids = keywords.get("token_type_ids", np.zeros(inputs.shape, np.int32))
        types = read_positions(type_ids, inputs.shape, "token_type_ids")
        return dataclasses.replace(inputs, token_types=check_positions(types, self.token_types.rows, "token_type_ids"))


_BASE = BertConfig(vocab_size=30522, hidden_size=768, num_layers=12, num_heads=12, pad_token_id=0)

PRESETS = {
    "bert-base-uncased": _BASE,
    "bert-large-uncased": _BASE.replace(hidden_size=1024, num_layers=24, num_heads=16),
}
