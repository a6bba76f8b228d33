"""Writing an Orbax checkpoint: each process streams its shards into a store of its own, and one joins the stores.

Orbax's own handlers would need every layer as a separate device array, all at once.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import tensorstore as ts

from jaxmp.checkpoint.checksums import RunningChecksum
from jaxmp.checkpoint.reader import read_store
from jaxmp.checkpoint.shares import Share
from jaxmp.checkpoint.store import file_store, plain_path
from jaxmp.errors import JaxmpError, some
from jaxmp.imports import root_logger_kept
from jaxmp.internals import ORBAX_INLINE_BYTES, make_orbax_checkpoint, orbax_store_config
from jaxmp.stores.mirror import is_mirror

# Reading runs ahead of writing by at most this many bytes, or by one piece if that is larger.
_MOST_BYTES_IN_FLIGHT = 96 * 2**20
# A reader fetches whole chunks, so small ones let each process read little more than its own shards.
_MOST_CHUNK_BYTES = 4 * 2**20
_CHUNK_DIVISORS = (2, 3, 5, 7, 11, 13, 17, 19, 23)
_CRC_BYTES = 4  # at the end of each chunk


def write_store(folder: Path, shares: Mapping[str, Share]) -> dict[str, str]:
    """Write this process's pieces as Zarr arrays in an OCDBT store. Returns the checksums of its whole tensors."""
    if not is_mirror(folder):
        folder.mkdir(exist_ok=True)
    # Syncing to the disk after each array would stall the stream. The caller does so once, at the end.
    context = ts.Context({"file_io_sync": False, "cache_pool": {"total_bytes_limit": 0}})
    store = _open_store(folder, context)
    creating = {
        path: ts.open(_array_spec(share), kvstore=store / f"{path}/", context=context, create=True)
        for path, share in shares.items()
    }
    checksums = {}
    writes = _Writes()
    # Each commit leaves a copy of the index behind, so the small arrays that live in it are committed last, together.
    inlined = ts.Transaction(atomic=True)
    try:
        for path, share in shares.items():
            array = creating[path].result()
            pieces = share.pieces_to_write(_chunk_shape(share))
            piece_bytes = share.nbytes // len(pieces) if share.is_whole else share.block_bytes
            checksum = RunningChecksum()
            for index, read in pieces:
                writes.make_room(piece_bytes)
                values = np.asarray(read(), order="C")
                if share.block_bytes <= ORBAX_INLINE_BYTES:
                    array.with_transaction(inlined)[index].write(values).result()
                else:
                    writes.start(array[index], values)
                if share.is_whole:
                    checksum.add(values)
                del values  # or it would be held while the next piece is read
            if share.is_whole:
                checksums[path] = checksum.result()
        writes.finish()
        inlined.commit_sync()
    finally:
        # After a failure, no write may outlive the removal of the half-made folder.
        for future in (*creating.values(), *writes.unfinished()):
            with suppress(Exception):
                future.result()
    return checksums


@root_logger_kept()
def join_stores(folder: Path, stores: Sequence[Path], shares: Mapping[str, Share]) -> None:
    """Make the new folder `folder` the Orbax checkpoint of the stores, as a tree nested by the dotted paths."""
    if is_mirror(folder):
        _join_on_a_store(folder, stores, shares)
    else:
        make_orbax_checkpoint(plain_path(folder.parent) / folder.name, stores, shares)
    lost = sorted(set(shares) - set(read_store(folder, {})))
    if lost:
        raise JaxmpError(f"Orbax did not store {some(lost)} in {folder}. Use plain letters in attribute names.")


def _open_store(folder: Path, context: ts.Context) -> ts.KvStore:
    config = orbax_store_config(_CRC_BYTES)
    spec = {"driver": "ocdbt", "base": file_store(folder), "config": config, "assume_config": True}
    return ts.KvStore.open(spec, context=context).result()


def _join_on_a_store(folder: Path, stores: Sequence[Path], shares: Mapping[str, Share]) -> None:
    """The `stores` lie in `folder` already. Its index refers to their data, so nothing large is copied."""
    context = ts.Context()
    merging = ts.Transaction(atomic=True)
    root = _open_store(folder, context).with_transaction(merging)
    for store in stores:
        _open_store(store, context).experimental_copy_range_to(root).result()
    merging.commit_sync()
    # Orbax writes its metadata to the mirror. That depends only on the arrays' names.
    folder.parent.mkdir(parents=True, exist_ok=True)
    make_orbax_checkpoint(plain_path(folder.parent) / folder.name, [], shares)


class _Writes:
    """The writes in progress. Each holds its values in memory until it is done."""

    def __init__(self) -> None:
        self._pending: deque[tuple[int, ts.Future[None]]] = deque()
        self._bytes = 0

    def start(self, target: ts.TensorStore, values: np.ndarray) -> None:
        write = target.write(values, can_reference_source_data_indefinitely=True)
        self._pending.append((values.nbytes, write.commit))
        self._bytes += values.nbytes

    def make_room(self, size: int) -> None:
        while self._pending and self._bytes + size > _MOST_BYTES_IN_FLIGHT:
            self._finish_oldest()

    def finish(self) -> None:
        while self._pending:
            self._finish_oldest()

    def unfinished(self) -> "list[ts.Future[None]]":
        return [future for _, future in self._pending]

    def _finish_oldest(self) -> None:
        size, future = self._pending.popleft()
        self._bytes -= size
        future.result()


def _array_spec(share: Share) -> dict[str, object]:
    metadata = {
        "shape": list(share.shape),
        "data_type": share.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": _chunk_shape(share)}},
        # Weights hardly compress, and trying is the slowest part of a save.
        # Each chunk's CRC serves the readers that never see a whole tensor: stock Orbax, and one host of several.
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    return {"driver": "zarr3", "metadata": metadata, "store_data_equal_to_fill_value": True}


def _chunk_shape(share: Share) -> list[int]:
    """The block, cut along its longest dimensions until it is small enough or cannot be cut.

    Experts are cut apart first, so that reading one of them does not fetch all the others.
    """
    chunk = list(share.block)
    while math.prod(chunk) * share.dtype.itemsize > _MOST_CHUNK_BYTES:
        cuts = {}
        for dim, size in enumerate(chunk):
            parts = _fewest_parts(size, is_sharded=share.block[dim] != share.shape[dim])
            if parts is not None:
                cuts[dim] = parts
        if not cuts:
            break
        dim = 0 if share.holds_experts and 0 in cuts else max(cuts, key=chunk.__getitem__)
        chunk[dim] = math.ceil(chunk[dim] / cuts[dim])
    return chunk


def _fewest_parts(size: int, *, is_sharded: bool) -> int | None:
    """A sharded dimension must be cut evenly, or a chunk would reach into another process's block."""
    for parts in _CHUNK_DIVISORS:
        if parts <= size and (size % parts == 0 or not is_sharded):
            return parts
    return None
