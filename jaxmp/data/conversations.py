"""Reading a conversation from a record, in OpenAI's form or ShareGPT's."""

import json
import unicodedata
from collections.abc import Mapping, Sequence

from jaxmp.data.tokenizers.messages import Chat, Message, check_messages
from jaxmp.errors import JaxmpError, warn
from jaxmp.types import Json

_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_ROLES = {
    **_ROLES,
    **dict.fromkeys(("chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_OTHER_ROLES = ("system", "user", "assistant", "tool", "function_call", "developer", "ipython")
_WEIGHT_KEYS = ("weight", "loss", "train", "training", "loss_mask")  # as OpenAI, ms-swift and Axolotl spell it
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def as_context(messages: Sequence[Message]) -> list[Message]:
    """The same turns, with none of them trained on."""
    return [{**message, "weight": 0} if message["role"] == "assistant" else message for message in messages]


def read_chat(record: Mapping[str, Json], messages: Sequence[Message]) -> Chat:
    """`messages` up to the assistant's last turn, with the record's system prompt, tools and documents."""
    turns = list(messages)
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    if all(turn["role"] in ("system", "assistant") for turn in turns):
        raise JaxmpError("It needs a user's turn and then an assistant's, or there is nothing to learn.")
    return _with_context(record, turns)


def read_question(record: Mapping[str, Json], messages: Sequence[Message]) -> Chat:
    """As `read_chat`, for a conversation to answer. Answers at its end, as training data has, are left out."""
    turns = list(messages)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if all(turn["role"] in ("system", "assistant") for turn in turns):
        raise JaxmpError("It needs a user's turn, or there is nothing to answer.")
    if len(turns) < len(messages):
        warn("Conversations that end with the assistant's turn get a new answer in place of that one.")
    return _with_context(record, turns)


def _with_context(record: Mapping[str, Json], turns: list[Message]) -> Chat:
    for name in _MEDIA:
        if record.get(name):
            raise JaxmpError(f"It has {name!r}, but jaxmp's models read only text. Remove that field.")
    system = record.get("system")
    if system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    elif system and turns[0]["content"] != system:
        raise JaxmpError("It has both a 'system' field and a different system message. Keep one.")
    check_messages(turns)
    return Chat(turns, _variables(record))


def read_turns(turns: Json) -> list[Message]:
    if not isinstance(turns, list):
        raise _malformed()
    return [_read_turn(turn) for turn in turns]


def read_history(history: Json) -> list[Message]:
    """Earlier turns, which are context only: [question, answer] pairs, as ChatGLM's data has them, or messages."""
    if not isinstance(history, list):
        raise JaxmpError("Its 'history' must be a list of [question, answer] pairs.")
    messages: list[Message] = []
    for entry in history:
        match entry:
            case [str(question), str(answer)]:
                messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            case dict():
                messages.append(_read_turn(entry))
            case _:
                raise JaxmpError("Its 'history' must be a list of [question, answer] pairs.")
    return as_context(messages)


def _read_turn(turn: Json) -> Message:
    match turn:
        case {"role": str(role)}:
            message = {**turn, "role": _read_role(role, _ROLES)}
        case {"from": str(role), "value": content}:
            others = {key: value for key, value in turn.items() if key not in ("from", "value")}
            message = {"role": _read_role(role, _SHAREGPT_ROLES), "content": content, **others}
        case _:
            raise _malformed()
    message = {key: value for key, value in message.items() if value is not None}

    if message["role"] == "function_call":
        calls = _parsed(message.get("content"), "function_call")
        message |= {"role": "assistant", "content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}
    elif "function_call" in message:  # OpenAI's older form
        message["tool_calls"] = [message.pop("function_call")]
    if calls := message.pop("tool_calls", None):  # templates take an empty list for a call
        message["tool_calls"] = [_read_call(call) for call in _parsed_list(calls, "tool_calls")]
    if not _has_weight(message):
        message["weight"] = 0
    return message


def _read_role(typed: str, aliases: Mapping[str, str]) -> str:
    """A known role counts in any case, as in "Human" or "GPT". A template may have further roles of its own."""
    role = plain_role(typed)
    if role in _SHAREGPT_ROLES or role in _OTHER_ROLES:
        return aliases.get(role, role)
    warn(f"The role {typed!r} is unknown, so its turns are context only. To train on them, name it 'assistant'.")
    return typed


def plain_role(typed: str) -> str:
    return unicodedata.normalize("NFKC", typed).strip(" .:").lower()


def _has_weight(message: dict[str, Json]) -> bool:
    """Takes the keys that say so out of `message`."""
    weights = {key: message.pop(key) for key in _WEIGHT_KEYS if key in message}
    if message["role"] != "assistant":
        return True
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise JaxmpError(f"A turn has {weight!r} as its {key!r}. Use 1 to train on it, or 0 for context only.")
    return all(weights.values())


def _read_call(call: Json) -> Json:
    """In the form that templates expect. OpenAI's arguments are JSON in a string, which they would quote again."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise JaxmpError('A tool call must be like {"name": "stock", "arguments": {"part": "bolt"}}.')
    arguments = _parsed(function.get("arguments") or {}, "arguments")
    if not isinstance(arguments, dict):
        raise JaxmpError(f"The arguments of a call of {function['name']!r} must be a JSON object.")
    outer = call if "function" in call else {"type": "function"}
    return {**outer, "function": {**function, "arguments": arguments}}


def _variables(record: Mapping[str, Json]) -> dict[str, Json]:
    """What the record gives the chat template beside the messages."""
    variables = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise JaxmpError("Its 'chat_template_kwargs' must be a JSON object.")
    variables = dict(variables)
    if tools := _parsed_list(record.get("tools") or record.get("functions") or [], "tools"):
        variables["tools"] = [_read_tool(tool) for tool in tools]
    if documents := _parsed_list(record.get("documents") or [], "documents"):
        variables["documents"] = documents
    return variables


def _read_tool(tool: Json) -> Json:
    """ShareGPT lists bare functions, and templates expect them inside a tool."""
    return tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool}


def _parsed_list(value: Json, name: str) -> list[dict[str, Json]]:
    items = _parsed(value, name)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise JaxmpError(f"Its {name!r} must be a list of JSON objects.")
    return items


def _parsed(value: Json, name: str) -> Json:
    """Nested values are often stored as JSON in a string, so that all rows have one type."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise JaxmpError(f"Its {name!r} is not valid JSON: {value!r:.80}. Correct it.") from None


def _malformed() -> JaxmpError:
    return JaxmpError('It needs a list of messages, each like {"role": "user", "content": "Hello"}.')
