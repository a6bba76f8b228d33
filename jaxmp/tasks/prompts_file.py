"""A file of prompts, and the file of their answers, which a job that was killed continues."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxmp.checkpoint.folder import disk_errors
from jaxmp.data.conversations import read_question, read_turns
from jaxmp.data.files import json_bytes, read_json, replace_file
from jaxmp.data.records import read_records, text_field
from jaxmp.data.tokenizers.messages import Chat
from jaxmp.errors import JaxmpError, some
from jaxmp.tasks.predictions import with_results
from jaxmp.tasks.seq2seq.layouts import naming
from jaxmp.types import Json

_ANSWER = "text"


@dataclass(frozen=True)
class Entry:
    where: str  # its place in the file, for messages
    row: Mapping[str, Json]
    prompt: str | Chat


def read_entries(path: Path) -> list[Entry]:
    entries = [Entry(where, row, _prompt_of(where, row)) for where, row in read_records(path)]
    if not entries:
        raise JaxmpError(f'{path} has no prompts. Give it a line for each, such as {{"prompt": "Hello"}}.')
    return entries


def _prompt_of(where: str, row: Mapping[str, Json]) -> str | Chat:
    given = [name for name in ("prompt", "messages") if row.get(name) is not None]
    if not given:
        fields = some([name for name in row if row[name] is not None], 8) or "nothing"
        raise JaxmpError(f"{where} has neither 'prompt' nor 'messages', only {fields}. Rename its field.")
    if len(given) > 1:
        raise JaxmpError(f"{where} has both 'prompt' and 'messages'. Rename the one that is not to be answered.")
    if isinstance(row[given[0]], list):  # TRL keeps a conversation under "prompt" too
        with naming(where):
            return read_question(row, read_turns(row[given[0]]))
    if given[0] == "messages":
        raise JaxmpError(f'{where} has \'messages\' that are no list. Give [{{"role": "user", "content": "..."}}].')
    text = text_field(row, "prompt", where, "--input")
    if not text:
        raise JaxmpError(f"{where} has an empty 'prompt'. Give the model some text, or remove the line.")
    return text


class Answers:
    """The output, whose lines are written in the order of the entries, each as soon as all before it are.

    Until the last is written, a hidden file beside it holds the `settings` that decide the answers.
    """

    def __init__(self, path: Path, entries: Sequence[Entry], settings: Mapping[str, object]) -> None:
        self.path = path
        self.written = 0
        self._entries = entries
        self._settings = json.loads(json_bytes(settings))
        self._settings_path = path.with_name(f".{path.name}.unfinished")
        self._early: dict[int, str] = {}
        self._bytes = 0

    def resume(self) -> int:
        """Count the answers that the file has already. It is not changed."""
        if not self.path.exists():
            return 0
        if not self.path.is_file():
            raise JaxmpError(f"{self.path} is not a plain file, so a job could not resume from it. Name a file.")
        with self.path.open("rb") as file:
            for line in file:
                if not self._is_next(line):
                    if line.endswith(b"\n") or not self._may_start_next(line):
                        raise JaxmpError(
                            f"{self.path}, line {self.written + 1}, is not the answer to the input's prompt of that "
                            "number, so this is no earlier run's output. Choose another --output, or delete it."
                        )
                    break
                self.written += 1
                self._bytes += len(line)
        if self.written and self._settings_path.exists():
            self._check_settings(read_json(self._settings_path))
        return self.written

    def add(self, texts: Mapping[int, str]) -> None:
        """Take the answers to the entries with these indices."""
        self._early |= texts
        lines: list[bytes] = []
        while (index := self.written + len(lines)) in self._early:
            lines.append(self._line(index, self._early.pop(index)))
        if not lines:
            return
        with disk_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.written or not self._settings_path.exists():
                replace_file(self._settings_path, json_bytes(self._settings))
            with self.path.open("ab") as file:
                file.truncate(self._bytes)  # a kill may have left half a line
                self._bytes += file.write(b"".join(lines))
                file.flush()
                os.fsync(file.fileno())
        self.written += len(lines)
        if self.written == len(self._entries):
            self._settings_path.unlink()

    def _line(self, index: int, text: str) -> bytes:
        row = with_results(self._entries[index].row, {_ANSWER: text})
        return (json.dumps(row, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")

    def _is_next(self, line: bytes) -> bool:
        try:
            text = json.loads(line)[_ANSWER]
        except (ValueError, LookupError, TypeError):
            return False
        return self.written < len(self._entries) and line == self._line(self.written, text)

    def _may_start_next(self, part: bytes) -> bool:
        """Whether a last line without its newline may be ours. If not, cutting it off would lose someone's data."""
        if self.written == len(self._entries):
            return False
        start, _, _ = self._line(self.written, "\0").partition(rb"\u0000")
        return part.startswith(start) or start.startswith(part)

    def _check_settings(self, earlier: Mapping[str, Json]) -> None:
        for name, value in self._settings.items():
            if earlier.get(name) != value:
                raise JaxmpError(
                    f"The {self.written:,} answers in {self.path} were made with {name}={earlier.get(name)!r}, and not "
                    f"{value!r}. Repeat that run's flags to continue it, or choose another --output."
                )
