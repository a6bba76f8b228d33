"""Turning the records of the seq2seq task into ids, in a model's text format."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tqdm import tqdm

from jaxmp.data.template import Encoded, Keep
from jaxmp.data.tokenising import plain_ids
from jaxmp.data.tokenizers.base import ending_with
from jaxmp.data.tokenizers.chat_template import fixed_date
from jaxmp.data.tokenizers.messages import Chat
from jaxmp.errors import JaxmpError, warn
from jaxmp.models.base import Model
from jaxmp.models.text_format import Pair, Prompt
from jaxmp.tasks.reading import need_tokenizer
from jaxmp.tasks.seq2seq.chats import chat_pairs, keep_end, shortened
from jaxmp.tasks.seq2seq.layouts import Record, naming, with_context
from jaxmp.tasks.seq2seq.omissions import Omissions
from jaxmp.tasks.seq2seq.options import SOURCE_LENGTH, TARGET_LENGTH, Seq2SeqOptions
from jaxmp.types import Json

# How a source reaches the model: as a user's turn, inside the prompt, or exactly as it stands. Checkpoints store it.
PromptFormat = Literal["chat", "prompt", "verbatim"]

_TO_ASCII = str.maketrans({"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2013": "-"})
_RECORDS_AT_ONCE = 1024
_NO_LIMIT = 2**31
_LONGEST_TOKEN = 64  # characters


@dataclass(frozen=True)
class EncodedRecord:
    pairs: list[Pair]  # to train on. A conversation may make one for each answer.
    prompt: Pair  # to generate from, with an empty answer
    source_truncated: bool
    target_truncated: bool

    def to_json(self) -> Json:
        return vars(self) | {"pairs": [vars(pair) for pair in self.pairs], "prompt": vars(self.prompt)}

    @classmethod
    def from_json(cls, fields: Json) -> "EncodedRecord":
        pairs = [Pair(**pair) for pair in fields["pairs"]]
        return cls(pairs, Pair(**fields["prompt"]), fields["source_truncated"], fields["target_truncated"])


class Lengths(NamedTuple):
    """The most tokens of each text."""

    source: int
    target: int
    generated: int


class Encoder:
    """Encodes records for one model."""

    def __init__(self, options: Seq2SeqOptions, model: Model) -> None:
        self._options = options
        self._model = model
        self._tokenizer = need_tokenizer(model)
        self._format = model.text_format
        if not model.generates or not model.config.eos_token_id:
            lack = "has no end token. Give one with --config eos_token_id=N" if model.generates else "cannot generate"
            raise JaxmpError(f"This {type(model).__name__} {lack}. seq2seq takes GLM, T5 or a causal model.")
        self.lengths = _lengths(options, model)

        chats_by_default = self._format.chats and self._tokenizer.specials.chats_by_default
        self._as_chat = chats_by_default if options.chat is None else options.chat
        self._omissions = Omissions(self._tokenizer)

    def with_contexts(self, records: Sequence[Record]) -> Sequence[Record]:
        """If any pair has a system prompt or a history, all become conversations, so that they share one format."""
        first = next((record for record in records if record.context), None)
        if first is None:
            return records
        obstacle = self._why_no_chat()
        if obstacle is None:
            return [record if record.chat else with_context(record) for record in records]
        problem = f"{first.where} has {first.context[0]!r}, which only a chat has a place for. {obstacle}"
        if first.recognised:
            raise JaxmpError(f"{problem} To leave it out, name the fields with --source-field and --target-field.")
        warn(f"{problem} So it is left out.")
        return records

    def format_of(self, record: Record) -> PromptFormat:
        if record.chat is not None:
            return "chat"
        is_verbatim = record.verbatim and not self._options.prompt
        if self._as_chat and not (is_verbatim and self._is_rendered(record.values["source"])):
            return "chat"
        return "verbatim" if is_verbatim else "prompt"

    @fixed_date()
    def encode(self, records: Sequence[Record]) -> list[EncodedRecord]:
        encoded = []
        with tqdm(total=len(records), desc="Tokenising", delay=2, disable=None, leave=False) as progress:
            for start in range(0, len(records), _RECORDS_AT_ONCE):
                batch = records[start : start + _RECORDS_AT_ONCE]
                encoded += self._encode_batch(batch)
                progress.update(len(batch))
        return encoded

    def _encode_batch(self, records: Sequence[Record]) -> list[EncodedRecord]:
        encoded = []
        for prompt_format, run in itertools.groupby(records, lambda r: None if r.chat else self.format_of(r)):
            if prompt_format is None:
                encoded += [self._encode_conversation(record) for record in run]
            else:
                encoded += self._encode_pairs(list(run), prompt_format)
        return encoded

    def _encode_pairs(self, records: Sequence[Record], prompt_format: PromptFormat) -> list[EncodedRecord]:
        """Records that are a source and a target."""
        tokenizer = self._tokenizer
        default = self._format.default_prompt if prompt_format == "prompt" else "{source}"
        prompt = self._format.generation_prompt(tokenizer, self._options.prompt or default)
        if prompt_format != "verbatim":
            records = [_stripped(record) if record.verbatim else record for record in records]
        rows = [{name: self._cleaned(text) for name, text in record.values.items()} for record in records]
        texts = [prompt.template.fill(row) for row in rows]
        targets = [self._cleaned(record.target) for record in records]
        if prompt_format == "chat":
            frame = len(tokenizer.encode_chat([{"role": "user", "content": ""}]))
        else:
            frame = prompt.special_tokens
        sources = prompt.template.encode(tokenizer, rows, self.lengths.source - frame, self._keep(prompt))

        encoded = []
        if prompt_format == "chat":
            for record, source, text, target in zip(records, sources, texts, targets, strict=True):
                with naming(record.where):
                    question = tokenizer.decode(source.ids) if source.truncated else text
                    encoded.append(self._as_turns(prompt, source, question, target))
            return encoded
        encode_answers = self._format.encode_completions if prompt_format == "verbatim" else self._format.encode_targets
        for record, source, answer in zip(records, sources, encode_answers(tokenizer, texts, targets), strict=True):
            with naming(record.where):
                ended = ending_with(self._model.config.eos_token_id[:1], answer)
                encoded.append(self._one_pair(prompt, source, Pair(prompt.context(source.ids), ended)))
        return encoded

    def _keep(self, prompt: Prompt) -> Keep:
        if self._options.truncate is None:
            return prompt.keep
        return "end" if self._options.truncate == "start" else "start"

    def _is_rendered(self, text: str) -> bool:
        """Whether a chat template has been applied to `text` already, so that it starts with a special token."""
        first = plain_ids(self._tokenizer, text[:_LONGEST_TOKEN])[:1]
        return bool(first) and first[0] in self._tokenizer.specials.control

    def _as_turns(self, prompt: Prompt, source: Encoded, question: str, target: str) -> EncodedRecord:
        asked = [{"role": "user", "content": question}]
        chat = Chat([*asked, {"role": "assistant", "content": target}])
        pairs = chat_pairs(self._tokenizer, chat, self._model.config.eos_token_id)
        generation_prompt = Pair(keep_end(self._tokenizer.encode_chat(asked), self.lengths.source), [])
        if not pairs:
            return EncodedRecord([], generation_prompt, source.truncated, target_truncated=False)
        pair = dataclasses.replace(pairs[0], context=keep_end(pairs[0].context, self.lengths.source))
        return dataclasses.replace(self._one_pair(prompt, source, pair), prompt=generation_prompt)

    def _one_pair(self, prompt: Prompt, source: Encoded, pair: Pair) -> EncodedRecord:
        mask_index = prompt.mask_index(self._tokenizer, pair.context)
        longest = self.lengths.target
        learned = None if pair.learned is None or all(pair.learned) else pair.learned[:longest]
        return EncodedRecord(
            pairs=[Pair(pair.context, pair.answer[:longest], mask_index, learned)],
            prompt=Pair(pair.context, [], mask_index),
            source_truncated=source.truncated,
            target_truncated=len(pair.answer) > longest,
        )

    def _why_no_chat(self) -> str | None:
        options = self._options
        if not self._format.chats:
            return f"{type(self._model).__name__} has no chat format. Give it sources and targets."
        if options.prompt or options.truncate or options.ascii_quotes or options.chat is False:
            return "--prompt, --truncate, --ascii-quotes and --no-chat do not apply to a chat. Leave them out."
        if self._tokenizer.specials.chat is None:
            return "This tokenizer has no chat template. Give one with --chat-template FILE."
        return None

    def _encode_conversation(self, record: Record) -> EncodedRecord:
        chat = record.chat
        assert chat is not None
        with naming(record.where):
            if obstacle := self._why_no_chat():
                raise JaxmpError(obstacle)
            whole = chat_pairs(self._tokenizer, chat, self._model.config.eos_token_id)
            self._omissions.check(chat, record.where)
            last_question = self._tokenizer.encode_chat(chat.messages[:-1], **chat.variables)
        pairs = [shortened(pair, self.lengths.source + self.lengths.target) for pair in whole]
        return EncodedRecord(
            pairs=pairs,
            prompt=Pair(keep_end(last_question, self.lengths.source), []),
            source_truncated=any(
                len(kept.context) < len(pair.context) for kept, pair in zip(pairs, whole, strict=True)
            ),
            target_truncated=any(len(kept.answer) < len(pair.answer) for kept, pair in zip(pairs, whole, strict=True)),
        )

    def _cleaned(self, text: str) -> str:
        return text.translate(_TO_ASCII) if self._options.ascii_quotes else text


def _stripped(record: Record) -> Record:
    values = {name: text.strip() for name, text in record.values.items()}
    return dataclasses.replace(record, values=values, target=record.target.strip())


def _lengths(options: Seq2SeqOptions, model: Model) -> Lengths:
    """The user's lengths, or else the defaults as far as the model's positions allow."""
    limit = model.position_limit or _NO_LIMIT
    own_positions = model.text_format.answers_in_blank  # a blank counts its positions apart from its context, from 1
    target = options.target_length or min(TARGET_LENGTH, limit - 1 if own_positions else limit // 4)
    generated = options.max_new_tokens or target
    answer = max(target, generated)
    room_for_source = limit - 1 if own_positions else limit - answer
    source = options.source_length or max(min(SOURCE_LENGTH, room_for_source), 1)

    positions = max(source, answer + 1) if own_positions else source + answer
    if positions > limit:
        raise JaxmpError(
            f"A source of {source} tokens and a target of {answer} need more than the model's {limit} "
            "positions. Lower --source-length, --target-length or --max-new-tokens."
        )
    if options.min_new_tokens > generated:
        raise JaxmpError(
            f"min_new_tokens is {options.min_new_tokens}, but at most {generated} are generated. "
            "Raise --max-new-tokens."
        )
    return Lengths(source, target, generated)
