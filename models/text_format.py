"""How a family of models reads text: the tokens around a prompt, where the answer goes, and a batch's arrays.

The tasks ask a model's format, and never which model it is. `TextFormat` is the format of a causal language model,
and the default. A family that reads text in another way subclasses it, and names the subclass in its config:

    class T5Config(Config):
        text_format = T5Format()
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from jaxmp.data.padding import Arrays, padded, padding_mask
from jaxmp.data.template import Keep, Template
from jaxmp.data.tokenising import encode_after, encode_continuations, encode_texts
from jaxmp.data.tokenizers.base import Tokenizer, framed
from jaxmp.errors import JaxmpError
from jaxmp.models.config import Config

MASK = "[MASK]"  # how a user marks the blank in a prompt, for any model
MASKS = (MASK, "[sMASK]", "[gMASK]")  # GLM also has masks for a sentence, and for the rest of a text


@dataclass(frozen=True)
class Pair:
    """The ids that a model is given, and those that it should answer with."""

    context: Sequence[int]
    answer: Sequence[int]
    mask_index: int = 0  # in the context, for a model that answers at a mask token
    learned: Sequence[bool] | None = None  # which of the answer's tokens the loss covers, if not all


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A user's prompt as one family writes it."""

    template: Template
    before: Sequence[int]  # the special tokens around the filled template
    after: Sequence[int]
    answer_prefix: Sequence[int] = ()  # what the model reads before the answer's first token
    keep: Keep = "start"  # the part of a long text that stays, unless the user chooses
    mask: Literal["in_template", "appended"] | None = None  # an appended one is the first token of `after`

    @property
    def special_tokens(self) -> int:
        return len(self.before) + len(self.after)

    def context(self, ids: Sequence[int]) -> list[int]:
        return framed(ids, self.before, self.after)

    def mask_index(self, tokenizer: Tokenizer, context: Sequence[int]) -> int:
        """Where the prompt's own mask token is, even if the text filled into it spells one too."""
        if self.mask is None:
            return 0
        if self.mask == "appended":
            return len(context) - len(self.after)
        found = mask_indices(tokenizer, context)
        if not found:
            raise JaxmpError("The prompt's mask token is not one of this tokenizer's. Use [MASK].")
        precedes_fields = has_mask(self.template.parts[0].words)
        return found[0] if precedes_fields else found[-1]


class TextFormat:
    """A causal language model's format: the answer continues the prompt, in the same row."""

    # The tasks on running text that can train it.
    objectives: ClassVar[tuple[str, ...]] = ("lm",)
    # Whether it can take a conversation, in its tokenizer's chat format.
    chats: ClassVar[bool] = True
    # Whether one stack of layers reads any row of embeddings as plain text, as a forecaster needs of its backbone.
    can_be_backbone: ClassVar[bool] = True
    # Whether the context goes to an encoder, and the answer to a decoder.
    encoder_decoder: ClassVar[bool] = False
    # Whether the answer fills a blank. It then follows a start token and counts its own positions, and the context
    # may have padding before it.
    answers_in_blank: ClassVar[bool] = False
    # Whether the answer is the one token that is predicted at the mask itself.
    answers_at_mask: ClassVar[bool] = False
    # The prompt for a source, and what separates the texts of a pair, if the user gives no prompt.
    default_prompt: ClassVar[str] = "{source}\n"
    text_separator: ClassVar[str] = "\n"

    # Running text

    def document_prefix(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        """The ids before each document of a corpus."""
        return tuple(tokenizer.specials.prefix)

    def causal_inputs(self) -> Arrays:
        """The further inputs, for one example, that make the model read a row from left to right."""
        return {}

    def padding_inputs(self, is_real: np.ndarray) -> Arrays:
        """The further inputs for rows that end in padding. A causal model needs none: no real token sees it."""
        return {}

    # Prompts and answers

    def generation_prompt(self, tokenizer: Tokenizer, text: str) -> Prompt:
        """The template `text`, as a prompt from which the model generates a target."""
        return plain_prompt(tokenizer, text)

    def classification_prompt(self, tokenizer: Tokenizer, text: str, *, cloze: bool) -> Prompt:
        """The template `text`, as a prompt to classify by a label word (`cloze`), or by a head."""
        return plain_prompt(tokenizer, text_before_mask(text))

    def encode_targets(self, tokenizer: Tokenizer, prompts: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        """The ids of the target of each filled prompt, without an end token."""
        if tokenizer.specials.suffix:  # it stands between the two
            return encode_texts(tokenizer, targets)
        return encode_continuations(tokenizer, prompts, targets)

    def encode_completions(
        self, tokenizer: Tokenizer, prompts: Sequence[str], targets: Sequence[str]
    ) -> list[list[int]]:
        """As `encode_targets`, for targets that follow their prompts with nothing between them."""
        if tokenizer.specials.suffix:
            return encode_texts(tokenizer, targets)
        return encode_after(tokenizer, prompts, targets)

    def encode_label_words(self, tokenizer: Tokenizer, prompt: str, words: Sequence[str]) -> list[list[int]]:
        """The ids of each word, as the answer to the filled `prompt`."""
        return encode_continuations(tokenizer, [prompt] * len(words), words)

    def label_word_suffix(self, config: Config) -> tuple[int, ...]:
        """The ids that are scored after each label word, when some word has several tokens."""
        return ()

    def has_pretraining_head(self, config: Config) -> bool:
        """Whether the config's classification head is left from pre-training, and so of no use for a task."""
        return False

    def fills_blanks(self, tokenizer: Tokenizer) -> bool:
        """Whether `jaxmp generate` fills the masks of a prompt one by one, rather than continuing it."""
        return False

    # A batch's arrays. `starts` says where in its row each pair's answer starts.

    def context_inputs(self, tokenizer: Tokenizer, contexts: Sequence[Sequence[int]], width: int) -> Arrays:
        """The model's inputs for contexts alone."""
        return {"input_ids": padded(contexts, width), "attention_mask": padding_mask(contexts, width)}

    def answer_inputs(self, config: Config, pairs: Sequence[Pair], starts: Sequence[int], width: int) -> Arrays:
        """The inputs of the layers that predict the answers, with teacher forcing."""
        return {"input_ids": padded([[*pair.context, *pair.answer] for pair in pairs], width)}

    def generation_inputs(self, config: Config, pairs: Sequence[Pair], starts: Sequence[int], width: int) -> Arrays:
        """The inputs of `generate`, for contexts of up to `width` tokens."""
        contexts = [pair.context for pair in pairs]
        return {"input_ids": padded(contexts, width), "attention_mask": padding_mask(contexts, width)}


class SeparateAnswerFormat(TextFormat):
    """For models whose answer is a text of its own, and no continuation of the prompt."""

    default_prompt = "{source}"

    def encode_targets(self, tokenizer: Tokenizer, prompts: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        return encode_texts(tokenizer, targets)

    encode_completions = encode_targets

    def encode_label_words(self, tokenizer: Tokenizer, prompt: str, words: Sequence[str]) -> list[list[int]]:
        return self.encode_targets(tokenizer, [prompt] * len(words), words)


class MaskedCausalFormat(TextFormat):
    """For a causal model whose results depend on where a row's tokens end."""

    def padding_inputs(self, is_real: np.ndarray) -> Arrays:
        return {"attention_mask": is_real}

    def answer_inputs(self, config: Config, pairs: Sequence[Pair], starts: Sequence[int], width: int) -> Arrays:
        rows = [[*pair.context, *pair.answer] for pair in pairs]
        return {"input_ids": padded(rows, width), "attention_mask": padding_mask(rows, width)}


CAUSAL = TextFormat()
MASKED_CAUSAL = MaskedCausalFormat()


def text_format_of(config: Config) -> TextFormat:
    """The format that the config names, or else the causal one."""
    return getattr(config, "text_format", CAUSAL)


def plain_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    """The template `text`, between the special tokens that the tokenizer puts around any text."""
    specials = tokenizer.specials
    # A space at the end belongs to the answer's first word.
    return Prompt(template=Template.of(text.rstrip(" ")), before=specials.prefix, after=specials.suffix)


def text_before_mask(text: str) -> str:
    """A cloze prompt for a model that can answer only at the end."""
    before, _, after = text.partition(MASK)
    if Template.of(after).fields:
        raise JaxmpError("A causal model cannot see what follows [MASK]. Put it at the end of the prompt.")
    return before


def text_with_mask(text: str) -> str:
    """A cloze prompt for a model that answers at a mask token, which by default ends the prompt."""
    return text if has_mask(text) else f"{text} {MASK}"


def has_mask(text: str) -> bool:
    return any(token in text for token in MASKS)


def mask_indices(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """Where the mask tokens are among `ids`."""
    masks = {tokenizer.token_to_id(token) for token in MASKS}
    return [index for index, token in enumerate(ids) if token in masks]
