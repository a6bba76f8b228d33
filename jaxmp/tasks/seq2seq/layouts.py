"""The layouts of a record that the seq2seq task recognises."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxmp.data.conversations import as_context, plain_role, read_chat, read_history, read_turns
from jaxmp.data.records import text_field
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.messages import Chat, text_of
from jaxmp.errors import JaxmpError, some, warn
from jaxmp.types import Json

_CHAT_FIELDS = ("messages", "conversations")
# The names of a question and its answer: Alpaca's, TRL's and ChatGLM's.
_PAIRS = (("instruction", "output"), ("prompt", "completion"), ("prompt", "response"))
_CONTEXT_FIELDS = ("system", "history", "tools", "documents")


@dataclass(frozen=True)
class Record:
    where: str  # the file and the line, for error messages
    values: dict[str, str]  # by the prompt's fields
    target: str
    chat: Chat | None = None  # a whole conversation, whose last turn is the target
    verbatim: bool = False  # whether the target continues the source with nothing between them
    row: Mapping[str, Json] = field(default_factory=dict)  # all of its fields
    recognised: bool = False  # whether it is a pair of a known layout, rather than of fields that the user named
    context: tuple[str, ...] = ()  # the names of those fields of a pair that only a conversation has a place for


class Fields(NamedTuple):
    """Where the options say that the texts are."""

    of_prompt: Mapping[str, str]  # the record's name for each field of the prompt
    target: str

    @property
    def are_default(self) -> bool:
        return self == ({"source": "source"}, "target")

    @property
    def names(self) -> set[str]:
        return {*self.of_prompt.values(), self.target}


def read_record(where: str, row: Mapping[str, Json], fields: Fields) -> Record:
    has_own_fields = fields.names <= row.keys()
    for name in _CHAT_FIELDS if has_own_fields else (*_CHAT_FIELDS, "conversation"):
        if row.get(name) is not None:
            _warn_of_history(row, name)
            with naming(where):
                return _of_chat(where, row, read_chat(row, read_turns(row[name])))
    if fields.are_default and not has_own_fields:
        for question, answer in _PAIRS:
            if question in row and answer in row:
                return _of_pair(where, row, question, answer)
        raise _unknown_layout(where, row)
    values = {key: text_field(row, name, where, "--source-field").strip() for key, name in fields.of_prompt.items()}
    target = text_field(row, fields.target, where, "--target-field").strip()
    if fields.of_prompt.get("source") == "instruction" and _has_input(row) and "input" not in fields.names:
        warn("The records' 'input' is left out. To read Alpaca's layout whole, drop --source-field and --target-field.")
    is_known = (fields.of_prompt.get("source"), fields.target) in _PAIRS
    context = tuple(name for name in _context_of(row) if is_known and name not in fields.names)
    return Record(where, values, target, row=row, context=context)


def with_context(record: Record) -> Record:
    """A question and its answer as a conversation, after the record's system prompt and history."""
    question = {"role": "user", "content": record.values["source"]}
    answer = {"role": "assistant", "content": record.target}
    with naming(record.where):
        turns = [*read_history(record.row.get("history") or []), question, answer]
        return _of_chat(record.where, record.row, read_chat(record.row, turns))


def was_read_in_part(record: Record, tokenizer: Tokenizer) -> bool:
    """Whether release 0.1.0 made other tokens of the record: it ignored these fields, and doubled special tokens."""
    if tokenizer.specials.corrected:
        return True
    if record.chat is not None:
        has_more = any(message.keys() > {"role", "content"} for message in record.chat.messages)
        return has_more or _has_odd_roles(record.row) or bool(record.chat.variables or _context_of(record.row))
    specials = tokenizer.specials
    start = tuple(filter(None, map(tokenizer.id_to_token, specials.prefix[:1])))
    end = tuple(filter(None, map(tokenizer.id_to_token, specials.stop)))
    return record.target.endswith(end) or any(text.startswith(start) for text in record.values.values())


def _has_odd_roles(row: Mapping[str, Json]) -> bool:
    turns: list[Json] = next((row[name] for name in _CHAT_FIELDS if isinstance(row.get(name), list)), [])
    roles = [str(turn.get("role") or turn.get("from")) for turn in turns if isinstance(turn, dict)]
    return any(role != plain_role(role) for role in roles)


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Says in an error which record caused it."""
    try:
        yield
    except JaxmpError as error:
        raise JaxmpError(f"{where} cannot be used. {error}") from None


def _of_pair(where: str, row: Mapping[str, Json], question: str, answer: str) -> Record:
    if isinstance(row[question], list):  # TRL's conversational form
        _warn_of_history(row, question)
        with naming(where):
            turns = [*as_context(read_turns(row[question])), *read_turns(row[answer])]
            return _of_chat(where, row, read_chat(row, turns))
    source = text_field(row, question, where, "--source-field")
    target = text_field(row, answer, where, "--target-field")
    context = _context_of(row)
    if answer == "completion":
        return Record(where, {"source": source}, target, verbatim=True, row=row, recognised=True, context=context)
    if question == "instruction" and _has_input(row):
        source = f"{source}\n{text_field(row, 'input', where, '--prompt')}"
    return Record(where, {"source": source.strip()}, target.strip(), row=row, recognised=True, context=context)


def _has_input(row: Mapping[str, Json]) -> bool:
    """An `input` of 0 or false counts."""
    return row.get("input") not in (None, "", [], {})


def _warn_of_history(row: Mapping[str, Json], turns_field: str) -> None:
    """The turns may already repeat the history, so the two are not joined."""
    if row.get("history"):
        warn(f"The records' 'history' is left out, since they have {turns_field!r}. Put the earlier turns there.")


def _context_of(row: Mapping[str, Json]) -> tuple[str, ...]:
    return tuple(name for name in _CONTEXT_FIELDS if row.get(name))


def _of_chat(where: str, row: Mapping[str, Json], chat: Chat) -> Record:
    *_, question, answer = chat.messages
    return Record(where, {"source": text_of(question)}, text_of(answer), chat, row=row)


def _unknown_layout(where: str, row: Mapping[str, Json]) -> JaxmpError:
    lacking = "target" if "source" in row else "source"
    remedy = "Name the fields with --source-field and --target-field, or use a layout that needs no flag: messages, "
    remedy += "conversations, instruction and output, prompt and completion, or prompt and response."
    if "text" in row:
        remedy += " To train on whole texts, use --task lm."
    return JaxmpError(f"{where} has no {lacking!r}, only {some(list(row), 8) or 'nothing'}. {remedy}")
