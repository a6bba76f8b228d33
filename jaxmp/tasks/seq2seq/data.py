"""The files of the seq2seq task: aligned .source and .target files, or records of pairs or conversations."""

from collections.abc import Iterator
from pathlib import Path

from jaxmp.data.records import RECORD_KINDS, kind_of, read_lines, read_records
from jaxmp.data.splits import both_sides, files_of_split
from jaxmp.errors import JaxmpError
from jaxmp.tasks.seq2seq.layouts import Fields, Record, read_record

_ALIGNED = (".source", ".target")


def read_split(sources: list[Path], split: str, fields: Fields) -> list[Record]:
    records: list[Record] = []
    for source in sources:
        files = files_of_split(source, split, (*_ALIGNED, *RECORD_KINDS))
        if all(kind_of(path) in _ALIGNED for path in files):
            for path in files:
                records += _aligned(path, fields)
        elif all(kind_of(path) in RECORD_KINDS for path in files):
            for path in files:
                records += [read_record(where, row, fields) for where, row in read_records(path)]
        else:
            raise JaxmpError(
                f"{source} is neither NAME.source, with NAME.target beside it, nor a .jsonl, .json or .parquet file."
            )
    if not records:
        raise JaxmpError(f"{sources[0]} holds no {split} examples.")
    return records


def _aligned(path: Path, fields: Fields) -> Iterator[Record]:
    if other := set(fields.of_prompt) - {"source"}:
        raise JaxmpError(f"The prompt has {{{other.pop()}}}, but {path} gives only {{source}}.")
    source_file, target_file = both_sides(path)
    sources = [line.strip() for _, line in read_lines(source_file)]
    targets = [line.strip() for _, line in read_lines(target_file)]
    _drop_empty_end(sources, len(targets))
    _drop_empty_end(targets, len(sources))
    if len(sources) != len(targets):
        raise JaxmpError(
            f"{source_file} has {len(sources)} lines, but {target_file.name} has {len(targets)}. "
            "Each example needs one line in each, so remove any line breaks inside a text."
        )
    for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        if source and target:
            yield Record(f"{source_file}, line {number},", {"source": source}, target)
        elif source or target:
            empty, filled = (target_file, source_file) if source else (source_file, target_file)
            raise JaxmpError(
                f"{empty}, line {number}, is empty, but that of {filled.name} is not. Fill it in, or remove both."
            )


def _drop_empty_end(lines: list[str], least: int) -> None:
    while len(lines) > least and not lines[-1]:
        lines.pop()
