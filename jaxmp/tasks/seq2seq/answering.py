"""Generating for new texts, in the format in which the seq2seq task trains."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from jaxmp.data.padding import Arrays
from jaxmp.data.template import Template
from jaxmp.decoding.generate import generate
from jaxmp.decoding.stops import as_strings, before_stop
from jaxmp.errors import warn
from jaxmp.models.base import Model
from jaxmp.tasks.complete import Question
from jaxmp.tasks.reading import need_tokenizer
from jaxmp.tasks.seq2seq.encoding import Encoder
from jaxmp.tasks.seq2seq.examples import Pairs
from jaxmp.tasks.seq2seq.layouts import Record
from jaxmp.tasks.seq2seq.task import Seq2Seq

_NO_LIMIT = 2**30


def answer(task: Seq2Seq, model: Model, texts: Sequence[str], **options: Any) -> list[str]:
    """What an evaluation would generate for each source. `options` are `generate`'s."""
    inputs: Any = _inputs(task, model, texts)
    out = generate(model, **inputs, **options)
    stops = as_strings(options.get("stop_strings"))
    return [_text_of(model, stops, ids[:length].tolist()) for ids, length in zip(out.ids, out.lengths, strict=True)]


def task_question(task: Seq2Seq, model: Model, text: str, stops: Sequence[str]) -> Question:
    """One source, as `answer` takes it."""
    return Question(_inputs(task, model, [text]), partial(_text_of, model, stops))


def _inputs(task: Seq2Seq, model: Model, texts: Sequence[str]) -> Arrays:
    task = dataclasses.replace(task, target_length=1, max_new_tokens=None, min_new_tokens=0)
    if not model.text_format.answers_in_blank or task.mask_padding:  # else its padding is part of the format
        task = dataclasses.replace(task, source_length=(model.position_limit or _NO_LIMIT) - 1)
    encoder = Encoder(task, model)
    template = _template_of(task)
    records = [Record("A prompt", _values(template, text), target="") for text in texts]
    examples = Pairs(model, records, encoder.encode(records), encoder.lengths, task.mask_padding)
    if examples.truncated_sources:
        warn(f"A prompt is truncated to {encoder.lengths.source} tokens, the most that the model takes.")
    return examples.asked.prompts(range(len(texts)))


def _text_of(model: Model, stops: Sequence[str], ids: list[int]) -> str:
    return before_stop(need_tokenizer(model).decode(ids, skip_special_tokens=True), stops).strip()


def filled(task: Seq2Seq, text: str) -> str:
    """`text` inside the task's prompt."""
    template = _template_of(task)
    return template.fill(_values(template, text)) if task.prompt else text


def _template_of(task: Seq2Seq) -> Template:
    return Template.of(task.prompt or "{source}")


def _values(template: Template, text: str) -> dict[str, str]:
    """The value of the template's one field. A user who has typed the prompt's own words does not get them twice."""
    first, last = template.parts[0], template.parts[-1]
    before = first.words.strip()
    after = last.words.strip() if last.field is None else ""
    text = text.strip()
    if text.startswith(before) and text.endswith(after):
        text = text.removeprefix(before).removesuffix(after).strip()
    return dict.fromkeys(template.fields, text)
