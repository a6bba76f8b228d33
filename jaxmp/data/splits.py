"""Finding the files of a split, such as "train", among those that a user names."""

import re
from collections.abc import Sequence
from pathlib import Path

from jaxmp.data.columnar import COLUMNAR
from jaxmp.data.records import RECORD_KINDS, kind_of
from jaxmp.errors import JaxmpError, some
from jaxmp.paths import local_path

DATA_KINDS = (*RECORD_KINDS, ".txt", ".text", ".csv", ".tsv", ".source", ".target", ".idx")
VALIDATION = ("val", "valid", "validation", "dev", "dev_matched")
# What the `datasets` library writes beside the data.
_METADATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def data_files(source: str | Path, kinds: Sequence[str]) -> list[Path]:
    """The file `source`, or the files of these kinds in the folder `source`, by name."""
    path = local_path(source)
    check_sources([path])
    if not path.is_dir():
        return [path]
    found = _of_kinds(_files_in(path), kinds)
    if not found:
        raise JaxmpError(f"{path} holds no {', '.join(kinds)} file. Name the file itself.")
    return found


def check_sources(sources: Sequence[str | Path]) -> None:
    """Raise unless each source exists, or is the prefix of a Megatron indexed data set."""
    for source in sources:
        path = local_path(source)
        if not path.exists() and not Path(f"{path}.idx").exists():
            raise FileNotFoundError(f"{path} does not exist. Give the path of a data file, or of a folder of them.")


def find_split(folder: Path, split: str) -> list[Path]:
    """The files of `folder` that are named for the split, such as train.source and train.target.

    If it has no data files, they are those in a folder of the split's name, or in `data/`, where the Hub keeps them.
    """
    files = _files_in(folder)
    names = [split.lower()]
    if split in VALIDATION:
        names += VALIDATION
    # A file that has the split as its whole name comes before one such as wiki.train.txt or train-00001.jsonl.
    for words_of in (_whole_name, _words_of_name):
        for name in names:
            if found := [path for path in files if name in words_of(path)]:
                return found
    if _of_kinds(files, DATA_KINDS):
        return []
    for name in names:
        if (folder / name).is_dir():
            return _files_in(folder / name)
    return find_split(folder / "data", split) if (folder / "data").is_dir() else []


def has_splits(source: Path) -> bool:
    return source.is_dir() and any(find_split(source, name) for name in ("train", "val", "test"))


def _has_own_splits(folder: Path) -> bool:
    """Whether any file directly in `folder` is named for a usual split."""
    return any({"train", "test", *VALIDATION} & set(_words_of_name(path)) for path in _files_in(folder))


def files_of_split(source: Path, split: str, kinds: Sequence[str]) -> list[Path]:
    """The file `source`; or if it is a folder, its files of that split and of one of these kinds."""
    check_sources([source])
    if not source.is_dir():
        return [source]
    found = find_split(source, split) or _shards_in(source, kinds)
    if not found:
        listed = some([path.name for path in _files_in(source)], 8) or "nothing"
        raise JaxmpError(f"{source} has no {split}.* file, only {listed}. Name the file itself.")
    usable = _of_kinds(found, kinds)
    if not usable:
        raise JaxmpError(f"{found[0]} is not of a kind that this task reads: {', '.join(kinds)}.")
    # The same examples are often there in two formats, so only the first is read.
    return [path for path in usable if kind_of(path) == kind_of(usable[0])]


def files_in_use(sources: Sequence[Path], split: str = "train") -> list[Path]:
    """The files that a job on `sources` may read, and that its output must therefore not replace."""
    found = list(sources)
    for source in sources:
        if source.is_dir():
            for name in {split, "train", "val", "test"}:
                found += find_split(source, name)
            found += _shards_in(source, DATA_KINDS)
        elif kind_of(source) in (".source", ".target"):
            found += both_sides(source)
    return found


def both_sides(path: Path) -> list[Path]:
    """NAME.source and NAME.target, given either."""
    stem, _, ending = path.name.rpartition(kind_of(path))
    return [path.with_name(f"{stem}.{side}{ending}") for side in ("source", "target")]


def _shards_in(folder: Path, kinds: Sequence[str]) -> list[Path]:
    """The data files of `folder`, if they have no split's name and differ only by number, as in part-00001.jsonl."""
    files = _of_kinds(_files_in(folder), kinds)
    stems = [path.name.split(".")[0] for path in files]
    patterns = {re.sub(r"\d+", "#", stem) for stem in stems}
    are_shards = len(patterns) == 1 and any(character.isdigit() for character in stems[0])
    return files if are_shards and not _has_own_splits(folder) else []


def _files_in(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.is_file())
    return sorted(path for path in files if not path.name.startswith(".") and path.name not in _METADATA)


def _of_kinds(files: Sequence[Path], kinds: Sequence[str]) -> list[Path]:
    """Parquet and Arrow files beside text are taken for its copies."""
    usable = [path for path in files if kind_of(path) in kinds]
    return [path for path in usable if kind_of(path) not in COLUMNAR] or usable


def _whole_name(path: Path) -> list[str]:
    return path.name.lower().split(".")[:1]


def _words_of_name(path: Path) -> list[str]:
    return re.split("[._ -]", path.name.lower())
