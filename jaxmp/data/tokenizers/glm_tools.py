"""Tool use as ChatGLM3 and GLM-4 write it.

Their tools are listed in a system message. A call is an assistant's turn whose `metadata` names the tool, and the reply
has the role "observation".
"""

import json

from jaxmp.data.tokenizers.messages import Chat, Message, text_of
from jaxmp.types import Json

_CHATGLM3_SYSTEM = "Answer the following questions as best as you can. You have access to the following tools:"


def with_glm_tool_use(chat: Chat, *, is_third: bool, tools_in_system: bool) -> Chat:
    """`chat` with OpenAI's form of tool use rewritten as ChatGLM3's (`is_third`) or GLM-4's."""
    messages = [turn for message in chat.messages for turn in _as_turns(message, is_third)]
    variables = dict(chat.variables)
    if tools_in_system and variables.get("tools"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _CHATGLM3_SYSTEM if is_third else ""})
        tools = variables.pop("tools")
        messages[0] = {**messages[0], "tools": [tool.get("function", tool) for tool in tools] if is_third else tools}
    return Chat(messages, variables)


def _as_turns(message: Message, is_third: bool) -> list[Message]:
    if message["role"] == "tool":
        return [{**message, "role": "observation"}]
    if not message.get("tool_calls"):
        return [message]
    plain = {key: value for key, value in message.items() if key != "tool_calls"}
    turns: list[Message] = [plain] if text_of(message) else []
    for call in message["tool_calls"]:
        function = call.get("function", call)
        content = _spelled_arguments(function.get("arguments", {}), is_third)
        turns.append({**plain, "metadata": function["name"], "content": content})
    return turns


def _spelled_arguments(arguments: dict[str, Json], is_third: bool) -> str:
    if not is_third:
        return json.dumps(arguments, ensure_ascii=False)
    keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"```python\ntool_call({keywords})\n```"
