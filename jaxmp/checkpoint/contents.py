"""Which files of a folder belong to the checkpoint in it, going by that checkpoint's own indexes.

Only these are ever deleted. A file that a damaged index no longer names is taken for the user's.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import tensorstore as ts

from jaxmp.checkpoint.manifest import MANIFEST, is_checkpoint, read_manifest
from jaxmp.checkpoint.store import file_store
from jaxmp.data.files import read_json, read_text
from jaxmp.data.tokenizers import reading
from jaxmp.errors import JaxmpError

_ORBAX = ("_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt")
_STORE_INDEX = "manifest.ocdbt"
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TRACKERS = ("latest_checkpointed_iteration.txt", "latest")


def checkpoint_files(folder: Path) -> set[Path]:
    """The files of the checkpoint in `folder`, in our layout or one of PyTorch's. Empty if it holds none."""
    found = own_files(folder) if is_checkpoint(folder) else (*_pytorch_model(folder), *_peft(folder))
    return {path for path in found if path.is_symlink() or path.is_file()}


def holds_whole_model(folder: Path) -> bool:
    """Whether there is a checkpoint in `folder` that is more than an adapter."""
    if not is_checkpoint(folder):
        return bool(_pytorch_model(folder))
    try:
        return "base" not in read_manifest(folder)
    except JaxmpError:
        return True


def own_files(folder: Path, exists: Callable[[Path], bool] = Path.exists) -> Iterator[Path]:
    """Those that a jaxmp checkpoint in `folder` may have. `exists` is asked about its folders."""
    yield from (folder / name for name in (MANIFEST, *_ORBAX))
    yield from (folder / "tokenizer" / name for name in (*reading.FILES, reading.SAVED_SETTINGS))
    for store in (folder, *_numbered(lambda rank: folder / f"ocdbt.process_{rank}", exists)):
        yield store / _STORE_INDEX
        with suppress(ValueError):  # TensorStore's error for an index that it cannot read
            yield from _data_files(store)


def _data_files(store: Path) -> Iterator[Path]:
    """The files that an OCDBT store's index refers to: the root of every version, and all that the last one holds."""
    files = ts.KvStore.open(file_store(store)).result()

    def file_of(location: str) -> Path:
        _, base, name, *_ = location.split(":")  # kind:base:name:offset:length
        return store / base / name

    def walk(location: str) -> Iterator[Path]:
        yield file_of(location)
        for entry in ts.ocdbt.dump(files, location).result()["entries"]:
            if "indirect_value" in entry:
                yield file_of(entry["indirect_value"])
            elif "location" in entry:  # a node of the tree of keys, or of the tree of versions
                yield from walk(entry["location"])
            elif "location" in entry.get("root", ()):  # an earlier version
                yield file_of(entry["root"]["location"])

    index = ts.ocdbt.dump(files).result()
    roots = [version["root"]["location"] for version in index["versions"] if "location" in version["root"]]
    yield from map(file_of, roots)
    if roots:
        yield from walk(roots[-1])
    for node in index["version_tree_nodes"]:
        yield from walk(node["location"])


def _pytorch_model(folder: Path) -> list[Path]:
    found = [*_hub(folder), *_meta(folder), *_megatron(folder)]
    return [*found, *(folder / name for name in reading.FILES)] if found else []


def _hub(folder: Path) -> list[Path]:
    weights = [folder / name for name in _HUB_WEIGHTS if (folder / name).exists()]
    for name in _HUB_WEIGHTS:
        index = folder / f"{name}.index.json"
        if index.exists():
            weights += [index, *_hub_shards(index)]
    return [*weights, folder / "config.json", folder / "generation_config.json"] if weights else []


def _hub_shards(index: Path) -> list[Path]:
    try:
        weight_map = read_json(index).get("weight_map")
    except JaxmpError:
        return []
    return [index.parent / str(name) for name in weight_map.values()] if isinstance(weight_map, dict) else []


def _meta(folder: Path) -> list[Path]:
    shards = _numbered(lambda rank: folder / f"consolidated.{rank:02d}.pth")
    beside = ("params.json", "checklist.chk", "tokenizer_checklist.chk")
    return [*shards, *(folder / name for name in beside)] if shards else []


def _megatron(folder: Path) -> list[Path]:
    """The tags that the trackers name. A run's other tags are checkpoints of their own."""

    def shards_in(home: Path) -> list[Path]:
        return _numbered(lambda rank: home / f"mp_rank_{rank:02d}_model_states.pt")

    found = shards_in(folder)
    for name in _TRACKERS:
        tracker = folder / name
        with suppress(OSError, ValueError):  # it is missing, or is no tracker
            shards = shards_in(folder / read_text(tracker).strip())
            if shards:
                found += [tracker, *shards]
    return [*found, folder / "model_config.json"] if found else []


def _peft(folder: Path) -> list[Path]:
    settings = folder / "adapter_config.json"
    names = (*_PEFT_WEIGHTS, *reading.FILES, "generation_config.json")
    return [settings, *(folder / name for name in names)] if settings.exists() else []


def _numbered(path_of: Callable[[int], Path], exists: Callable[[Path], bool] = Path.exists) -> list[Path]:
    """`path_of(0)`, `path_of(1)` and so on, for as long as they exist."""
    found: list[Path] = []
    while exists(path_of(len(found))):
        found.append(path_of(len(found)))
    return found
