"""The files of the classify task: GLUE's TSV, CSV, JSON Lines or Parquet."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxmp.data.records import RECORD_KINDS, kind_of, read_records, text_field
from jaxmp.data.splits import files_of_split
from jaxmp.data.tables import read_table
from jaxmp.errors import JaxmpError, some, warn
from jaxmp.types import Json

_KINDS = (".tsv", ".csv", *RECORD_KINDS)
# The usual names of the label and of the texts, most of them GLUE's.
_LABELS = ("label", "gold_label", "is_duplicate", "quality")
_TEXTS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("#1 String", "#2 String"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("sentence",),
    ("text",),
)
_TOTALS = ("total", "totals", "grand total", "sum", "合计", "总计")
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]  # its files have no header
_COLA_MARKS = ("", "*", "?", "??", "*?")


@dataclass(frozen=True)
class Labelled:
    where: str  # the file and the line, for error messages
    texts: dict[str, str]
    label: str | None
    row: dict[str, Json] = field(default_factory=dict, compare=False)  # all of its fields


def read_labelled(sources: list[Path], split: str, fields: Sequence[str], label_field: str | None) -> list[Labelled]:
    """Without `fields` or `label_field`, the usual names are looked for. A file need have no labels."""
    found: list[Labelled] = []
    for source in sources:
        for path in files_of_split(source, split, _KINDS):
            found += _read_file(path, fields, label_field)
    if not found:
        raise JaxmpError(f"{sources[0]} holds no {split} examples.")
    unlabelled = [example for example in found if example.label is None]
    if unlabelled and (split == "train" or len(unlabelled) < len(found)):
        raise JaxmpError(
            f"{unlabelled[0].where} has no labels to train on or to score. Name their column with --label-field."
        )
    if split == "train":
        _warn_of_strays(found)
    return found


def class_names(examples: Sequence[Labelled]) -> tuple[str, ...]:
    """The different labels, with whole numbers in the order of their values."""

    def order(name: str) -> tuple[int, str]:
        return int(name) if re.fullmatch(r"-?\d+", name) else 0, name

    return tuple(sorted({example.label for example in examples if example.label is not None}, key=order))


def _warn_of_strays(examples: Sequence[Labelled]) -> None:
    """Each different label becomes a class, so a misspelt one or a spreadsheet's last row would pass unnoticed."""
    counts = Counter(example.label for example in examples)
    by_spelling: dict[str, Labelled] = {}
    for example in examples:
        label = str(example.label)
        first = by_spelling.setdefault(label.casefold().removesuffix("."), example)
        if first.label != label:
            warn(
                f"{example.where} has the label {label!r}, and {first.where} has {first.label!r}. They differ only in "
                "letter case or a final period, but count as two classes. If they are one, spell them alike."
            )
            break
    last = examples[-1]
    is_total = any(str(cell).strip(" :").casefold() in _TOTALS for cell in last.row.values())
    if is_total and counts[last.label] == 1:
        warn(f"{last.where} looks like a row of totals, but makes a class of its own, {last.label!r}. Remove it.")
        return
    worded = [example for example in examples if not re.fullmatch(r"-?\d+", str(example.label))]
    if len(worded) == 1 and len(counts) > 2:
        warn(
            f"{worded[0].where} has the label {worded[0].label!r}, but all others are numbers. "
            "It makes a class of its own. Correct it, or remove the line."
        )


def _read_file(path: Path, fields: Sequence[str], label_field: str | None) -> Iterator[Labelled]:
    for number, (where, record) in enumerate(_records(path)):
        if number == 0:
            fields = fields or _usual_fields(record, path)
            label_field = label_field or next((name for name in _LABELS if _key_of(name, record) in record), None)
        texts = {name: text_field(record, _key_of(name, record), where, "--prompt").strip() for name in fields}
        if not any(texts.values()):
            raise JaxmpError(f"{where} has no text. Fill it in, or remove the line.")
        label = _label(record, _key_of(label_field, record), where) if label_field else None
        yield Labelled(where, texts, label, record)


def _records(path: Path) -> Iterator[tuple[str, dict[str, Json]]]:
    if kind_of(path) in RECORD_KINDS:
        yield from read_records(path)
        return
    table = read_table(path)
    header = table.header
    rows = table.rows
    if _is_cola_row(header):
        rows = [(1, header), *rows]
        header = _COLA_COLUMNS
    else:
        for name in filter(None, header):
            table.find(name)  # refuses a name that stands twice
    for number, cells in rows:
        yield f"{path}, line {number},", dict(zip(header, cells, strict=True))


def _is_cola_row(cells: Sequence[str]) -> bool:
    return len(cells) == len(_COLA_COLUMNS) and _label_name(cells[1]) in ("0", "1") and cells[2] in _COLA_MARKS


def _key_of(name: str, record: dict[str, Json]) -> str:
    """The record's key that spells `name`, in any case. Without one, `name` itself."""
    if name in record:
        return name
    return {key.casefold(): key for key in record}.get(name.casefold(), name)


def _usual_fields(record: dict[str, Json], path: Path) -> Sequence[str]:
    for names in _TEXTS:
        if all(_key_of(name, record) in record for name in names):
            return names
    if not record:
        raise JaxmpError(f'{path} starts with an empty object. Each line needs a "text" and a "label".')
    present = list(record)
    raise JaxmpError(
        f'{path} has {some(present, 8)}, but no "text" or "sentence". '
        f'Name the text in a prompt, such as --prompt "{{{present[0]}}}".'
    )


def _label(record: dict[str, Json], name: str, where: str) -> str:
    if name not in record:
        raise JaxmpError(f"{where} has no {name!r}, only {some(list(record), 8)}. Name the label with --label-field.")
    value = record[name]
    text = _label_name(str(value))
    if value is None or isinstance(value, list | dict) or text.lower() in ("", "nan", "inf", "n/a"):
        raise JaxmpError(
            f"{where} has {json.dumps(value, default=str):.40} as its label. Give it one, or remove the line."
        )
    return text


def _label_name(cell: str) -> str:
    """A spreadsheet writes 1 as 1.0 or 1E+00, and true as TRUE."""
    text = unicodedata.normalize("NFKC", cell).strip()
    text = re.sub(r"^(-?\d+)([.,]0*)?([eE][-+]?0+)?$", r"\1", text)
    return text.lower() if text.lower() in ("true", "false") else text
