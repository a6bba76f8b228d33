"""Meta's LLaMA downloads: `params.json` and `consolidated.NN.pth`, and the lists of their MD5 sums."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxmp.converters.files.torch_writer import write_torch
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards, read_ranks
from jaxmp.data.files import read_text, write_json
from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor

_SHARD = r"consolidated\.(\d+)\.pth"
_SETTINGS = "params.json"
_CHECKLIST = "checklist.chk"


class _Listed(NamedTuple):
    md5: str
    checklist: str  # the name of the file that lists it


def find(folder: Path, file: Path | None, tag: str | None) -> Shards | None:
    if file is not None and not re.fullmatch(_SHARD, file.name):
        return None
    if not any(folder.glob("consolidated.*.pth")):
        return None
    settings = Settings.read(folder / _SETTINGS)
    if scales := next(folder.glob("fp8_scales_*.pt"), None):
        raise JaxmpError(f"{scales} shows that the weights are quantised to FP8. Use the bfloat16 download.")
    ranks = read_ranks(folder, _SHARD)
    if not ranks:
        return None
    tokenizer_folders = [folder]
    # The download script of LLaMA 1 and 2 puts the tokenizer one level up.
    if (folder.parent / "tokenizer.model").exists():
        tokenizer_folders.append(folder.parent)
    return Shards("meta", folder, ranks, settings, tokenizer_folders)


def write(folder: Path, ranks: Sequence[Mapping[str, Tensor]], settings: Mapping[str, object]) -> None:
    write_torch({folder / f"consolidated.{rank:02d}.pth": tensors for rank, tensors in enumerate(ranks)})
    write_json(folder / _SETTINGS, settings)


def verify_shards(shards: Shards) -> None:
    """Compare the shards and `params.json` with `checklist.chk`, if there is one."""
    sums = _read_checklist(shards.folder / _CHECKLIST)
    for path in sums:
        if re.fullmatch(_SHARD, path.name) and not path.exists():
            raise JaxmpError(f"The shard {path} is missing: {_CHECKLIST} lists it. Copy or download it too.")
    _require_matching([rank.path for rank in shards.ranks], sums)
    # Only a notice, because people often fill in its sizes.
    for problem in _mismatches([shards.folder / _SETTINGS], sums):
        shards.notices.append(f"{problem} Unless you edited it, download it again.")


def verify_tokenizer(shards: Shards, folder: Path) -> None:
    """Compare the tokenizer in `folder` with its MD5 sum, which either checklist may hold."""
    sums = _read_checklist(shards.folder / _CHECKLIST) | _read_checklist(folder / "tokenizer_checklist.chk")
    _require_matching([folder / "tokenizer.model"], sums)


def _require_matching(paths: Sequence[Path], sums: Mapping[Path, _Listed]) -> None:
    if problems := _mismatches(paths, sums):
        raise JaxmpError(f"{problems[0]} Download it again; or if you changed it, take its line out of that list.")


def _mismatches(paths: Sequence[Path], sums: Mapping[Path, _Listed]) -> list[str]:
    """A sentence for each of `paths` that is listed with another sum."""
    files = [path for path in paths if path in sums and path.exists()]
    with ThreadPoolExecutor() as pool:
        found = dict(zip(files, pool.map(_md5, files), strict=True))
    wrong = [path for path in files if found[path] != sums[path].md5]
    return [f"{path} does not match its MD5 sum in {sums[path].checklist}." for path in wrong]


def _read_checklist(checklist: Path) -> dict[Path, _Listed]:
    """The output of `md5sum`, where a `*` before a name marks binary mode."""
    if not checklist.exists():
        return {}
    sums = {}
    for number, line in enumerate(read_text(checklist).splitlines(), 1):
        if match := re.fullmatch(r"\s*([0-9a-fA-F]{32})\s+\*?(.*\S)\s*", line):
            md5, name = match.groups()
            sums[checklist.parent / Path(name).name] = _Listed(md5.lower(), checklist.name)
        elif line.strip() and not line.startswith("#"):
            raise JaxmpError(f"{checklist}, line {number}, is not an MD5 sum and a file's name. Download it again.")
    return sums


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
