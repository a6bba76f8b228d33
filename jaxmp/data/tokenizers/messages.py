"""A conversation, in the form that transformers' chat templates take."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jaxmp.errors import JaxmpError
from jaxmp.types import Json

Message = Mapping[str, Json]  # "role" and "content", and perhaps "tool_calls" and others
Messages = Sequence[Message]


@dataclass(frozen=True)
class Chat:
    messages: Messages
    variables: Mapping[str, Json] = field(default_factory=dict)  # for the template: "tools", "documents" and others

    def with_messages(self, messages: Messages) -> Chat:
        return dataclasses.replace(self, messages=messages)

    def first(self, count: int) -> Chat:
        return self.with_messages(self.messages[:count])


def text_of(message: Message) -> str:
    """The message's content as one string."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def check_messages(messages: object) -> None:
    if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
        raise JaxmpError('A conversation is a list of messages, such as [{"role": "user", "content": "Hello"}].')
    for message in messages:
        if isinstance(message.get("content"), list):
            for part in message["content"]:
                _check_part(part)


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    if message.get("content") is None:
        return bool(message.get("tool_calls"))
    return isinstance(message["content"], str | list)


def _check_part(part: object) -> None:
    match part:
        case {"type": "text", "text": str()}:
            return
        case {"type": str(kind)} if kind != "text":
            raise JaxmpError(f"A message has a part of the type {kind!r}, but the models read only text. Remove it.")
    raise JaxmpError('Each part of a message must be like {"type": "text", "text": "Hello"}.')
