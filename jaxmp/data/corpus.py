"""A corpus of any size as one run of tokens on the disk. Text is tokenised once, into a cache."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from jaxmp.data.examples import digest
from jaxmp.data.files import replace_file
from jaxmp.data.indexed import Indexed, indexed_prefix, read_indexed, write_indexed
from jaxmp.data.records import LONGEST_PIECE, RECORD_KINDS, kind_of
from jaxmp.data.splits import data_files
from jaxmp.data.texts import CheckedTexts
from jaxmp.data.tokenising import encode_texts, in_batches, plain_ids
from jaxmp.data.tokenizers.base import Tokenizer, ending_with, starting_with
from jaxmp.data.unknowns import Unknowns
from jaxmp.errors import JaxmpError, some, unknown, warn
from jaxmp.paths import local_path
from jaxmp.sharding.hosts import Hosts

DOCUMENTS = ("file", "paragraph", "line")
CORPUS_KINDS = (".txt", ".text", *RECORD_KINDS, ".idx")
# A fingerprint hashes this many blocks of so many tokens, spread over the corpus. A smaller corpus is hashed whole.
_HASHED_BLOCKS = 256
_BLOCK = 2**16
_BREAK_SEARCH = 1000  # the characters at the end of a piece in which a place to cut it is looked for


@dataclass(frozen=True, kw_only=True)
class Framing:
    """How text becomes documents of ids."""

    tokenizer: Tokenizer | None
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    documents: str = "file"  # what a document is in a plain text file
    field: str = "text"  # where it is in a record


class _Piece(NamedTuple):
    """A document, or a part of one that is too long to tokenise at once."""

    text: str
    ends_document: bool


class Corpus:
    """Several indexed files, read as one. `starts` holds each document's first token, and then the length."""

    def __init__(self, parts: list[Indexed]) -> None:
        self._parts = parts
        self._edges = np.cumsum([0, *(part.starts[-1] for part in parts)])  # each part's first token, and the length
        starts = [part.starts[:-1] + edge for part, edge in zip(parts, self._edges[:-1], strict=True)]
        self.starts = np.concatenate([*starts, self._edges[-1:]])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        found = []
        for part, (part_start, part_stop) in zip(self._parts, itertools.pairwise(self._edges.tolist()), strict=True):
            first = max(start, part_start)
            last = min(stop, part_stop)
            if first < last:
                found.append(part.read(first - part_start, last - part_start))
        return np.concatenate(found).astype(np.int64)

    def documents_of(self, start: int, stop: int) -> np.ndarray:
        """The number of the document of each of these tokens."""
        return np.searchsorted(self.starts, np.arange(start, stop), side="right") - 1

    def fingerprint(self) -> str:
        step = max(len(self) // _HASHED_BLOCKS, _BLOCK)
        return digest(self.starts, *(digest(self.read(at, at + _BLOCK)) for at in range(0, len(self), step)))


def open_corpus(
    sources: Sequence[str | Path], framing: Framing, cache: Path, hosts: Hosts, checked: CheckedTexts | None = None
) -> Corpus:
    """The files and folders `sources`, in order. The first of `hosts` tokenises, so all must see `cache`."""
    if framing.documents not in DOCUMENTS:
        raise unknown("kind of document", framing.documents, DOCUMENTS)
    texts = checked or CheckedTexts()
    prefixes = hosts.on_first(lambda: [str(prefix) for prefix in _prefixes(sources, framing, cache, texts)])
    corpus = Corpus([read_indexed(Path(prefix)) for prefix in prefixes])
    if len(corpus) < 2:
        raise JaxmpError(f"{some(sources)} holds no text. Give a file with some.")
    return corpus


def check_corpus(sources: Sequence[str | Path], field: str, checked: CheckedTexts) -> None:
    """Read the files through, which takes far less time than tokenising them. `checked` keeps their texts."""
    for path in _files(sources):
        if prefix := indexed_prefix(path):
            read_indexed(prefix)
        else:
            checked.check(path, field)


def _files(sources: Sequence[str | Path]) -> list[Path]:
    files = []
    for source in sources:
        path = local_path(source)
        files += [path] if indexed_prefix(path) else _in_one_form(path)
    return files


def _in_one_form(source: Path) -> list[Path]:
    """Megatron's files usually lie beside the text that they were made from."""
    files = data_files(source, CORPUS_KINDS)
    if len({kind_of(path) == ".idx" for path in files}) > 1:
        raise JaxmpError(f"{source} holds both text and .idx files, which may be the same corpus. Name those to read.")
    return files


def _prefixes(sources: Sequence[str | Path], framing: Framing, cache: Path, checked: CheckedTexts) -> Iterator[Path]:
    """The indexed files that make up the corpus. Text files that follow each other are tokenised into one."""
    for prefix, group in itertools.groupby(_files(sources), indexed_prefix):
        if prefix:
            yield prefix
            continue
        files = list(group)
        yield _tokenised(files, framing, cache, checked)
        checked.forget(files, framing.field)


def _tokenised(files: list[Path], framing: Framing, cache: Path, checked: CheckedTexts) -> Path:
    """The prefix of these files' tokens in the cache, where they are put if need be."""
    tokenizer = framing.tokenizer
    if tokenizer is None:
        raise JaxmpError(f"The model has no tokenizer, so it cannot read {files[0]}. Give one with --tokenizer PATH.")
    settings = framing.before, framing.after, framing.documents, framing.field, tokenizer.fingerprint()
    prefix = cache / digest(settings, [(kind_of(path), _file_hash(path)) for path in files])
    index = Path(f"{prefix}.idx")
    checksums = Path(f"{prefix}.sha256")
    if index.exists() and checksums.exists() and checksums.read_bytes() != _checksums_of(prefix):
        warn(f"The tokenised corpus in {cache} fails its checksum, so it is made again.")
        index.unlink()
    if index.exists():
        return prefix

    checksums.unlink(missing_ok=True)
    cache.mkdir(parents=True, exist_ok=True)
    pieces = (piece for path in files for piece in _pieces(path, tokenizer, framing, checked))
    try:
        write_indexed(prefix, _encoded(pieces, tokenizer, framing), len(tokenizer))
    except BaseException:
        Path(f"{prefix}.bin").unlink(missing_ok=True)
        raise
    replace_file(checksums, _checksums_of(prefix))
    return prefix


def _checksums_of(prefix: Path) -> bytes:
    """In the format of sha256sum."""
    files = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    return "".join(f"{_file_hash(path)}  {path.name}\n" for path in files if path.exists()).encode()


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _encoded(pieces: Iterator[_Piece], tokenizer: Tokenizer, framing: Framing) -> Iterator[tuple[list[int], bool]]:
    """The ids of each piece, and whether they end a document. Documents of only white space are left out."""
    in_document = False
    unknowns = Unknowns(tokenizer)
    with tqdm(desc="Tokenising", unit=" tokens", unit_scale=True, delay=2, disable=None) as progress:
        for batch in in_batches(pieces, lambda piece: len(piece.text)):
            for piece, ids in zip(batch, encode_texts(tokenizer, [piece.text for piece in batch]), strict=True):
                if not in_document and not piece.text.strip():
                    continue
                unknowns.add(ids, [piece.text])
                if not in_document:
                    ids = starting_with(framing.before, ids)
                if piece.ends_document:
                    ids = ending_with(framing.after, ids)
                yield ids, piece.ends_document
                in_document = not piece.ends_document
                progress.update(len(ids))
    unknowns.report("the corpus")


def _pieces(path: Path, tokenizer: Tokenizer, framing: Framing, checked: CheckedTexts) -> Iterator[_Piece]:
    texts = checked.read(path, framing.field)
    if kind_of(path) in RECORD_KINDS:
        return _record_pieces(texts, tokenizer)
    return _text_pieces(texts, tokenizer, framing.documents)


def _record_pieces(texts: Iterator[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    for text in texts:
        while len(text) > LONGEST_PIECE:  # a tokenizer takes a hundred times the memory of its text
            end, next_start = _last_break(text[:LONGEST_PIECE], tokenizer)
            yield _Piece(text[:end], ends_document=False)
            text = text[next_start:]
        yield _Piece(text, ends_document=True)


def _text_pieces(texts: Iterator[str], tokenizer: Tokenizer, documents: str) -> Iterator[_Piece]:
    lines: list[str] = []
    size = 0  # of the lines that were read since the last piece
    for line in texts:
        lines.append(line)
        size += len(line)
        if _ends_document(line, documents):
            yield _Piece("".join(lines).rstrip(), ends_document=True)
            lines = []
            size = 0
        elif size >= LONGEST_PIECE:
            text = "".join(lines)
            end, next_start = _last_break(text, tokenizer)
            yield _Piece(text[:end], ends_document=False)
            lines = [text[next_start:]]
            size = 0
    text = "".join(lines)
    yield _Piece(text if documents == "file" else text.rstrip(), ends_document=True)


def _ends_document(line: str, documents: str) -> bool:
    if not line.endswith("\n"):
        return False
    return documents == "line" or (documents == "paragraph" and not line.strip())


def _last_break(text: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """Where one piece ends and the next starts: at a late space, such that their ids join up as the whole's would."""
    offset = max(len(text) - _BREAK_SEARCH, 0)
    tail = text[offset:]
    whole = plain_ids(tokenizer, tail)
    spaces = [match.start() for match in re.finditer(r"(?<=\S) (?=\w)", tail)]
    for space in reversed(spaces):
        for next_start in (space, space + 1):  # SentencePiece puts a space of its own before a text
            if plain_ids(tokenizer, tail[:space]) + plain_ids(tokenizer, tail[next_start:]) == whole:
                return offset + space, offset + next_start
    return len(text), len(text)
