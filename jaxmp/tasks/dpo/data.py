"""The files of the dpo task: records with a prompt, a chosen answer and a rejected one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxmp.data.conversations import read_turns
from jaxmp.data.records import RECORD_KINDS, kind_of, read_records, text_field
from jaxmp.data.splits import files_of_split
from jaxmp.data.tokenizers.messages import text_of
from jaxmp.errors import JaxmpError, some, warn
from jaxmp.tasks.seq2seq.layouts import Fields, Record, naming, read_record
from jaxmp.types import Json

_ANSWERS = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "instruction", "conversations", "messages")
_BESIDE_THE_PROMPT = ("system", "history", "tools", "functions", "documents", "chat_template_kwargs")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


class Preference(NamedTuple):
    """Each answer with the prompt, as a record of the seq2seq task."""

    chosen: Record
    rejected: Record
    row: Mapping[str, Json]


def read_split(sources: list[Path], split: str) -> list[Preference]:
    preferences = []
    for source in sources:
        for path in files_of_split(source, split, RECORD_KINDS):
            if kind_of(path) not in RECORD_KINDS:
                raise JaxmpError(f"{path} is not a .jsonl, .json or .parquet file of prompt, chosen and rejected.")
            preferences += [_read_preference(where, row) for where, row in read_records(path)]
    if not preferences:
        raise JaxmpError(f"{sources[0]} holds no {split} examples.")
    return preferences


def _read_preference(where: str, row: Mapping[str, Json]) -> Preference:
    for name in _ANSWERS:
        if row.get(name) is None:
            raise JaxmpError(
                f"{where} has no {name!r}, only {some(list(row), 8) or 'nothing'}. "
                "The dpo task reads prompt, chosen and rejected, as texts or as lists of messages."
            )
    if media := [name for name in _MEDIA if row.get(name)]:
        raise JaxmpError(f"{where} has {media[0]!r}, but jaxmp's models read only text. Remove that field.")
    prompt = _prompt_of(where, row)
    if any(isinstance(value, list | dict) for value in (prompt, *(row[name] for name in _ANSWERS))):
        with naming(where):
            prompt, answers = _as_turns(prompt, [row[name] for name in _ANSWERS])
    else:
        answers = [text_field(row, name, where, "") for name in _ANSWERS]
        if prompt is None:
            prompt, answers = _split_texts(answers)
    if not prompt:
        raise JaxmpError(f"{where} has no prompt. Give one in 'prompt', or start both answers with it.")

    shared = {name: row[name] for name in _BESIDE_THE_PROMPT if name in row} | {"prompt": prompt}
    fields = Fields({"source": "source"}, "target")
    chosen, rejected = (read_record(where, shared | {"completion": answer}, fields) for answer in answers)
    return Preference(chosen, rejected, row)


def _prompt_of(where: str, row: Mapping[str, Json]) -> Json:
    name = next((name for name in (*_PROMPTS, "input") if row.get(name) is not None), None)
    if name is None:
        return None
    if isinstance(row[name], list):
        return row[name]
    text = text_field(row, name, where, "")
    if name == "input" or row.get("input") in (None, ""):
        return text
    if name != "instruction":
        warn(f"The records' 'input' is left out, since they have {name!r}. Put all of the prompt there.")
        return text
    return f"{text}\n{text_field(row, 'input', where, '')}"


def _split_texts(texts: list[str]) -> tuple[str, list[str]]:
    """The prompt that both texts start with, up to a word's end, and what follows it in each."""
    common = os.path.commonprefix(texts)  # noqa: RUF071 (they are not paths)
    length = max(common.rfind(" "), common.rfind("\n") + 1)
    length = length if length > 0 else len(common)  # a script without spaces
    length = length if common[:length].strip() else 0
    return common[:length], [text[length:] for text in texts]


def _as_turns(prompt: Json, answers: list[Json]) -> tuple[Json, list[Json]]:
    """The turns of the prompt, and of each answer."""
    chosen, rejected = (_turns(answer, "assistant") for answer in answers)
    if not chosen or not rejected:
        raise JaxmpError("An answer has no turns.")
    if chosen[0]["role"] == rejected[0]["role"] == "assistant":
        return prompt and _turns(prompt, "user"), [chosen, rejected]

    # The answers start with turns of the prompt.
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[shared]["role"] != "assistant" or rejected[shared]["role"] != "assistant":
        raise JaxmpError("Its chosen and rejected conversations must first differ in a turn of the assistant.")
    start = chosen[:shared]
    before = [] if not prompt or _repeats(prompt, start) else _turns(prompt, "user")
    return [*before, *start], [chosen[shared:], rejected[shared:]]


def _repeats(prompt: Json, start: list[Json]) -> bool:
    """Whether a prompt beside two whole conversations says nothing that their `start` does not."""
    if isinstance(prompt, str):
        return any(prompt.strip() in text_of(turn) for turn in start)
    return all(given == own for given, own in zip(_turns(prompt, "user"), start, strict=False))


def _turns(value: Json, role: str) -> list[Json]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return list(read_turns([value] if isinstance(value, dict) else value))
