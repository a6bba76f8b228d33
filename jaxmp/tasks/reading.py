"""Doing the work of reading a split only once: files are parsed once a process, and tokenised once a run."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import xxhash

from jaxmp import __version__
from jaxmp.checkpoint.folder import disk_errors
from jaxmp.data.examples import digest
from jaxmp.data.files import replace_file
from jaxmp.data.splits import files_in_use
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError, warn
from jaxmp.models.base import Model
from jaxmp.sharding.hosts import Hosts
from jaxmp.types import Json


@dataclass(frozen=True)
class Reading:
    """What a task needs in order to read a split."""

    model: Model
    cache: Path | None  # the folder for tokenised data. A corpus needs one.
    hosts: Hosts  # the processes that share the cache

    def tell(self, message: str) -> None:
        if jax.process_index() == 0:
            logging.getLogger("jaxmp").warning(message)

    def tokenised(self, inputs: Json, tokenise: Callable[[], Json]) -> Json:
        """The result of `tokenise()`, which the first process runs for all, unless the cache already has it.

        The result must consist of what JSON can hold. `inputs` is all that it depends on, beside the model.
        """
        if self.cache is None:
            return tokenise()
        model = self.model
        settings = type(model.text_format).__name__, model.config.eos_token_id, model.position_limit
        path = self.cache / f"{digest(__version__, settings, need_tokenizer(model).fingerprint(), inputs)}.tokens"
        result = None

        def fill_cache() -> None:
            nonlocal result
            result = _read_cached(path)
            if result is None:
                result = tokenise()
                _write_cached(path, result)

        self.hosts.on_first(fill_cache)
        if result is None:
            result = _read_cached(path)
        return tokenise() if result is None else result


def _write_cached(path: Path, value: Json) -> None:
    """The file is a line with a checksum, and then JSON."""
    data = json.dumps(value, separators=(",", ":")).encode()
    with disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, _checksum(data) + b"\n" + data)


def _read_cached(path: Path) -> Json:
    """None if the file is missing or damaged."""
    if not path.exists():
        return None
    checksum, _, data = path.read_bytes().partition(b"\n")
    if checksum != _checksum(data):
        warn(f"The tokenised examples in {path.parent} fail their checksum, so they are made again.")
        return None
    return json.loads(data)


def _checksum(data: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(data).encode()


class ParsedFiles[T]:
    """Keeps what `parse(sources, split)` gave before the model was loaded, until the examples are made from it."""

    def __init__(self, parse: Callable[[list[Path], str], T]) -> None:
        self._parse = parse
        self._kept: dict[str, T] = {}

    def peek(self, sources: list[Path], split: str) -> T:
        """The parsed files, which are kept for the next call."""
        key = _state_of(sources, split)
        if key not in self._kept:
            self._kept[key] = self._parse(sources, split)
        return self._kept[key]

    def take(self, sources: list[Path], split: str) -> T:
        """The parsed files, which are not kept."""
        key = _state_of(sources, split)
        return self._kept.pop(key) if key in self._kept else self._parse(sources, split)


def _state_of(sources: list[Path], split: str) -> str:
    """Changes when one of the files does."""
    files = {str(path): path.stat() for path in files_in_use(sources, split) if path.is_file()}
    return digest(sources, split, {name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items()})


def need_tokenizer(model: Model) -> Tokenizer:
    if getattr(model, "tokenizer", None) is None:
        raise JaxmpError("The model has no tokenizer, so it cannot read text. Give one with --tokenizer PATH.")
    return model.tokenizer
