"""A tokenizer's own Jinja chat template, rendered as transformers renders it."""

import datetime
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.messages import Chat, Message, text_of
from jaxmp.errors import JaxmpError

_NOW: ContextVar[datetime.datetime | None] = ContextVar("now", default=None)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PRINTED_PART = "'type': 'text'"  # what a template that expects a string makes of a list of parts
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@contextmanager
def fixed_date() -> Iterator[None]:
    """Give a fixed date to templates that write today's, so that a run's examples do not change overnight."""
    token = _NOW.set(datetime.datetime(2024, 7, 26))  # Llama 3's own default
    try:
        yield
    finally:
        _NOW.reset(token)


class Rendered(NamedTuple):
    text: str
    answers: list[range]  # the characters that each {% generation %} block wrote


@dataclass(frozen=True)
class ChatTemplate:
    """`sources` holds the template "default", and perhaps "tool_use" for chats with tools."""

    sources: Mapping[str, str]
    special_tokens: Mapping[str, str]  # such as "bos_token"

    def __call__(self, tokenizer: Tokenizer, chat: Chat) -> list[int]:
        return tokenizer.encode_spelled(self.render(chat, add_generation_prompt=True).text, tokenizer.named)

    def source_for(self, chat: Chat) -> str:
        return self.sources[self._name_for(chat)]

    def marks_answers(self, chat: Chat) -> bool:
        """Whether the template says, with {% generation %}, which text to train on."""
        return _GENERATION_TAG.search(self.source_for(chat)) is not None

    def render(self, chat: Chat, *, add_generation_prompt: bool) -> Rendered:
        """Content that is null or a list of parts reaches the template as it is, or else as one string."""
        if not all(isinstance(message.get("content"), str) for message in chat.messages):
            as_strings = [{**message, "content": text_of(message)} for message in chat.messages]
            try:
                rendered = self._render(chat, add_generation_prompt)
            except JaxmpError:
                rendered = None
            if rendered is not None and _shows_parts(rendered.text, chat):
                return rendered
            chat = chat.with_messages(as_strings)
        return self._render(chat, add_generation_prompt)

    def _name_for(self, chat: Chat) -> str:
        if chat.variables.get("tools") is not None and "tool_use" in self.sources:
            return "tool_use"
        if "default" not in self.sources:
            raise JaxmpError(
                f"The tokenizer has the chat templates {', '.join(self.sources)}, but none named 'default'. "
                "Give the one to use with --chat-template FILE."
            )
        return "default"

    def _render(self, chat: Chat, add_generation_prompt: bool) -> Rendered:
        name = self._name_for(chat)
        pieces: list[str] = []
        answers: list[range] = []

        def note_answer(caller: Callable[[], str]) -> str:
            answer = caller()
            start = sum(map(len, pieces))
            answers.append(range(start, start + len(answer)))
            return answer

        variables = {
            "tools": None,
            "documents": None,
            **self.special_tokens,
            **chat.variables,
            "messages": [_as_templates_expect(message) for message in chat.messages],
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": (_NOW.get() or datetime.datetime.now()).strftime,
            _GenerationTag.callback: note_answer,
        }
        try:
            for piece in self._environment.get_template(name).generate(variables):
                pieces.append(piece)  # one at a time, so that `note_answer` knows where it is
        except Exception as error:  # a template's expressions can raise anything
            raise JaxmpError(f"The tokenizer's chat template failed on this conversation: {error}") from error
        return Rendered("".join(pieces), answers)

    @cached_property
    def _environment(self) -> jinja2.Environment:
        """The templates come with the checkpoint, so they run in a sandbox."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            loader=jinja2.DictLoader(self.sources),
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        return environment


class _GenerationTag(jinja2.ext.Extension):
    """Turns {% generation %} ... {% endgeneration %} into a call block of the variable named `callback`."""

    tags = {"generation"}
    callback = "jaxmp_note_answer"

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = nodes.Call(nodes.Name(self.callback, "load"), [], [], None, None)
        return nodes.CallBlock(call, [], [], body).set_lineno(line)


def _as_templates_expect(message: Message) -> Message:
    """Without nulls, which a template would print as "None", and with any reasoning under both of its usual names."""
    present = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in present:
            return {"thinking": present[key], **present, "reasoning_content": present[key]}
    return present


def _shows_parts(text: str, chat: Chat) -> bool:
    """Whether `text` holds each part's own text, rather than nothing or Python's spelling of the list."""
    lists = [message["content"] for message in chat.messages if isinstance(message.get("content"), list)]
    if lists and _PRINTED_PART in text:
        return False
    return all(part["text"].strip() in text for parts in lists for part in parts)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
