"""Listing, copying and deleting a store's objects. Each is named by its path in a mirror."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jaxmp.errors import JaxmpError
from jaxmp.internals import store_client
from jaxmp.stores.mirror import url_of

if TYPE_CHECKING:
    from etils import epath

_PARALLEL_REQUESTS = 16
_COPY_BYTES = 32 * 2**20


# These ask the client, because a path's `exists` and `is_dir` may answer False when a request fails.


def exists(path: Path) -> bool:
    """Whether there is an object of exactly this name."""
    with _remote(path), suppress(FileNotFoundError):
        return store_client(url_of(path)).info(url_of(path))["type"] == "file"
    return False


def entries(folder: Path) -> list[Path]:
    """The objects and folders directly in `folder`."""
    with _remote(folder), suppress(FileNotFoundError):
        return _paths_of(store_client(url_of(folder)).ls(url_of(folder), detail=False), folder)
    return []


def files_under(folder: Path) -> list[Path]:
    with _remote(folder), suppress(FileNotFoundError):
        return _paths_of(store_client(url_of(folder)).find(url_of(folder)), folder)
    return []


def _paths_of(keys: Iterable[str], folder: Path) -> list[Path]:
    top = url_of(folder).partition("://")[2] + "/"
    names = [key.removeprefix(top) for key in keys if key.startswith(top)]
    # A key may be any text. Those that are no file's name would lead out of the mirror, or only mark a folder.
    return sorted(folder / name for name in names if not {"", ".", ".."} & set(name.split("/")))


def read(path: Path) -> bytes | None:
    """None if there is no such object."""
    with _remote(path) as remote, suppress(FileNotFoundError):
        return remote.read_bytes()
    return None


def write(path: Path, data: bytes) -> None:
    with _remote(path) as remote:
        remote.write_bytes(data)


def download(path: Path) -> None:
    with _remote(path) as remote, remote.open("rb") as source:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as target:
            shutil.copyfileobj(source, target, _COPY_BYTES)


def upload(path: Path) -> None:
    """The object appears whole or not at all."""
    with _remote(path):
        store_client(url_of(path)).put_file(str(path), url_of(path))


def delete(path: Path) -> None:
    with _remote(path), suppress(FileNotFoundError):
        store_client(url_of(path)).rm_file(url_of(path))


def copy(source: Path, target: Path) -> None:
    """Within the store."""
    with _remote(source):
        store_client(url_of(source)).cp_file(url_of(source), url_of(target))


def for_each(action: Callable[[Path], None], paths: Iterable[Path]) -> None:
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(action, paths))


def tensorstore_spec(folder: Path) -> dict[str, object]:
    scheme, _, rest = url_of(folder).partition("://")
    bucket, _, path = rest.partition("/")
    spec: dict[str, object] = {"driver": {"s3": "s3", "gs": "gcs"}[scheme], "bucket": bucket, "path": f"{path}/"}
    if scheme == "s3":
        # TensorStore reads AWS's credentials, but not the settings that name another server.
        with _remote(folder):
            server = store_client(url_of(folder)).s3.meta
        if not server.endpoint_url.endswith(".amazonaws.com"):
            spec |= {"endpoint": server.endpoint_url, "aws_region": server.region_name or "us-east-1"}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # or it logs an error for each file of credentials that is absent
            spec["aws_credentials"] = {"type": "environment"}
    return spec


@contextmanager
def _remote(path: Path) -> Iterator["epath.Path"]:
    from etils import epath

    try:
        store_client(url_of(path)).invalidate_cache()  # TensorStore and other hosts write without its knowledge
        yield epath.Path(url_of(path))
    except ImportError as error:
        raise JaxmpError('Object stores need further packages. Install the extra: pip install ".[stores]"') from error
    except JaxmpError:
        raise
    except Exception as error:  # the clients' errors share no base class
        raise OSError(
            f"Cannot use {path} ({error or type(error).__name__}). Check that the bucket exists, and your "
            "credentials and network."
        ) from error
