"""The tokenizer that users hold."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxmp.data.tokenizers.messages import Chat, Messages, check_messages
from jaxmp.data.tokenizers.vocabularies import SpacedOnce, Span, Vocabulary
from jaxmp.errors import JaxmpError

ChatFormat = Callable[["Tokenizer", Chat], list[int]]  # gives the ids up to the assistant's next turn


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The choices that a tokenizer's files do not record. Checkpoints store these, so the names are permanent."""

    family: str = "plain"
    task_mask: bool | None = None
    fix_command_token: bool = False
    new_tokens: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Specials:
    """A model family's special tokens, and how it uses them."""

    spelled: Mapping[str, int] = field(default_factory=dict)  # `encode` finds these in text
    reserved: Mapping[str, int] = field(default_factory=dict)  # `encode` reads their spellings as ordinary text
    control: frozenset[int] = frozenset()  # what `skip_special_tokens` drops
    tight: frozenset[str] = frozenset()  # spellings that swallow the white space before them
    tight_after: frozenset[str] = frozenset()  # and after them
    whole_words: frozenset[str] = frozenset()  # spellings that are not found inside a word
    tidy: bool = False  # whether `decode` drops the space before punctuation
    prefix: Sequence[int] = ()  # what `encode` puts before a text
    suffix: Sequence[int] = ()  # and after it
    stop: Sequence[int] = ()  # these end a generated text
    banned: Sequence[int] = ()  # these are never generated
    # The ids of "pad", "bos" and "eos", and for blank infilling of "cls", "sop", "mask", "smask" and "gmask".
    roles: Mapping[str, int | None] = field(default_factory=dict)
    chat: "ChatFormat | None" = None
    rewrite_chat: Callable[[Chat], Chat] | None = None  # for a format with roles of its own
    corrected: bool = False  # whether release 0.1.0, which ignored some of the config, may have given other ids
    chats_by_default: bool = False  # Meta's files do not tell a base model from a chat model


@dataclass(frozen=True, eq=False, repr=False)
class Tokenizer:
    """Text to ids and back. Get one from `jaxmp.load_tokenizer`; `len()` is its number of ids."""

    files: Mapping[str, bytes]
    settings: Settings
    vocabulary: Vocabulary
    specials: Specials

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, inside whatever tokens the model's own tokenizer puts around a text.

        A text that spells the BOS token itself, as a rendered chat template does, does not get a second.
        """
        if not isinstance(text, str):
            raise JaxmpError(f"encode takes one string, not {type(text).__name__}. Call it once per text.")
        ids = self.encode_spelled(text, self.specials.spelled)
        return framed(ids, self.specials.prefix, self.specials.suffix) if add_special_tokens else ids

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`, without the tokens that `encode` puts around it."""
        array = np.asarray(ids if hasattr(ids, "shape") else list(ids))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise JaxmpError(f"decode takes one row of integer ids, not {array.dtype} of the shape {array.shape}.")
        row = self._without_prefix_and_suffix(array.tolist())
        for index in row:
            if self.id_to_token(index) is None:
                raise JaxmpError(
                    f"The tokenizer has no id {index}: its ids are below {len(self)}. Leave out padding rows "
                    "and ignored labels, or load the tokenizer that belongs to the model."
                )
        if skip_special_tokens:
            row = [index for index in row if index not in self.specials.control]
        text = self.spell(row)
        return _tidied(text) if self.specials.tidy else text

    def spell(self, row: Sequence[int]) -> str:
        """The text of every one of these ids."""
        pieces: list[str] = []
        for is_special, run in itertools.groupby(row, lambda index: index in self._spellings):
            if is_special:
                pieces += [self._spellings[index] for index in run]
            else:
                pieces.append(self.vocabulary.decode(list(run)))
        return "".join(pieces)

    def encode_chat(self, messages: Messages, **variables: object) -> list[int]:
        """The ids of a conversation, `[{"role": ..., "content": ...}, ...]`, up to the assistant's next turn.

        Keywords go to the chat template, as in transformers: `tools`, `documents`, or any of its own.
        """
        chat_format = self.chat_format()
        check_messages(messages)
        return chat_format(self, self.in_own_roles(Chat(messages, variables)))

    def in_own_roles(self, chat: Chat) -> Chat:
        """`chat` as the model's chat format takes it."""
        return chat if self.specials.rewrite_chat is None else self.specials.rewrite_chat(chat)

    def chat_format(self) -> ChatFormat:
        if self.specials.chat is None:
            raise JaxmpError(
                "This tokenizer has no chat template. Use a chat model, give a template with --chat-template FILE "
                "(in Python, load_tokenizer's chat_template=), or give a plain prompt."
            )
        return self.specials.chat

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """This tokenizer with `tokens` as its next ids. The model then needs `jaxmp.resize_embeddings`."""
        if isinstance(tokens, str) or not all(isinstance(token, str) and token for token in tokens):
            raise JaxmpError(f'with_tokens takes a list of strings, such as ["[PAD]"], not {tokens!r}.')
        new = [token for token in dict.fromkeys(tokens) if self.token_to_id(token) is None]
        added = {token: index for index, token in enumerate(new, len(self))}
        return dataclasses.replace(
            self,
            settings=dataclasses.replace(self.settings, new_tokens=(*self.settings.new_tokens, *new)),
            specials=dataclasses.replace(self.specials, spelled={**self.specials.spelled, **added}),
        )

    def token_to_id(self, token: str) -> int | None:
        """The id of `token`, or None if it is not one token."""
        return self.named[token] if token in self.named else self.vocabulary.find(token)

    def id_to_token(self, index: int) -> str | None:
        """The token of the id `index`, or None if there is no such id."""
        return self._spellings[index] if index in self._spellings else self.vocabulary.token(index)

    def __len__(self) -> int:
        """One more than the highest id."""
        return max(self.vocabulary.size, max(self._spellings, default=-1) + 1)

    def __repr__(self) -> str:
        return f"Tokenizer({self.settings.family}, {len(self)} ids, from {', '.join(self.files)})"

    # Tokenizers compare by content, so that two loads of a model share their compiled programs.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def fingerprint(self) -> str:
        """It names caches of ids, so those of release 0.1.0 are not reused where that gave other ids."""
        identity = (*self._identity, "corrected") if self.specials.corrected else self._identity
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def encode_spelled(self, text: str, spelled: Mapping[str, int]) -> list[int]:
        """The ids of `text`, split at the `spelled` tokens. The text between two of them is encoded on its own."""
        ids: list[int] = []
        for start, piece, index in self._split(text, spelled):
            ids += self._vocabulary_at(start).encode(piece) if index is None else [index]
        return ids

    def token_spans(self, text: str) -> list[Span]:
        """Where in `text` each id of `encode_spelled(text, self.named)` comes from."""
        spans: list[Span] = []
        for start, piece, index in self._split(text, self.named):
            own = self._vocabulary_at(start).spans(piece) if index is None else [(0, len(piece))]
            spans += [(start + first, start + last) for first, last in own]
        return spans

    def _vocabulary_at(self, start: int) -> Vocabulary:
        vocabulary = self.vocabulary
        return vocabulary.bare if start and isinstance(vocabulary, SpacedOnce) else vocabulary

    def _split(self, text: str, spelled: Mapping[str, int]) -> Iterator[tuple[int, str, int | None]]:
        """Each piece's start and text, and its id if it is one of the `spelled` tokens."""
        if broken := re.search("[\ud800-\udfff]", text):
            raise JaxmpError(f"The text is not valid Unicode at index {broken.start()}. Decode it as UTF-8.")
        longest_first = sorted(spelled, key=len, reverse=True)
        pattern = "|".join(map(self._pattern_of, longest_first))
        pieces = re.split(f"({pattern})", text) if pattern else [text]  # text, token, text, ..., text
        start = 0
        previous = ""
        for before, token in itertools.zip_longest(pieces[::2], pieces[1::2], fillvalue=""):
            kept = before.lstrip() if previous in self.specials.tight_after else before
            skipped = len(before) - len(kept)
            if token in self.specials.tight:
                kept = kept.rstrip()
            if kept:
                yield start + skipped, kept, None
            start += len(before)
            if token:
                yield start, token, spelled[token]
            start += len(token)
            previous = token

    def _pattern_of(self, token: str) -> str:
        return rf"(?<!\w){re.escape(token)}(?!\w)" if token in self.specials.whole_words else re.escape(token)

    def allowed_ids(self, rows: int) -> np.ndarray:
        """A mask over an embedding table of `rows` rows: the ids that generation may choose."""
        allowed = np.zeros(rows, bool)
        allowed[: len(self._allowed)] = self._allowed[:rows]
        return allowed

    def _without_prefix_and_suffix(self, row: list[int]) -> list[int]:
        prefix = list(self.specials.prefix)
        suffix = list(self.specials.suffix)
        if prefix and row[: len(prefix)] == prefix:
            row = row[len(prefix) :]
        if suffix and row[-len(suffix) :] == suffix:
            row = row[: -len(suffix)]
        return row

    @cached_property
    def named(self) -> dict[str, int]:
        """Every token that the family or the user added, by its spelling."""
        return {**self.specials.reserved, **self.specials.spelled}

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {index: token for token, index in self.named.items()}

    @cached_property
    def _allowed(self) -> np.ndarray:
        allowed = np.array([self.id_to_token(index) is not None for index in range(len(self))])
        allowed[list(self.specials.banned)] = False
        return allowed

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        digests = [(name, hashlib.sha256(data).digest()) for name, data in sorted(self.files.items())]
        return self.settings, *digests


def _tidied(text: str) -> str:
    """As transformers' `clean_up_tokenization_spaces`."""
    text = re.sub(" (?=[.?!,])", "", text).replace(" ' ", "'")
    return re.sub(" (?=n't|'m|'s|'ve|'re)", "", text)


def framed(ids: Sequence[int], before: Sequence[int], after: Sequence[int]) -> list[int]:
    """`ids` between special tokens. BERT and GLM, which also close a text, always get their [CLS], as upstream."""
    return [*before, *ids, *after] if after else starting_with(before, ids)


def starting_with(prefix: Sequence[int], ids: Sequence[int]) -> list[int]:
    """`ids` after `prefix`, unless they start with it already."""
    return list(ids) if list(ids[: len(prefix)]) == list(prefix) else [*prefix, *ids]


def ending_with(suffix: Sequence[int], ids: Sequence[int]) -> list[int]:
    """`ids` before `suffix`, unless they end with it already."""
    return list(ids) if list(ids[-len(suffix) :]) == list(suffix) else [*ids, *suffix]
