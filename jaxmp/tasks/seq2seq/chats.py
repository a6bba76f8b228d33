"""Conversations as training examples, with the loss on the assistant's turns."""

import bisect
from collections.abc import Sequence

from jaxmp.data.conversations import is_trained
from jaxmp.data.tokenising import plain_ids
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.chat_template import ChatTemplate
from jaxmp.data.tokenizers.messages import Chat, Message, text_of
from jaxmp.models.text_format import Pair

_PLAIN_KEYS = {"role", "content", "weight"}


def chat_pairs(tokenizer: Tokenizer, chat: Chat, end_ids: tuple[int, ...]) -> list[Pair]:
    """One pair for the whole conversation; or one for each answer, if the chat format rewrites past turns.

    A conversation with nothing to train on gives none.
    """
    chat = tokenizer.in_own_roles(chat)
    template = tokenizer.chat_format()
    if isinstance(template, ChatTemplate) and template.marks_answers(chat):
        return _as_pairs(*_marked_by_template(tokenizer, template, chat))

    turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    prompts = [_prompt_of(tokenizer, chat, turn) for turn in turns]
    endings = (False, True) if isinstance(template, ChatTemplate) else (True,)
    for with_next_turn in endings:
        whole = _whole(tokenizer, chat, with_next_turn)
        spans = _answer_spans(whole, turns, prompts, end_ids)
        if spans is not None:
            trained = {index for turn in turns if is_trained(chat.messages[turn]) for index in spans[turn]}
            return _as_pairs(whole, [index in trained for index in range(len(whole))])
    return [
        _turn_alone(tokenizer, chat.first(turn + 1), prompt, end_ids)
        for turn, prompt in zip(turns, prompts, strict=True)
        if is_trained(chat.messages[turn])
    ]


def _as_pairs(ids: list[int], trained: list[bool]) -> list[Pair]:
    """The context ends at the first trained token, and the answer at the last."""
    indices = [index for index in range(1, len(ids)) if trained[index]]  # nothing predicts the first token
    if not indices:
        return []
    start = indices[0]
    stop = indices[-1] + 1
    return [Pair(ids[:start], ids[start:stop], learned=trained[start:stop])]


def _marked_by_template(tokenizer: Tokenizer, template: ChatTemplate, chat: Chat) -> tuple[list[int], list[bool]]:
    """The conversation's ids, and whether each overlaps a {% generation %} block of a turn that is trained on."""
    text, answers = template.render(chat, add_generation_prompt=False)

    def blocks_before(turn: int) -> int:
        has_answers = any(message["role"] == "assistant" for message in chat.messages[:turn])
        return len(template.render(chat.first(turn), add_generation_prompt=False).answers) if has_answers else 0

    context_only: set[int] = set()
    for turn, message in enumerate(chat.messages):
        if message["role"] == "assistant" and not is_trained(message):
            context_only.update(range(blocks_before(turn), blocks_before(turn + 1)))
    answers = [answer for number, answer in enumerate(answers) if number not in context_only]

    stops = [answer.stop for answer in answers]
    trained = []
    for start, stop in tokenizer.token_spans(text):
        following = bisect.bisect_right(stops, start)
        trained.append(following < len(answers) and stop > answers[following].start)
    return tokenizer.encode_spelled(text, tokenizer.named), trained


def _prompt_of(tokenizer: Tokenizer, chat: Chat, turn: int) -> list[int]:
    """The ids that come before the answer of this turn."""
    encode = tokenizer.chat_format()
    if any(message["role"] != "system" for message in chat.messages[:turn]):
        return encode(tokenizer, chat.first(turn))
    # Few templates can render a chat that has not begun. Two different greetings share what comes before them.
    variants = []
    for greeting in ("a", "z"):
        messages = [*chat.messages[:turn], {"role": "assistant", "content": greeting}, {"role": "user", "content": "?"}]
        variants.append(encode(tokenizer, chat.with_messages(messages)))
    return _common_start(*variants)


def _whole(tokenizer: Tokenizer, chat: Chat, with_next_turn: bool) -> list[int]:
    """The conversation's ids. Some formats show how they end an answer only once another turn follows."""
    template = tokenizer.chat_format()
    if isinstance(template, ChatTemplate) and not with_next_turn:
        return tokenizer.encode_spelled(template.render(chat, add_generation_prompt=False).text, tokenizer.named)
    following = tokenizer.in_own_roles(Chat([_turn_after(chat.messages[-1])])).messages
    return template(tokenizer, chat.with_messages([*chat.messages, *following]))


def _turn_after(answer: Message) -> Message:
    is_call = answer.get("tool_calls") or answer.get("metadata")
    return {"role": "tool" if is_call else "user", "content": "?"}


def _answer_spans(
    whole: list[int], turns: list[int], prompts: list[list[int]], end_ids: tuple[int, ...]
) -> dict[int, range] | None:
    """Where each turn's answer lies in the whole conversation, up to and including its end token.

    None if the conversation does not start with one of the prompts, or an answer has no end token.
    """
    spans = {}
    for turn, prompt, next_prompt in zip(turns, prompts, [*prompts[1:], whole], strict=True):
        if whole[: len(prompt)] != prompt:
            return None
        room = range(len(prompt), min(len(next_prompt), len(whole)))
        end = next((index for index in room if whole[index] in end_ids), None)
        if end is not None:
            spans[turn] = range(room.start, end + 1)
        elif turn + 1 in turns:  # the assistant goes straight on, as GLM does from a thought to a call
            spans[turn] = room
        else:
            return None
    return spans


def _turn_alone(tokenizer: Tokenizer, chat: Chat, prompt: list[int], end_ids: tuple[int, ...]) -> Pair:
    """The last turn of `chat`, after its `prompt`."""
    answer = chat.messages[-1]
    if answer.keys() <= _PLAIN_KEYS or not isinstance(tokenizer.chat_format(), ChatTemplate):
        return Pair(prompt, [*plain_ids(tokenizer, text_of(answer)), *end_ids[:1]])
    # Only the template can spell a tool call, or reasoning.
    whole = _whole(tokenizer, chat, with_next_turn=False)
    context = _common_start(prompt, whole)
    ids = whole[len(context) :]
    ends = [index for index, token in enumerate(ids) if token in end_ids]
    return Pair(context, ids[: ends[-1] + 1] if ends else [*ids, *end_ids[:1]])


def _common_start(first: list[int], second: list[int]) -> list[int]:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return first[: next(differing, min(len(first), len(second)))]


def shortened(pair: Pair, room: int) -> Pair:
    """The pair in at most `room` tokens. The context is truncated first, but may keep half of the room."""
    reserved = min(len(pair.context), room // 2)
    answer_length = min(len(pair.answer), room - reserved)
    learned = None if pair.learned is None else pair.learned[:answer_length]
    return Pair(keep_end(pair.context, room - answer_length), pair.answer[:answer_length], learned=learned)


def keep_end(ids: Sequence[int], room: int) -> list[int]:
    """At most `room` ids: the first, which starts the text, and the last ones."""
    if len(ids) <= room:
        return list(ids)
    return [ids[0], *ids[len(ids) - room + 1 :]]
