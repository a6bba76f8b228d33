"""Finding what a chat template leaves out of a conversation. Templates ignore whatever they were not written for."""

from collections.abc import Iterator

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.chat import GIVE_A_TEMPLATE
from jaxmp.data.tokenizers.chat_template import ChatTemplate
from jaxmp.data.tokenizers.messages import Chat, text_of
from jaxmp.errors import JaxmpError, warn

_CALLS = "'tool_calls'"
_MESSAGE_KEYS = ("tool_calls", "metadata", "tools", "reasoning_content", "thinking", "reasoning")


class Omissions:
    """Tries each part of a conversation once: if the text is the same without it, the template ignores it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tried: set[str] = set()

    def check(self, chat: Chat, where: str) -> None:
        template = self._tokenizer.chat_format()
        if not isinstance(template, ChatTemplate):  # the fixed formats refuse what they have no place for
            return
        chat = self._tokenizer.in_own_roles(chat)
        for part, changed in self._untried_changes(chat):
            self._tried.add(part)
            if _text(template, changed) != _text(template, chat):
                continue
            remedy = f"Give a template that writes that, with {GIVE_A_TEMPLATE}."
            if part == _CALLS:
                raise JaxmpError(f"The chat template leaves out {part}, so the model would learn no call. {remedy}")
            warn(f"{where} has {part}, which the chat template leaves out, here and in any later row. {remedy}")

    def _untried_changes(self, chat: Chat) -> Iterator[tuple[str, Chat]]:
        """The name of each part of `chat`, and the chat with that part changed."""
        for name in ("tools", "documents"):
            if name in chat.variables and repr(name) not in self._tried:
                yield repr(name), Chat(chat.messages, {**chat.variables, name: None})
        for key in _MESSAGE_KEYS:
            # Templates drop the reasoning of past turns on purpose.
            among = chat.messages if key in ("tool_calls", "metadata", "tools") else chat.messages[-1:]
            if repr(key) not in self._tried and any(message.get(key) for message in among):
                yield repr(key), chat.with_messages([{**message, key: None} for message in chat.messages])
        for role in {message["role"] for message in chat.messages} - {"user", "assistant"}:
            part = f"a turn of the role {role!r}"
            if part not in self._tried:
                longer = [{**m, "content": text_of(m) + "?"} if m["role"] == role else m for m in chat.messages]
                yield part, chat.with_messages(longer)


def _text(template: ChatTemplate, chat: Chat) -> str | None:
    try:
        return template.render(chat, add_generation_prompt=False).text
    except JaxmpError:
        return None
