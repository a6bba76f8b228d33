"""What a user may give a task as its data: paths, Hub names, and data sets in memory. Each becomes a path."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeGuard, cast, runtime_checkable

from jaxmp.data.records import kind_of
from jaxmp.data.splits import DATA_KINDS, VALIDATION
from jaxmp.errors import JaxmpError, unknown
from jaxmp.paths import PathName, local_path
from jaxmp.types import Json

_HUB_DATA = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]+))?(#(?P<split>\w+))?", re.ASCII)
_NOT_DATA = (
    "A task reads files, Hub data sets, `datasets.Dataset`s and lists of records: give one, or a list of them. "
    "For arrays, use jaxmp.Trainer."
)


@runtime_checkable
class InMemory(Protocol):
    """A `datasets.Dataset`, or a `pandas.DataFrame`."""

    def __len__(self) -> int: ...

    def to_parquet(self, path: str, /) -> object: ...


type Records = Sequence[Mapping[str, Json] | Sequence[Mapping[str, Json]]]  # a list in it is a conversation
type DataSource = PathName | InMemory | Records | Mapping[str, InMemory]  # a mapping is a `datasets.DatasetDict`
type DataSources = DataSource | Sequence[DataSource]


@contextmanager
def as_paths(sources: DataSources) -> Iterator[list[Path]]:
    """A file or folder for each source. Those of data sets in memory last until the context ends."""
    listed = _listed(sources)
    if all(isinstance(source, str | os.PathLike) for source in listed):
        yield [path_of(source) for source in listed if isinstance(source, str | os.PathLike)]
        return
    with tempfile.TemporaryDirectory(prefix="jaxmp-") as folder:
        yield [_written(source, Path(folder) / f"dataset-{index}") for index, source in enumerate(listed)]


def names_of(sources: DataSources) -> list[str]:
    """What a run records of its data. A data set in memory has no name."""
    named = [source for source in _listed(sources) if isinstance(source, str | os.PathLike)]
    return [str(source if _is_hub_name(source) else local_path(source)) for source in named]


def path_of(source: PathName) -> Path:
    """The path `source`, or else a folder with the Hub's data set of that name."""
    return _downloaded(str(source)) if _is_hub_name(source) else local_path(source)


def _listed(sources: DataSources) -> Sequence[DataSource]:
    if not isinstance(sources, Sequence) or isinstance(sources, str) or _is_records(sources):
        return [cast(DataSource, sources)]
    if not sources:
        raise JaxmpError(_NOT_DATA)
    return cast(Sequence[DataSource], sources)


def _is_records(source: object) -> TypeGuard[Records]:
    if not isinstance(source, list | tuple) or not source:
        return False
    first = source[0]
    if isinstance(first, Mapping):
        return not any(isinstance(value, InMemory) for value in first.values())
    return isinstance(first, list) and bool(first) and isinstance(first[0], Mapping) and "role" in first[0]


def _is_hub_name(source: PathName) -> bool:
    """A mistyped path looks like one too, so a file's ending or a folder of the owner's name rules it out."""
    if not isinstance(source, str) or not _HUB_DATA.fullmatch(source):
        return False
    owner, _, _ = source.partition("/")
    return kind_of(Path(source)) not in DATA_KINDS and not Path(owner).exists()


@functools.cache
def _downloaded(source: str) -> Path:
    """A folder of links, named by split, to the Arrow files in the cache of the `datasets` library."""
    parts = _HUB_DATA.fullmatch(source)
    assert parts is not None
    missing = f"{local_path(source)} does not exist"
    try:
        import datasets
    except ImportError:
        raise FileNotFoundError(f"{missing}. If it is a data set on the Hub, run `pip install datasets`.") from None
    try:
        splits = datasets.load_dataset(parts["name"], parts["subset"])
    except Exception as error:  # the library's and its HTTP client's errors share no base class
        raise FileNotFoundError(
            f"{missing}, and the Hugging Face Hub has given no data set of that name: {error!s:.600} "
            "A subset is named as in owner/name:subset."
        ) from error

    chosen = parts["split"]
    if chosen is not None and chosen not in splits:
        raise unknown(f"split of {parts['name']}:", chosen, splits)
    if chosen is None:
        stems = {split: split for split in splits if split in ("train", "test", *VALIDATION)}
    else:
        stems = {chosen: "part"}  # unnamed shards serve as any split
    if not stems:
        raise JaxmpError(f"{source} has the splits {', '.join(splits)}. Choose one, as in {source}#{min(splits)}.")
    files = {stem: [Path(file["filename"]) for file in splits[split].cache_files] for split, stem in stems.items()}
    return _linked(files, f"jaxmp-{chosen or 'splits'}")


def _linked(files: Mapping[str, Sequence[Path]], name: str) -> Path:
    """The folder `name` beside `files`, with a link STEM-NUMBER.arrow to each."""
    folder = next(iter(files.values()))[0].with_name(name)
    folder.mkdir(exist_ok=True)
    for stem, shards in files.items():
        for index, shard in enumerate(shards):
            with suppress(FileExistsError):
                (folder / f"{stem}-{index:05d}.arrow").symlink_to(Path("..") / shard.name)
    return folder


def _written(source: object, path: Path) -> Path:
    if isinstance(source, str | os.PathLike):
        return path_of(source)
    if _is_records(source):
        _write_json_lines(source, path.with_suffix(".jsonl"))
        return path.with_suffix(".jsonl")
    if isinstance(source, Mapping) and source:
        path.mkdir()
        for split, rows in source.items():
            _write_parquet(rows, path / f"{split}.parquet")
        return path
    _write_parquet(source, path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def _write_json_lines(records: Records, path: Path) -> None:
    rows = [{"messages": record} if isinstance(record, list) else record for record in records]
    try:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    except TypeError as error:
        raise JaxmpError(f"A record may hold only what JSON can: {error}. For arrays, use jaxmp.Trainer.") from None


def _write_parquet(rows: object, path: Path) -> None:
    if not isinstance(rows, InMemory):
        raise JaxmpError(_NOT_DATA)
    formatting = getattr(rows, "format", None)
    if isinstance(formatting, dict) and formatting.get("type") == "custom":
        raise JaxmpError("The data set has a transform, which applies only as rows are read. Apply it with map().")
    rows.to_parquet(str(path))
