"""GLM, the GLM-10B line: blank infilling with two learned position tables and a tied output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.data.padding import Arrays, padded
from jaxmp.data.template import Template
from jaxmp.data.tokenising import encode_texts
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Hooks
from jaxmp.models.blanks import BlankConfig, BlankFormat, BlankModel, command_id
from jaxmp.models.config import Config
from jaxmp.models.gpt2 import gpt_block
from jaxmp.models.text_format import Pair, Prompt, has_mask, text_with_mask
from jaxmp.nn.inputs import Inputs
from jaxmp.nn.mlp import Activation
from jaxmp.nn.pooler import pooler_for
from jaxmp.types import Array


class GLMFormat(BlankFormat):
    """A row is [CLS], a prompt with a mask token, any padding, and then `sop` and the answer, as in THUDM/GLM."""

    objectives = ("lm", "infill")
    chats = False
    answers_in_blank = True
    text_separator = " [SEP] "

    def generation_prompt(self, tokenizer: Tokenizer, text: str) -> Prompt:
        command_id(tokenizer, "sop")  # refuses a tokenizer that is not GLM's
        template = Template.of(text.rstrip(" "))
        before = [command_id(tokenizer, "cls")]
        if has_mask(text):
            return Prompt(template=template, before=before, after=[], mask="in_template")
        mask = tokenizer.specials.roles.get("smask") or command_id(tokenizer, "mask")
        after = [mask, command_id(tokenizer, "eos")]
        return Prompt(template=template, before=before, after=after, keep="end", mask="appended")

    def classification_prompt(self, tokenizer: Tokenizer, text: str, *, cloze: bool) -> Prompt:
        if cloze:
            text = text_with_mask(text)
        return Prompt(
            template=Template.of(text.rstrip(" ")),
            before=[command_id(tokenizer, "cls")],
            after=[command_id(tokenizer, "eos")],
            mask="in_template" if cloze else None,
        )

    def encode_targets(self, tokenizer: Tokenizer, prompts: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        return encode_texts(tokenizer, [f" {target}" for target in targets])

    def label_word_suffix(self, config: Config) -> tuple[int, ...]:
        return config.eos_token_id[:1]  # which ends the blank

    def answer_inputs(self, config: Config, pairs: Sequence[Pair], starts: Sequence[int], width: int) -> Arrays:
        assert isinstance(config, GLMConfig)
        sop = config.sop_token_id
        if sop is None:
            raise JaxmpError("This GLM does not know its start-of-piece token. Load it with its own tokenizer.")
        pad = config.pad_token_id or 0
        ids = []
        positions = []
        block_positions = []
        for pair, start in zip(pairs, starts, strict=True):
            padding = [pad] * (start - len(pair.context))
            blank = [sop, *pair.answer[:-1]]
            ids.append([*pair.context, *padding, *blank])
            positions.append(list(range(start)) + [pair.mask_index] * len(blank))
            block_positions.append([0] * start + list(range(1, len(blank) + 1)))
        return {
            "input_ids": padded(ids, width, pad),
            "position_ids": np.stack([padded(positions, width), padded(block_positions, width)], axis=1),
            "prefix_length": np.array(starts),
        }

    def generation_inputs(self, config: Config, pairs: Sequence[Pair], starts: Sequence[int], width: int) -> Arrays:
        width += 1  # for `sop`
        unanswered = [Pair(pair.context, [], pair.mask_index) for pair in pairs]
        inputs = self.answer_inputs(config, unanswered, starts, width)
        return inputs | {"attention_mask": np.arange(width) <= np.array(starts)[:, None]}


@dataclass(frozen=True, kw_only=True)
class GLMConfig(BlankConfig):
    """The defaults are those of THUDM/GLM's own code."""

    architecture = "glm"
    text_format = GLMFormat()

    max_positions: int = 1025  # rows of each position table: one more than upstream's setting
    mlp_size: int | None = None  # by default, 4 x hidden_size
    activation: Activation = "gelu_tanh"  # the Hugging Face code runs the same weights with "gelu"
    norm_eps: float = 1e-5
    dropout: float = 0.1  # on the outputs of attention and the MLP
    attention_dropout: float = 0.1
    embedding_dropout: float = 0.1
    init_std: float = 0.02
    pool_token: Literal["cls", "start", "pad"] = "cls"  # the head reads the first token, sop, or the one before sop
    # Upstream's flags that decide the tokenizer's command ids.
    task_mask: bool | None = None  # as in the released model with that kind of tokenizer
    fix_command_token: bool = False

    def build(self, rngs: nnx.Rngs) -> "GLM":
        return GLM(self, rngs=rngs)


class GLM(BlankModel):
    """Reads a context whole, and then fills its blanks. Labels are aligned with the logits."""

    shift_labels = False
    beam_rules = "glm"

    config: GLMConfig

    def __init__(self, config: GLMConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        size = config.hidden_size
        init = nnx.initializers.normal(config.init_std)
        self.embedding = nn.Embedding(config.vocab_size, size, init=init, rngs=rngs)
        self.positions = nn.Embedding(config.max_positions, size, axis="positions", init=init, rngs=rngs)
        self.block_positions = nn.Embedding(config.max_positions, size, axis="positions", init=init, rngs=rngs)
        self.dropout = nn.Dropout(config.embedding_dropout, rngs=rngs)
        self.layers = nn.Stack(lambda rngs: gpt_block(config, rngs), config.num_layers, rngs=rngs)
        self.norm = nn.LayerNorm(size, eps=config.norm_eps, rngs=rngs)
        self.pooler = pooler_for(config, rngs)

    def features(self, inputs: Inputs, **hooks: Unpack[Hooks]) -> jax.Array:
        positions = inputs.positions[:, 0]
        block_positions = inputs.positions[:, 1]
        x = self._embed(inputs) + self.positions(positions) + self.block_positions(block_positions)
        return self.norm(self.layers(self.dropout(x), mask=inputs.mask, **hooks))

    def pooled_index(self, inputs: Inputs) -> Array:
        sop_index = inputs.mask.prefix_length
        if sop_index is None:
            sop_index = jnp.argmax(inputs.positions[:, 1] > 0, 1)
        if self.config.pool_token == "start":
            return sop_index
        if self.config.pool_token == "pad":
            return sop_index - 1
        return 0 * sop_index

    @property
    def position_limit(self) -> int:
        return self.positions.rows


_10B = GLMConfig(
    vocab_size=50304,
    hidden_size=4096,
    num_layers=48,
    num_heads=64,
    pad_token_id=50256,
    sop_token_id=50257,
    eos_token_id=(50258,),
    mask_token_ids=(50260, 50264),
    gmask_token_id=50263,
    task_mask=True,
)
_10B_CHINESE = _10B.replace(
    vocab_size=50048,
    pad_token_id=50000,
    sop_token_id=50006,
    eos_token_id=(50007,),
    mask_token_ids=(50003, 50008),
    gmask_token_id=50007,
)
_LARGE = GLMConfig(
    vocab_size=30592,
    hidden_size=1024,
    num_layers=24,
    num_heads=16,
    max_positions=513,
    pad_token_id=0,
    sop_token_id=30522,
    eos_token_id=(30523,),
    mask_token_ids=(103,),
    task_mask=False,
)

PRESETS = {
    "glm-10b": _10B,
    "glm-10b-chinese": _10B_CHINESE,
    "glm-2b": _10B.replace(hidden_size=2048, num_layers=36, num_heads=32),
    "glm-large-chinese": _10B_CHINESE.replace(
        hidden_size=1024, num_layers=24, num_heads=16, gmask_token_id=50009, fix_command_token=True
    ),
    "glm-large": _LARGE,
    "glm-roberta-large": _LARGE.replace(
        vocab_size=50304, pad_token_id=2, sop_token_id=50265, eos_token_id=(50266,), mask_token_ids=(50264,)
    ),
}
