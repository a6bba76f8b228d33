"""The texts in a corpus's files. They are checked before the model is loaded, and tokenised after."""

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from jaxmp.data.examples import digest
from jaxmp.data.records import LONGEST_PIECE, RECORD_KINDS, kind_of, read_pieces, read_records, text_field
from jaxmp.data.tokenising import in_batches

_MOST_OF_FREE_SPACE = 0.25  # the temporary folder is shared, and may be in memory


def read_texts(path: Path, field: str) -> Iterator[str]:
    """The `field` of each record, or else each line, with a long one in pieces."""
    if kind_of(path) in RECORD_KINDS:
        return (text_field(record, field, where, "--text-field") for where, record in read_records(path))
    return (piece for _, piece in read_pieces(path, LONGEST_PIECE))


class CheckedTexts:
    """Keeps the texts of checked files in a temporary file, so that each file is unpacked and parsed only once."""

    def __init__(self) -> None:
        self._offsets: dict[str, list[int]] = {}  # of each kept file's batches of texts

    def check(self, path: Path, field: str) -> None:
        """Raise on the file's first fault. Its texts are kept if there is room for them."""
        key = _state_of(path, field)
        if key in self._offsets:
            return
        room = shutil.disk_usage(tempfile.gettempdir()).free * _MOST_OF_FREE_SPACE
        start = self._spool.seek(0, os.SEEK_END)
        offsets = []
        texts = read_texts(path, field)
        for batch in in_batches(texts, len):
            offsets.append(self._spool.tell())
            pickle.dump(batch, self._spool)
            if self._spool.tell() > room:
                self._spool.truncate(start)
                for _ in texts:  # the rest is checked all the same
                    pass
                return
        self._offsets[key] = offsets

    def read(self, path: Path, field: str) -> Iterator[str]:
        """As `read_texts`. A file that was not kept, or that has changed since, is read again."""
        offsets = self._offsets.get(_state_of(path, field))
        if offsets is None:
            yield from read_texts(path, field)
            return
        for offset in offsets:
            self._spool.seek(offset)
            yield from pickle.load(self._spool)

    def forget(self, paths: Iterable[Path], field: str) -> None:
        """Drop these files' texts. The disk space is freed with the last ones."""
        if not self._offsets:
            return
        for path in paths:
            self._offsets.pop(_state_of(path, field), None)
        if not self._offsets:
            self._spool.truncate(0)

    @cached_property
    def _spool(self) -> BinaryIO:
        """It has no name, so no other program can change it, and a killed job leaves nothing behind."""
        spool = tempfile.TemporaryFile(prefix="jaxmp-")  # noqa: SIM115
        weakref.finalize(self, spool.close)
        return spool


def _state_of(path: Path, field: str) -> str:
    """Changes when the file does."""
    stat = path.stat()
    return digest(str(path), field, stat.st_size, stat.st_mtime_ns)
