"""Text in, text out: plain prompts, chats, and GLM's blanks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxmp.data.padding import pad_rows
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.messages import Chat, Messages
from jaxmp.decoding.generate import generate
from jaxmp.decoding.stops import as_strings, before_stop
from jaxmp.errors import JaxmpError
from jaxmp.models.base import Model
from jaxmp.models.blanks import blank_context
from jaxmp.models.text_format import has_mask
from jaxmp.tasks.blanks import fill_blanks
from jaxmp.tasks.reading import need_tokenizer


class Question(NamedTuple):
    """One prompt as the model reads it, and how the ids that follow it become the answer."""

    inputs: Mapping[str, object]  # of `generate`, with one row
    text_of: Callable[[list[int]], str]


def complete(model: Model, prompts: Sequence[str | Messages], **options: Any) -> list[str]:
    """The model's answer to each prompt or conversation. `options` are `generate`'s.

    For a prompt with mask tokens, the answer is the prompt with its blanks filled. Other answers end before a stop
    string.
    """
    tokenizer = need_tokenizer(model)
    stops = as_strings(options.get("stop_strings"))
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) == len(prompts) and model.text_format.fills_blanks(tokenizer):
        filled = [fill_blanks(model, tokenizer, blank_context(tokenizer, text), **options) for text in texts]
        return [_text_of_blanks(tokenizer, text, pieces, stops) for text, pieces in zip(texts, filled, strict=True)]

    asked = [_asked(model, prompt if isinstance(prompt, str) else Chat(prompt), stops) for prompt in prompts]
    ids, mask = pad_rows([row for row, _ in asked])
    out = generate(model, ids, attention_mask=mask, **options)
    rows = zip(asked, out.ids, out.lengths, strict=True)
    return [text_of(ids[:length].tolist()) for (_, text_of), ids, length in rows]


def question_of(model: Model, prompt: str | Chat, stops: Sequence[str]) -> Question:
    """For a text to continue, or a conversation to answer."""
    ids, text_of = _asked(model, prompt, stops)
    return Question({"input_ids": [ids]}, text_of)


def _asked(model: Model, prompt: str | Chat, stops: Sequence[str]) -> tuple[list[int], Callable[[list[int]], str]]:
    tokenizer = need_tokenizer(model)
    if isinstance(prompt, Chat):
        return tokenizer.encode_chat(prompt.messages, **prompt.variables), partial(_continuation, tokenizer, stops, [])
    ids = tokenizer.encode(prompt)
    if not ids:
        raise JaxmpError("A prompt is empty. Give the model some text to continue.")
    return ids, partial(_continuation, tokenizer, stops, [] if model.text_format.encoder_decoder else ids)


def _text_of_blanks(tokenizer: Tokenizer, prompt: str, pieces: list[list[int]], stops: Sequence[str]) -> str:
    """The prompt with its blanks filled; for one without a mask, only the new text."""
    if has_mask(prompt):
        return tokenizer.decode([token for piece in pieces for token in piece], skip_special_tokens=True)
    return _continuation(tokenizer, stops, pieces[0], pieces[1])


def _continuation(tokenizer: Tokenizer, stops: Sequence[str], prompt: list[int], answer: list[int]) -> str:
    """The answer is decoded after its prompt, since SentencePiece drops the space that a text starts with."""
    before = tokenizer.decode(prompt, skip_special_tokens=True)
    whole = tokenizer.decode(prompt + answer, skip_special_tokens=True)
    if whole.startswith(before):
        return before_stop(whole.removeprefix(before), stops)
    return before_stop(tokenizer.decode(answer, skip_special_tokens=True), stops)
