"""Writing a folder so that it appears whole or not at all, and replaces nothing that it should not."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from jaxmp.checkpoint import remote
from jaxmp.checkpoint.contents import checkpoint_files
from jaxmp.checkpoint.manifest import MANIFEST
from jaxmp.errors import JaxmpError, some
from jaxmp.stores.mirror import is_mirror


class _WorkingPaths(NamedTuple):
    """What a save keeps beside the folder NAME while it runs. Each is called .NAME.FIELD."""

    partial: Path  # the new checkpoint, or an old one that is being deleted
    replaced: Path  # the old checkpoint, between the two renames
    lock: Path

    @classmethod
    def of(cls, folder: Path) -> "_WorkingPaths":
        return cls(*(folder.with_name(f".{folder.name}.{kind}") for kind in cls._fields))


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raise unless `new_folder` may write `folder`."""
    if is_mirror(folder):
        remote.check_destination(folder, overwrite)
        return
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} already exists, and is a file. Choose another name for the folder.")
    has_entries = folder.exists() and bool(os.listdir(folder))
    if has_entries and not overwrite:
        raise FileExistsError(
            f"{folder} already exists and is not empty. Choose another folder, or replace it with "
            "--overwrite (in Python, overwrite=True)."
        )
    if has_entries and not checkpoint_files(folder):
        raise FileExistsError(
            f"{folder} already exists and holds no checkpoint, so overwrite will not replace it. Choose another folder."
        )
    if folder.exists() and (os.path.ismount(folder) or folder.resolve() == Path.cwd().resolve()):
        raise JaxmpError(
            f"{folder} is a mount point or the current folder, so it cannot be replaced in one step. "
            f"Name a folder inside it, such as {folder / 'model'}."
        )


@contextmanager
def new_folder(folder: Path, overwrite: bool, size: int, *, only_copy: bool) -> Iterator[Path]:
    """Yield a path to build the folder at, of about `size` bytes. It becomes `folder` if all goes well.

    If it is the `only_copy` of its weights, or replaces a checkpoint, it is synced to the disk before the rename.
    """
    if is_mirror(folder):
        with disk_errors(Path(folder)), remote.new_export(folder) as new:
            yield new
        return
    check_destination(folder, overwrite)
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    working = _WorkingPaths.of(target)
    busy = f"Another process is writing {folder}. Wait for it, or choose another folder."
    with holding(working.lock, busy), disk_errors(folder):
        try:
            _recover(target)
            check_destination(folder, overwrite)
            check_space(folder, target.parent, size)
            working.partial.mkdir()
            new = working.partial / "new"
            yield new
            if only_copy or overwrite:
                flush(new)
            if target.exists():
                _check_no_clash(target, new)
                target.rename(working.replaced)
            new.rename(target)
        finally:
            _recover(target)


@contextmanager
def holding(lock: Path, busy: str) -> Iterator[None]:
    """Hold the file `lock`, or raise the message `busy`.

    The system frees the lock of a process that dies, so a lock file that is left over does no harm.
    """
    try:
        held = filelock.FileLock(lock, timeout=0).acquire()
    except filelock.Timeout:
        raise JaxmpError(busy) from None
    with held:
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def recover_all(parent: Path) -> None:
    """Clear up after the saves into `parent` that were killed. No other process may be writing there."""
    for name in os.listdir(parent):
        stem, _, kind = name.removeprefix(".").rpartition(".")
        if name.startswith(".") and stem and kind in _WorkingPaths._fields:
            _recover(parent / stem)
            _WorkingPaths.of(parent / stem).lock.unlink(missing_ok=True)


def remove_checkpoint(folder: Path) -> None:
    """Delete the checkpoint in `folder`. If the user has put other files there, they stay."""
    if is_mirror(folder):
        remote.remove_checkpoint(folder)
        return
    own = checkpoint_files(folder)
    if not any(_others(folder, own)):
        shutil.rmtree(folder.rename(_WorkingPaths.of(folder).partial))
        return
    (folder / MANIFEST).unlink()  # first, so that what is left is never taken for a checkpoint
    for path in own:
        if path.parent.resolve().is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)
    for parent in sorted({path.parent for path in own}, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            parent.rmdir()


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Say so plainly if writing `path` fails for lack of space."""
    try:
        yield
    except (OSError, ValueError) as error:
        # TensorStore reports a failed write as a ValueError that quotes the system's message.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):
                raise _disk_full(path, os.strerror(code).lower()) from error
        raise


def check_space(folder: Path, parent: Path, size: int) -> None:
    disk = shutil.disk_usage(parent)
    if disk.total and disk.free < size:
        raise _disk_full(folder, f"{size / 1e6:,.0f} MB of space needed, {disk.free / 1e6:,.0f} MB free")


def flush(folder: Path) -> None:
    """Sync the folder's files to the disk, so that a power cut after its rename cannot leave it incomplete."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _recover(target: Path) -> None:
    """Finish or undo a replacement, also one that was killed half way."""
    working = _WorkingPaths.of(target)
    shutil.rmtree(working.partial, ignore_errors=True)
    if not working.replaced.exists():
        return
    if not target.exists():
        working.replaced.rename(target)
        return
    _move_users_files(working.replaced, target)
    # Rename it first. Half deleted, it would have lost the index that tells its files from the user's.
    shutil.rmtree(working.replaced.rename(working.partial))


def _move_users_files(old: Path, new: Path) -> None:
    _check_no_clash(old, new)
    for entry in list(_others(old, checkpoint_files(old))):
        destination = new / entry.relative_to(old)
        if not (_is_folder(entry) and destination.is_dir()):
            destination.parent.mkdir(parents=True, exist_ok=True)
            entry.rename(destination)


def _others(folder: Path, own: set[Path]) -> Iterator[Path]:
    """The files, links and empty folders under `folder` that are not the checkpoint's `own`."""
    own_folders = {parent for path in own for parent in path.parents}

    def walk(parent: Path) -> Iterator[Path]:
        for entry in parent.iterdir():
            if _is_folder(entry) and any(entry.iterdir()):
                yield from walk(entry)
            elif entry not in own and entry not in own_folders:
                yield entry

    return walk(folder)


def _check_no_clash(old: Path, new: Path) -> None:
    """Raise if one of the user's files in `old` has no place in `new`."""

    def is_taken(entry: Path) -> bool:
        name = entry.relative_to(old)
        if any((new / parent).is_file() for parent in name.parents):
            return True
        return os.path.lexists(new / name) and not (_is_folder(entry) and (new / name).is_dir())

    clashes = sorted(filter(is_taken, _others(old, checkpoint_files(old))))
    if clashes:
        raise FileExistsError(
            f"The new checkpoint would replace {some(clashes)}, which is no part of the old one. "
            "Move that elsewhere, or choose another folder."
        )


def _is_folder(entry: Path) -> bool:
    return entry.is_dir() and not entry.is_symlink()


def _disk_full(folder: Path, detail: str) -> OSError:
    return OSError(
        f"Cannot write {folder}: the disk is full ({detail}). Earlier checkpoints are unchanged. "
        "Free some space, or choose another disk."
    )
