"""The vocabulary file formats, behind one interface. They know nothing of a model's special tokens."""

import base64
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jaxmp.data.files import decode_text, parse_json
from jaxmp.errors import JaxmpError

Span = tuple[int, int]  # the first character of a token in a text, and the one after its last

# How Llama 3 and GLM-4 cut text before merging bytes.
_TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


class Vocabulary(Protocol):
    """`token` and `find` go from an id to its token and back, and give None if there is no such entry."""

    size: int

    def encode(self, text: str) -> list[int]: ...

    def spans(self, text: str) -> list[Span]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def token(self, index: int) -> str | None: ...

    def find(self, token: str) -> int | None: ...


class SentencePiece:
    """A SentencePiece model whose ids start at `offset`."""

    def __init__(self, data: bytes, offset: int = 0) -> None:
        self.model = sentencepiece.SentencePieceProcessor(model_proto=data)
        self.offset = offset
        self.size = self.model.get_piece_size() + offset

    def encode(self, text: str) -> list[int]:
        return [index + self.offset for index in self.model.encode(text)]

    def spans(self, text: str) -> list[Span]:
        offsets = self.model.encode(text, return_type="offset_mapping")["offsets"]
        # Of a character that is spelt in bytes, only the last byte has a width.
        return [(start, max(stop, start + 1)) for start, stop in offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode([index - self.offset for index in ids])

    def token(self, index: int) -> str | None:
        return self.model.id_to_piece(index - self.offset) if self.offset <= index < self.size else None

    def find(self, token: str) -> int | None:
        index = self.model.piece_to_id(token)
        return index + self.offset if self.model.id_to_piece(index) == token else None


class SpacedOnce(SentencePiece):
    """SentencePiece as transformers uses it with `legacy` or `add_prefix_space` off.

    A text gets a leading space only with `prefix_space`, and then not if it has one, or follows a special token.
    """

    def __init__(self, data: bytes, *, prefix_space: bool) -> None:
        self.bare = SentencePiece(_without_dummy_prefix(data))
        super().__init__(data if prefix_space else self.bare.model.serialized_model_proto())

    def encode(self, text: str) -> list[int]:
        return self.bare.encode(text) if text.startswith(" ") else super().encode(text)

    def spans(self, text: str) -> list[Span]:
        return self.bare.spans(text) if text.startswith(" ") else super().spans(text)


class IceText(SentencePiece):
    """The SentencePiece model of GLM-130B and ChatGLM-6B.

    With `blanks`, as in ChatGLM-6B, tabs and runs of spaces have tokens of their own.
    """

    def __init__(self, data: bytes, offset: int, *, blanks: bool) -> None:
        super().__init__(data, offset)
        self.blanks = blanks
        if blanks and self.find("[MASK]") is None:
            super().__init__(_with_chatglm_pieces(data), offset)

    def encode(self, text: str) -> list[int]:
        if self.blanks:
            text = text.replace("\t", "<|tab|>")
            text = re.sub(" {2,80}", lambda spaces: f"<|blank_{len(spaces[0])}|>", text)
        return super().encode(text.replace("\n", "<n>"))

    def spans(self, text: str) -> list[Span]:
        raise JaxmpError("This tokenizer cannot follow a template's {% generation %} tags. Remove them.")

    def decode(self, ids: Sequence[int]) -> str:
        text = super().decode(ids).replace("<n>", "\n").replace("<|tab|>", "\t")
        return re.sub(r"<\|blank_(\d\d?)\|>", lambda run: " " * int(run[1]), text)


class Pipeline:
    """A tokenizer of the `tokenizers` library."""

    def __init__(self, model: tokenizers.Tokenizer) -> None:
        model.no_truncation()
        model.no_padding()
        self._model = model
        self.size = max(model.get_vocab().values()) + 1

    @property
    def model(self) -> tokenizers.Tokenizer:
        return self._model

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text, add_special_tokens=False).ids

    def spans(self, text: str) -> list[Span]:
        return self.model.encode(text, add_special_tokens=False).offsets

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids), skip_special_tokens=False)

    def token(self, index: int) -> str | None:
        return self.model.id_to_token(index) if 0 <= index < self.size else None

    def find(self, token: str) -> int | None:
        return self.model.token_to_id(token)

    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that its post-processor puts before and after a text."""
        probe = self.model.encode("a")
        text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if not text:
            return [], []
        return probe.ids[: text[0]], probe.ids[text[-1] + 1 :]

    def special_ids(self) -> set[int]:
        return {index for index, token in self.model.get_added_tokens_decoder().items() if token.special}


class Tiktoken(Pipeline):
    """A file of base64 tokens and their ranks. As a byte-level BPE it can be exported to the Hub's format too."""

    def __init__(self, data: bytes, name: str) -> None:
        spelling = _byte_spelling()
        self.ranks: dict[str, int] = {}
        for line in decode_text(data, name).split("\n"):
            if line.strip():
                encoded, rank = line.split()
                token = base64.b64decode(encoded, validate=True).decode("latin-1").translate(spelling)
                self.ranks[token] = int(rank)
        self.size = len(self.ranks)
        if sorted(self.ranks.values()) != list(range(self.size)):
            raise ValueError("its ranks do not count from 0 without a gap")
        self._tokens = sorted(self.ranks, key=self.ranks.__getitem__)

    def token(self, index: int) -> str | None:
        return self._tokens[index] if 0 <= index < self.size else None

    def find(self, token: str) -> int | None:
        return self.ranks.get(token)

    @cached_property
    def model(self) -> tokenizers.Tokenizer:
        """Built at first use, because finding the merges is slow."""
        # Any two tokens that spell a third may merge, and the rank of the result decides the order.
        ranks = self.ranks
        cuts = ((token[:cut], token[cut:]) for token in self._tokens for cut in range(1, len(token)))
        merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
        model = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
        split = pre_tokenizers.Split(tokenizers.Regex(_TIKTOKEN_PATTERN), "isolated")
        model.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        model.decoder = decoders.ByteLevel()
        return model


def is_tiktoken(data: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/=]+ \d+\s", data[:200]) is not None


def tokenizer_json(data: bytes, name: str) -> Pipeline:
    return Pipeline(tokenizers.Tokenizer.from_str(decode_text(data, name)))


def set_leading_space(vocabulary: Pipeline, scheme: str) -> None:
    """Set which pieces of a text get a leading space: "always", only the "first", or "never".

    transformers takes this from LLaMA's config, whatever its tokenizer.json says.
    """
    vocabulary.model.normalizer = normalizers.Sequence([])
    vocabulary.model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def word_piece(data: bytes, name: str, lower_case: bool | None) -> Pipeline:
    """BERT's vocab.txt. Without a setting, text is lower-cased unless the vocabulary has capitals."""
    words = [line.strip(" \t") for line in decode_text(data, name).rstrip(" \t\n").split("\n")]
    if "[UNK]" not in words:
        raise ValueError("a WordPiece vocabulary needs a line [UNK]")
    if lower_case is None:
        lower_case = not any(re.fullmatch("(##)?[A-Z][a-z]*", word) for word in words)
    vocabulary = {word: index for index, word in enumerate(words)}
    model = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    model.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    model.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    model.decoder = decoders.WordPiece()
    return Pipeline(model)


def byte_pairs(vocabulary: bytes, merges: bytes, prefix_space: bool) -> Pipeline:
    """GPT-2's and RoBERTa's vocab.json and merges.txt."""
    lines = decode_text(merges, "merges.txt").split("\n")
    rules = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    pairs = [(left, right) for left, right in rules]
    model = tokenizers.Tokenizer(models.BPE(parse_json(vocabulary, "vocab.json"), pairs))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(prefix_space)
    model.decoder = decoders.ByteLevel()
    return Pipeline(model)


def _without_dummy_prefix(data: bytes) -> bytes:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(data)
    model.normalizer_spec.add_dummy_prefix = False
    return model.SerializeToString()


def _with_chatglm_pieces(data: bytes) -> bytes:
    """The model with the pieces that ChatGLM-6B's first release added on loading. Later ones store them, in order."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(data)
    kinds = ModelProto.SentencePiece
    special = ["[MASK]", "[gMASK]", "[sMASK]", "<unused_0>", "<sop>", "<eop>", "<ENC>", "<dBLOCK>", "<|tab|>"]
    for piece in [*special, *(f"<|blank_{length}|>" for length in range(2, 81))]:
        model.pieces.add(piece=piece, type=kinds.USER_DEFINED)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kinds.BYTE)
    model.trainer_spec.byte_fallback = True
    return model.SerializeToString()


def _byte_spelling() -> dict[int, int]:
    """Byte-level BPE spells each unprintable byte as a character from 256 up."""
    unprintable = [*range(33), *range(127, 161), 173]
    return {byte: 256 + index for index, byte in enumerate(unprintable)}
