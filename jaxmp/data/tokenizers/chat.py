"""The fixed chat formats of the families whose files hold no template."""

import json

from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.messages import Chat, Messages, text_of
from jaxmp.errors import JaxmpError, warn

GIVE_A_TEMPLATE = "--chat-template FILE (in Python, load_tokenizer's chat_template=)"


def llama2(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    _say_assumed("LLaMA 2's [INST]")
    messages = _without_tools(chat)
    if messages[0]["role"] == "system":
        turns = _turns(messages[1:], allows_system=True)
        turns[0] = f"<<SYS>>\n{text_of(messages[0])}\n<</SYS>>\n\n{turns[0]}"
    else:
        turns = _turns(messages, allows_system=True)
    ids: list[int] = []
    for question, answer in zip(turns[:-1:2], turns[1::2], strict=True):
        ids += tokenizer.encode(f"[INST] {question.strip()} [/INST] {answer.strip()} ")
        ids += tokenizer.specials.stop[:1]
    return ids + tokenizer.encode(f"[INST] {turns[-1].strip()} [/INST]")


def llama3(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    _say_assumed("Llama 3's")
    encode = tokenizer.vocabulary.encode
    named = tokenizer.named

    def header(role: str) -> list[int]:
        return [named["<|start_header_id|>"], *encode(role), named["<|end_header_id|>"], *encode("\n\n")]

    ids = list(tokenizer.specials.prefix)
    for message in _without_tools(chat):
        ids += [*header(message["role"]), *encode(text_of(message)), named["<|eot_id|>"]]
    return ids + header("assistant")


def chatglm(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    turns = _turns(_without_tools(chat), allows_system=False)
    if len(turns) == 1:
        return tokenizer.encode(turns[0])
    return tokenizer.encode(_rounds(turns, first_number=0, separator="\n"))


def chatglm2(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    turns = _turns(_without_tools(chat), allows_system=False)
    return tokenizer.encode(_rounds(turns, first_number=1, separator="\n\n"))


def role_tokens(tokenizer: Tokenizer, chat: Chat) -> list[int]:
    """The format of ChatGLM3 and GLM-4: a role's token, any metadata, a newline, and the message."""
    encode = tokenizer.vocabulary.encode
    is_fourth = tokenizer.settings.family == "glm4"
    ids = list(tokenizer.specials.prefix)
    for message in _without_tools(chat):
        role = tokenizer.named.get(f"<|{message['role']}|>")
        if role is None:
            raise JaxmpError(f"Unknown role {message['role']!r}. Use system, user, assistant or observation.")
        header = f"{message.get('metadata') or ''}\n"
        text = text_of(message)
        if message.get("tools"):
            if is_fourth:  # each of its releases words the list differently
                raise _no_place_for("tools")
            text += "\n" + json.dumps(message["tools"], indent=4, ensure_ascii=False)
        ids.append(role)
        ids += encode(header + text) if is_fourth else encode(header) + encode(text)
    return [*ids, tokenizer.named["<|assistant|>"]]


def _say_assumed(name: str) -> None:
    """Many models that were tuned from LLaMA, such as Vicuna, have a format of their own that no file records."""
    warn(f"The tokenizer has no chat template, so {name} format is used. To use another, give {GIVE_A_TEMPLATE}.")


def _without_tools(chat: Chat) -> Messages:
    """The messages of a chat that has nothing else."""
    for name, value in chat.variables.items():
        if value:
            raise _no_place_for(name)
    if any(message.get("tool_calls") for message in chat.messages):
        raise _no_place_for("tool_calls")
    return chat.messages


def _no_place_for(name: str) -> JaxmpError:
    return JaxmpError(
        f"The conversation has {name!r}, for which this model's chat format has no place. "
        f"Remove it, or give a template that has one, with {GIVE_A_TEMPLATE}."
    )


def _rounds(turns: list[str], first_number: int, separator: str) -> str:
    """Numbered pairs of a question and its answer. The last answer is left for the model."""
    questions = turns[::2]
    answers = [*turns[1::2], ""]
    rounds = [
        f"[Round {number}]{separator}问：{question}{separator}答：{answer}"
        for number, (question, answer) in enumerate(zip(questions, answers, strict=True), first_number)
    ]
    return separator.join(rounds)


def _turns(messages: Messages, *, allows_system: bool) -> list[str]:
    """The texts of the messages after any system prompt. They must alternate, and end with the user's."""
    expected_roles = ["user", "assistant"] * (len(messages) // 2) + ["user"]
    if [message["role"] for message in messages] != expected_roles:
        start = "an optional system message, then " if allows_system else "no system message, only "
        raise JaxmpError(f"This model's chat format has {start}user and assistant in turn, ending with the user.")
    return [text_of(message) for message in messages]
