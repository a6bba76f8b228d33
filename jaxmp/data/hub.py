"""Turning a source, a path, a store's URL or a Hugging Face Hub name, into a local path."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxmp.data.files import inside
from jaxmp.errors import JaxmpError
from jaxmp.stores import objects
from jaxmp.stores.mirror import is_store_url, place

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Where:
    """Which version of a Hub repository, and which folder of it or of a local path."""

    revision: str | None = None
    subfolder: str | None = None


AT_THE_TOP = Where()


def locate(
    source: Source, *patterns: Sequence[str], where: Where = AT_THE_TOP, check: Callable[[Path], None] | None = None
) -> Path:
    """The path `source`, or else a download of the Hub model or the store's folder of that name.

    The files that match the first group of `patterns` are always downloaded, and `check` then gets their folder. The
    further groups are alternatives: each is fetched only if those before it matched nothing.
    """
    if not isinstance(source, str | os.PathLike):
        raise JaxmpError(f"The source must be a path or a Hub name, not {type(source).__name__}.")
    if is_store_url(source):
        return _from_a_store(os.fspath(source), patterns, where, check)
    path = place(source)
    if path.exists():
        if where.revision is not None:
            raise JaxmpError(f"{path} is a local path, which has no revisions. Leave out the revision.")
        return _folder_in(path, where, str(source))
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"{path} does not exist. Give a checkpoint's folder, or a Hub name (owner/model).")

    always, *alternatives = patterns
    folder = _folder_in(_download(source, always, where), where, source)
    if check is not None:
        check(folder)
    for group in alternatives:
        folder = _folder_in(_download(source, [*always, *group], where), where, source)
        if any(any(folder.glob(pattern)) for pattern in group):
            break
    return folder


def url_in(url: str, where: Where) -> str:
    if where.revision is not None:
        raise JaxmpError(f"{url} is on a store, which has no revisions. Leave out the revision.")
    return url if where.subfolder is None else f"{url.rstrip('/')}/{where.subfolder}"


def _from_a_store(
    url: str, patterns: Sequence[Sequence[str]], where: Where, check: Callable[[Path], None] | None
) -> Path:
    """A URL that names one file stands for its folder too, whose other files belong with it."""
    path = place(url_in(url, where))
    is_file = objects.exists(path)
    folder = path.parent if is_file else path
    files = objects.entries(folder) if is_file else objects.files_under(folder)
    if not files:
        raise FileNotFoundError(f"{path} does not exist. Check the bucket and the name.")

    def matching(group: Sequence[str]) -> list[Path]:
        return [file for file in files if any(_matches(file.relative_to(folder), pattern) for pattern in group)]

    always, *alternatives = map(matching, patterns)
    folder.mkdir(parents=True)
    objects.for_each(objects.download, always)
    if check is not None:
        check(folder)
    weights = next((group for group in alternatives if path in group), None) or next(filter(None, alternatives), [])
    named = [path] if is_file else []
    objects.for_each(objects.download, {*weights, *named} - set(always))
    return path


def _matches(name: Path, pattern: str) -> bool:
    return len(name.parts) == len(Path(pattern).parts) and name.match(pattern)


def _folder_in(top: Path, where: Where, name: str) -> Path:
    if where.subfolder is None:
        return top
    folder = inside(top, where.subfolder, "subfolder")
    if not folder.is_dir():
        raise FileNotFoundError(f"{name} has no folder {where.subfolder!r} with a model in it. Check the subfolder.")
    return folder


def _download(name: str, patterns: Sequence[str], where: Where) -> Path:
    """The top of the repository's copy."""
    prefix = f"{glob.escape(where.subfolder.strip('/'))}/" if where.subfolder else ""
    try:
        return _snapshot(name, [prefix + pattern for pattern in patterns], where.revision)
    except Exception as error:  # the Hub's and its HTTP client's errors share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        raise FileNotFoundError(
            f"{name} does not exist here, and could not be downloaded from the Hugging Face Hub ({reason:.800}). "
            "Check the path or name and the network; for a gated model, run `hf auth login`."
        ) from error


def _snapshot(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """A progress bar that appears after two seconds, so that files in the cache show none."""

        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "delay": 2})

    top = huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=list(patterns), tqdm_class=DelayedBar
    )
    return Path(top)
