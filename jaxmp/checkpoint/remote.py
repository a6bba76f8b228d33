"""Checkpoints on an object store, which has neither locks nor a rename of folders.

A checkpoint exists once its manifest does, so that is written last and deleted first. Until then a marker in the
folder says that its files are a save's own, and whose.
"""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxmp.checkpoint.contents import own_files
from jaxmp.checkpoint.manifest import MANIFEST
from jaxmp.data.files import inside
from jaxmp.errors import JaxmpError, some
from jaxmp.stores import objects

_UNFINISHED = ".unfinished"
_REVOKED = b"revoked"  # in place of the token of a save, once its files may be deleted
_JOURNAL = ".replacing.json"
_REPLACEMENT = ".replacement"  # the folder in which an overwriting save is built


def fetch(folder: Path) -> None:
    """Copy a checkpoint's manifest and tokenizer to its mirror, if there is one in `folder`."""
    if objects.exists(folder / MANIFEST):
        objects.for_each(objects.download, [folder / MANIFEST, *objects.files_under(folder / "tokenizer")])


def check_not_being_replaced(folder: Path) -> None:
    if objects.exists(folder / _JOURNAL):
        raise JaxmpError(
            f"A save is replacing {folder}, or was killed while it did. The new checkpoint is whole: "
            f"open {folder / _REPLACEMENT}."
        )


def check_destination(folder: Path, overwrite: bool) -> None:
    names = {path.name for path in objects.entries(folder)}
    has_checkpoint = MANIFEST in names or _JOURNAL in names
    if not names or (_UNFINISHED in names and not has_checkpoint):
        return
    if not overwrite:
        raise FileExistsError(
            f"{folder} already exists and is not empty. Choose another folder, or replace it with "
            "--overwrite (in Python, overwrite=True)."
        )
    if not has_checkpoint:
        raise FileExistsError(
            f"{folder} already exists and holds no jaxmp checkpoint, so overwrite will not replace it. "
            "Choose another folder."
        )


@contextmanager
def new_checkpoint(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a mirror to build the checkpoint in: its arrays on the store, and its other files locally."""
    check_destination(folder, overwrite)
    recover(folder)
    replaces = objects.exists(folder / MANIFEST)
    new = folder / _REPLACEMENT if replaces else folder
    token = uuid.uuid4().hex.encode()
    shutil.rmtree(new, ignore_errors=True)
    objects.write(new / _UNFINISHED, token)
    try:
        yield new
        files = [path for path in new.rglob("*") if path.is_file() and path != new / MANIFEST]
        objects.for_each(objects.upload, files)
        _publish(new, token)
        if replaces:
            _begin_replacing(folder)
    except BaseException:
        shutil.rmtree(new, ignore_errors=True)
        with suppress(OSError):  # the next save will try again
            if objects.read(new / _UNFINISHED) in (token, _REVOKED, None):  # not if another save is under way
                objects.write(new / _UNFINISHED, token)
                recover(folder)
        raise
    objects.delete(new / _UNFINISHED)
    if replaces:
        _finish_replacing(folder)
        shutil.rmtree(folder)
        fetch(folder)


def _publish(folder: Path, token: bytes) -> None:
    """`recover` revokes the token and then looks for the manifest. This does the reverse, so one sees the other."""
    if objects.read(folder / _UNFINISHED) == token:
        objects.upload(folder / MANIFEST)
        if objects.read(folder / _UNFINISHED) == token:
            return
        objects.delete(folder / MANIFEST)
    raise JaxmpError(f"Another process has begun to write {folder}. Wait for it, or choose another folder.")


@contextmanager
def new_export(folder: Path) -> Iterator[Path]:
    """Yield a local path to build a PyTorch checkpoint at. It is then uploaded, with its settings files last."""
    check_export_destination(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
        files = [path for path in folder.rglob("*") if path.is_file()]
        settings = [path for path in files if path.suffix == ".json" or path.name.startswith("latest")]
        objects.for_each(objects.upload, set(files) - set(settings))
        objects.for_each(objects.upload, settings)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def check_export_destination(folder: Path) -> None:
    if objects.entries(folder):
        raise FileExistsError(f"{folder} is not empty, and an export replaces nothing on a store. Choose another.")


def recover(folder: Path) -> None:
    """Finish or undo a save or a removal that was killed. A save that is still running will fail."""
    _finish_replacing(folder)
    if abandoned := objects.files_under(folder / _REPLACEMENT):
        objects.delete(folder / _REPLACEMENT / _UNFINISHED)
        objects.for_each(objects.delete, abandoned)
    noted = objects.read(folder / _UNFINISHED)
    if noted is None:
        return
    was_removal = noted.startswith(b"[")
    if not was_removal:
        objects.write(folder / _UNFINISHED, _REVOKED)
    if not objects.exists(folder / MANIFEST):
        names = json.loads(noted) if was_removal else _names_of_killed_save(folder)
        objects.for_each(objects.delete, _listed(folder, names))
    objects.delete(folder / _UNFINISHED)


def remove_checkpoint(folder: Path) -> None:
    """If the user has put other files there, they stay."""
    objects.write(folder / _UNFINISHED, json.dumps(_own_names(folder)).encode())
    objects.delete(folder / MANIFEST)
    recover(folder)
    shutil.rmtree(folder, ignore_errors=True)


def move_checkpoint(folder: Path, target: Path) -> None:
    names = [name for name in _own_names(folder) if name != MANIFEST]
    _copy(names, folder, target)
    _copy([MANIFEST], folder, target)
    remove_checkpoint(folder)


def _begin_replacing(folder: Path) -> None:
    """From the moment that the journal is written, the new checkpoint counts, and the next save can put it in place."""
    new = folder / _REPLACEMENT
    old_names = _own_names(folder)
    new_names = [name for name in _names_under(new) if name != _UNFINISHED]
    users_files = set(_names_under(folder)) - set(old_names)
    if clashes := sorted(users_files & set(new_names)):
        raise FileExistsError(
            f"The new checkpoint would replace {some(clashes)} in {folder}, which is no part of the old one. "
            "Move that elsewhere, or choose another folder."
        )
    objects.write(folder / _JOURNAL, json.dumps({"old": old_names, "new": new_names}).encode())


def _finish_replacing(folder: Path) -> None:
    """It may be repeated after a kill at any point, because the new files stay until the journal has gone."""
    noted = objects.read(folder / _JOURNAL)
    if noted is None:
        return
    journal = json.loads(noted)
    new = folder / _REPLACEMENT
    objects.delete(folder / MANIFEST)
    _copy([name for name in journal["new"] if name != MANIFEST], new, folder)
    objects.for_each(objects.delete, set(_listed(folder, journal["old"])) - set(_listed(folder, journal["new"])))
    _copy([MANIFEST], new, folder)
    objects.delete(folder / _JOURNAL)
    objects.for_each(objects.delete, objects.files_under(new))


def _copy(names: list[str], source: Path, target: Path) -> None:
    objects.for_each(lambda path: objects.copy(path, target / path.relative_to(source)), _listed(source, names))


def _own_names(folder: Path) -> list[str]:
    present = set(objects.files_under(folder))
    folders = {path.parent for path in present}
    own = present.intersection(own_files(folder, folders.__contains__))
    return sorted(str(path.relative_to(folder)) for path in own)


def _names_of_killed_save(folder: Path) -> list[str]:
    """It has no whole index. But it began in an empty folder, so the folders of its arrays hold only its own."""
    arrays = [name for name in _names_under(folder) if name.startswith(("ocdbt.process_", "d/"))]
    return sorted({*arrays, *_own_names(folder)})


def _names_under(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in objects.files_under(folder)]


def _listed(folder: Path, names: list[str]) -> list[Path]:
    return [inside(folder, name, folder / _JOURNAL) for name in names]
