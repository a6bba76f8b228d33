"""The data set of the dpo task."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxmp.data.examples import Draw, Examples, Extent, digest
from jaxmp.data.padding import Arrays
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.chat_template import ChatTemplate, fixed_date
from jaxmp.data.tokenizers.messages import Chat
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.models.text_format import Pair
from jaxmp.tasks.dpo.data import Preference
from jaxmp.tasks.dpo.options import LENGTH, DPOOptions
from jaxmp.tasks.pairs import PairLayout
from jaxmp.tasks.reading import need_tokenizer
from jaxmp.tasks.seq2seq.chats import chat_pairs, keep_end
from jaxmp.tasks.seq2seq.encoding import EncodedRecord, Encoder
from jaxmp.tasks.seq2seq.examples import Pairs
from jaxmp.tasks.seq2seq.layouts import Record, naming, with_context
from jaxmp.tasks.seq2seq.omissions import Omissions
from jaxmp.tasks.seq2seq.options import Seq2SeqOptions


class AnswerEncoder:
    """Encodes each answer after its prompt, which is truncated alike for both."""

    def __init__(self, options: DPOOptions, model: Model, preferences: Sequence[Preference]) -> None:
        if not model.generates:
            raise JaxmpError(f"This {type(model).__name__} cannot generate. dpo takes GLM, T5 or a causal model.")
        self._model = model
        self._tokenizer = need_tokenizer(model)
        self._omissions = Omissions(self._tokenizer)
        records = [record for preference in preferences for record in (preference.chosen, preference.rejected)]
        # If any is a conversation, all become one, so that they share one format.
        with_chat = next((record for record in records if record.chat or record.context), None)
        if with_chat is not None and options.chat is False:
            raise JaxmpError(f"{with_chat.where} is a conversation, so --no-chat does not apply. Leave it out.")
        self.as_chat = with_chat is not None or bool(options.chat)
        if self.as_chat and not model.text_format.chats:
            raise JaxmpError(f"{type(model).__name__} has no chat format. Give it prompts and answers as plain texts.")
        self.records = [with_context(record) if self.as_chat and not record.chat else record for record in records]

        target_length = options.target_length or min(LENGTH, (model.position_limit or 2 * LENGTH) // 2)
        # A prompt keeps its end, where the answer follows.
        of_texts = Seq2SeqOptions(
            source_length=options.source_length, target_length=target_length, truncate="start", chat=False
        )
        self._of_texts = Encoder(of_texts, model)
        self.lengths = self._of_texts.lengths

    @fixed_date()
    def encode(self) -> list[EncodedRecord]:
        if self.as_chat:
            return [self._encode_chat(record) for record in self.records]
        return self._of_texts.encode(self.records)

    def _encode_chat(self, record: Record) -> EncodedRecord:
        assert record.chat is not None
        with naming(record.where):
            pairs = chat_pairs(self._tokenizer, record.chat, self._model.config.eos_token_id)
            self._omissions.check(record.chat, record.where)
            if len(pairs) != 1:
                raise JaxmpError(
                    "An answer must be one run of tokens to train on, but this one has none, or has several turns "
                    "that the chat template writes anew. Give each answer as one turn of the assistant."
                )
        pair = _to_the_end(self._tokenizer, record.chat, pairs[0])
        source, target, _ = self.lengths
        context = keep_end(pair.context, source)
        kept = Pair(context, pair.answer[:target], learned=pair.learned and pair.learned[:target])
        return EncodedRecord([kept], Pair(context, []), len(pair.context) > source, len(pair.answer) > target)


def _to_the_end(tokenizer: Tokenizer, chat: Chat, pair: Pair) -> Pair:
    """As in TRL, an answer includes what the template writes after its end token, such as a newline."""
    template = tokenizer.chat_format()
    chat = tokenizer.in_own_roles(chat)
    if not isinstance(template, ChatTemplate) or template.marks_answers(chat):
        return pair
    whole = tokenizer.encode_spelled(template.render(chat, add_generation_prompt=False).text, tokenizer.named)
    known = [*pair.context, *pair.answer]
    rest = whole[len(known) :] if whole[: len(known)] == known else []
    return replace(pair, answer=[*pair.answer, *rest], learned=pair.learned and [*pair.learned, *[True] * len(rest)])


class Preferences(Examples):
    """A batch's arrays are [examples, 2, ...]: the row of the chosen answer, and then that of the rejected one."""

    packs = True

    def __init__(
        self, model: Model, preferences: Sequence[Preference], encoder: AnswerEncoder, encoded: list[EncodedRecord]
    ) -> None:
        self.preferences = preferences
        self.answers = Pairs(model, encoder.records, encoded, encoder.lengths, mask_padding=True)
        self.prompt_format = "chat" if encoder.as_chat else "verbatim"

    @property
    def layout(self) -> PairLayout:
        return self.answers.trained

    @property
    def indistinct(self) -> int:
        """The examples whose two answers have the same tokens, and so teach nothing."""
        pairs = self.layout.pairs[: 2 * len(self)]
        return sum(list(one.answer) == list(other.answer) for one, other in zip(pairs[::2], pairs[1::2], strict=True))

    def __len__(self) -> int:
        return len(self.preferences)

    def first(self, count: int) -> "Preferences":
        part = copy.copy(self)
        part.preferences = self.preferences[:count]
        part.answers = self.answers.first(2 * count)
        return part

    def batch(self, indices: np.ndarray, rows: np.ndarray, draw: Draw) -> Arrays:
        arrays = self.layout.training(_both(indices), _both(rows))
        return {name: x.reshape(len(rows), 2, *x.shape[1:]) for name, x in arrays.items()}

    def extents(self, indices: np.ndarray) -> list[Extent]:
        extents = self.layout.extents(_both(indices))
        return [extent._replace(lengths=extent.lengths.reshape(-1, 2)) for extent in extents]

    def with_widths(self, widths: Sequence[int]) -> "Preferences":
        examples = copy.copy(self)
        examples.answers = self.answers.with_widths(widths)
        return examples

    def fingerprint(self) -> str:
        return digest(self.answers.fingerprint(), self.answers.further_facts())


def _both(examples: np.ndarray) -> list[int]:
    return (2 * examples[:, None] + np.arange(2)).ravel().tolist()
