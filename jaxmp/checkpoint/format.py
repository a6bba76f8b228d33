"""The checkpoint folder: an Orbax checkpoint, with `jaxmp.json` and the tokenizer's files inside it."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path

from jaxmp.checkpoint.checksums import file_checksum, tensor_checksum, verify_file
from jaxmp.checkpoint.folder import disk_errors, flush, new_folder
from jaxmp.checkpoint.manifest import FORMAT_VERSION as FORMAT_VERSION
from jaxmp.checkpoint.manifest import MANIFEST, manifest_bytes, read_manifest
from jaxmp.checkpoint.reader import read_store, read_tensors
from jaxmp.checkpoint.remote import new_checkpoint
from jaxmp.checkpoint.shares import Share
from jaxmp.checkpoint.writeback import start_writeback
from jaxmp.checkpoint.writer import join_stores, write_store
from jaxmp.data.files import read_bytes
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.reading import SAVED_SETTINGS, has_tokenizer, open_tokenizer, save_tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.sharding.hosts import Hosts
from jaxmp.stores.mirror import is_mirror

_SHARING_DELAY = 70  # seconds; NFS remembers a folder's entries for up to 60


def write_checkpoint(
    folder: Path,
    shares: Mapping[str, Share],
    description: Mapping[str, object],
    tokenizer: Tokenizer | None,
    overwrite: bool,
    hosts: Hosts,
    *,
    only_copy: bool,
) -> None:
    """Write a checkpoint, with `description` in its manifest.

    Every process of `hosts` calls it, with its own shares. It runs nothing on the devices, so any thread may call it.
    """
    size = sum(share.nbytes for share in shares.values())
    checksums: dict[str, str] = {}
    building = ExitStack()  # in the first process, it holds the folder under construction

    def begin() -> str:
        if is_mirror(folder):
            return str(building.enter_context(new_checkpoint(folder, overwrite)).relative_to(folder))
        return str(building.enter_context(new_folder(folder, overwrite, size, only_copy=only_copy)))

    def store_of(rank: int) -> Path:
        if is_mirror(folder):  # nothing can be moved there, so it is written where Orbax would have it
            return new / f"ocdbt.process_{hosts.ranks.index(rank)}"
        return new.with_name(f"store.{rank}")

    def write() -> dict[str, str]:
        wait_until_visible(new.parent, folder)
        store = store_of(hosts.rank)
        with disk_errors(folder):
            with start_writeback(store) if only_copy and not is_mirror(folder) else nullcontext():
                found = write_store(store, shares)
            if not hosts.first:  # the first process syncs the whole folder, but only what its own host has cached
                flush(store)
        return found

    def join() -> None:
        with disk_errors(folder):
            join_stores(new, [store_of(rank) for rank in hosts.ranks], shares)

    def read_back() -> dict[str, str]:
        """No process holds a tensor that is sharded over several, so they take turns to read those from the disk."""
        unknown = [path for path in shares if path not in checksums]
        own = unknown[hosts.ranks.index(hosts.rank) :: len(hosts)]
        if not own:
            return {}
        wait_until_visible(new, folder)
        tensors = read_store(new, {})
        return {path: tensor_checksum(tensors[path].read()) for path in own}

    def finish() -> None:
        # The rename happens here, so that every process learns whether it succeeded.
        with building.pop_all():
            manifest = {**description, "tensor_checksums": {path: checksums[path] for path in shares}}
            if tokenizer is not None:
                manifest["tokenizer_checksums"] = _write_tokenizer(tokenizer, new / "tokenizer")
            (new / MANIFEST).write_bytes(manifest_bytes(manifest))

    with building:
        new = folder / hosts.on_first(begin)  # an absolute path, or one within each host's own mirror
        for found in hosts.together(write):
            checksums.update(found)
        hosts.on_first(join)
        for found in hosts.together(read_back):
            checksums.update(found)
        hosts.on_first(finish)


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> dict[str, str]:
    """Returns the checksums of its files."""
    save_tokenizer(tokenizer, folder)
    return {name: file_checksum((folder / name).read_bytes()) for name in sorted([*tokenizer.files, SAVED_SETTINGS])}


def wait_until_visible(made: Path, folder: Path) -> None:
    """Wait for `made`, which another host made while saving `folder`. A network file system may be slow to show it."""
    deadline = time.monotonic() + _SHARING_DELAY
    while not is_mirror(made) and not made.is_dir():
        if time.monotonic() > deadline:
            raise JaxmpError(f"This host cannot see {folder.parent}. Save to a file system that all hosts share.")
        time.sleep(0.5)


def verify_tokenizer(folder: Path) -> None:
    for name, recorded in read_manifest(folder).get("tokenizer_checksums", {}).items():
        file = folder / "tokenizer" / name
        verify_file(folder, f"tokenizer/{name}", read_bytes(file) if file.exists() else b"", recorded)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    verify_tokenizer(folder)
    home = folder / "tokenizer"  # it may hold nothing but the user's files
    return open_tokenizer(home) if (home / SAVED_SETTINGS).exists() or has_tokenizer(home) else None


def is_whole(folder: Path) -> bool:
    """Whether all of the checkpoint can be read, and matches the checksums that it has."""
    try:
        verify_tokenizer(folder)
        for tensor in read_tensors(folder).values():
            tensor.read()
    except (JaxmpError, OSError):
        return False
    return True
