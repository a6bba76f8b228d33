"""Preparing a folder for a run: claiming and locking it, recording the options, and a trial save."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from jaxmp import __version__
from jaxmp.checkpoint.folder import check_destination, check_space, disk_errors, holding, recover_all, remove_checkpoint
from jaxmp.checkpoint.format import wait_until_visible, write_checkpoint
from jaxmp.checkpoint.reader import read_store, read_tensors
from jaxmp.checkpoint.runs import CHECKPOINTS, METRICS, OPTIONS, RECORD
from jaxmp.checkpoint.shares import Share
from jaxmp.checkpoint.writer import join_stores, write_store
from jaxmp.data.files import json_bytes, replace_file
from jaxmp.errors import JaxmpError
from jaxmp.paths import check_apart
from jaxmp.sharding.hosts import Hosts
from jaxmp.stores import objects
from jaxmp.stores.mirror import is_mirror
from jaxmp.tensor import Tensor
from jaxmp.types import Json

PREDICTIONS = "predictions"
_OPTIONS_BESIDE_THE_USERS = "options.run.toml"
# A folder with one of these cannot become a run's. The run would overwrite the first kind, and hide the second.
_RUN_OUTPUTS = (CHECKPOINTS, METRICS)
_MODEL_FILES = ("jaxmp.json", "config.json", "adapter_config.json", "params.json", "latest*", "mp_rank_*")


def claim(folder: Path) -> None:
    """Make `folder` a run's, unless it is something else's."""
    entries = _entries(folder)
    if folder / _OPTIONS_BESIDE_THE_USERS in entries and is_mirror(folder):
        objects.download(folder / _OPTIONS_BESIDE_THE_USERS)
    if _is_file(folder / RECORD):
        return
    if _is_taken(folder, entries):
        raise FileExistsError(f"{folder} exists, and holds something other than a jaxmp run. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if folder / OPTIONS in entries:
        (folder / _OPTIONS_BESIDE_THE_USERS).touch()
    replace_file(folder / RECORD, json_bytes({"written_by": f"jaxmp {__version__}"}))
    if is_mirror(folder):
        objects.for_each(objects.upload, folder.iterdir())


def _is_taken(folder: Path, entries: Sequence[Path]) -> bool:
    if _is_file(folder) or (folder.name == CHECKPOINTS and _is_file(folder.parent / RECORD)):
        return True
    return any(entry.match(pattern) for entry in entries for pattern in (*_RUN_OUTPUTS, *_MODEL_FILES))


def _entries(folder: Path) -> list[Path]:
    if is_mirror(folder):
        return objects.entries(folder)
    return list(folder.iterdir()) if folder.is_dir() else []


def _is_file(file: Path) -> bool:
    return objects.exists(file) if is_mirror(file) else file.is_file()


def check_spares_data(folder: Path, data: Sequence[Path]) -> None:
    """Data may lie in a run's folder, but not among what the run rewrites or removes."""
    for name in (RECORD, METRICS, OPTIONS, CHECKPOINTS, PREDICTIONS):
        check_apart(folder / name, data, "the data")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    claim(folder)
    with holding(folder / ".lock", f"Another process is training in {folder}. Stop it, or choose another folder."):
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        recover_all(folder / CHECKPOINTS)
        yield


def prove_saving(folder: Path, step: int, size: int, hosts: Hosts) -> None:
    """Raise now if the first save after `step`, of at least `size` bytes, would fail. Every process calls it."""
    home = folder / CHECKPOINTS
    if is_mirror(folder):
        hosts.together(lambda: _prove_saving_to_a_store(home / f".trial-{hosts.rank}"))
        return

    def check_room() -> None:
        check_space(home, home, size)
        for path in home.iterdir():
            if path.name.isdecimal() and int(path.name) > step:
                check_destination(path, overwrite=True)

    def write_and_read() -> None:
        wait_until_visible(home, home)
        shares = _trial_shares()
        trial = home / f".trial-{hosts.rank}.partial"
        try:
            with disk_errors(home):
                trial.mkdir()
                checksums = write_store(trial / "store", shares)
                join_stores(trial / "new", [trial / "store"], shares)
            renamed = (trial / "new").rename(trial / "renamed")
            read_store(renamed, checksums)["params.trial"].read()
        except (OSError, ValueError) as error:
            kind = OSError if isinstance(error, OSError) else JaxmpError
            raise kind(f"A trial save in {home} failed, so training has not begun. {error}") from error

    try:
        hosts.on_first(check_room)
        hosts.together(write_and_read)
    finally:
        if hosts.first:
            recover_all(home)


def _prove_saving_to_a_store(trial: Path) -> None:
    try:
        write_checkpoint(trial, _trial_shares(), {}, None, True, Hosts(), only_copy=False)
        read_tensors(trial)["params.trial"].read()
        remove_checkpoint(trial)
    except (OSError, ValueError) as error:
        raise OSError(f"A trial save in {trial.parent} failed, so training has not begun. {error}") from error


def _trial_shares() -> dict[str, Share]:
    return {"params.trial": Share.whole(Tensor.of(np.arange(1024, dtype=np.float32)))}


def plain_values(options: Mapping[str, object]) -> dict[str, Json]:
    """Those of the options that TOML and JSON can both hold."""
    import tomli_w  # here, so that what runs no Trainer works without it

    plain = {}
    for name, value in options.items():
        if isinstance(value, np.generic):
            value = value.item()
        elif isinstance(value, Path):
            value = str(value)
        with suppress(TypeError, ValueError):  # from whichever format cannot hold it
            tomli_w.dumps({name: value})
            if value != ():
                plain[name] = json.loads(json.dumps(value, allow_nan=False))
    return plain


def write_options(folder: Path, options: Mapping[str, Json]) -> None:
    """Write `options.toml`, or another file if the folder had the user's own before it became a run's."""
    import tomli_w

    beside = folder / _OPTIONS_BESIDE_THE_USERS
    with disk_errors(folder):
        text = tomli_w.dumps(options).encode(errors="backslashreplace")
        replace_file(beside if beside.exists() else folder / OPTIONS, text)
