"""Resolving what a user names as a model, once: downloads, a run's checkpoint, and an adapter's base."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.manifest import MANIFEST, is_checkpoint, read_manifest
from jaxmp.checkpoint.runs import is_run, pick_checkpoint
from jaxmp.converters.files import TensorFile
from jaxmp.converters.layouts import hub, trainer
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names import find_dialect
from jaxmp.converters.peft import ptuning
from jaxmp.converters.peft import settings as peft
from jaxmp.converters.quantized import check_method
from jaxmp.data.hub import AT_THE_TOP, Source, Where, locate, url_in
from jaxmp.data.tokenizers.reading import FILES
from jaxmp.errors import JaxmpError
from jaxmp.paths import local_path
from jaxmp.stores.mirror import is_store_url
from jaxmp.types import Json

NAME_THE_BASE = "Give the base model as the source, and this folder as --adapter (in Python, adapter=)."

_SETTINGS_FILES = ("config.json", "generation_config.json", "params.json", "model_config.json")
# What to fetch from the Hub: all of the first group, and the first of the others that exists.
_DOWNLOADS = (
    (*FILES, *_SETTINGS_FILES, "latest*", "*.chk", MANIFEST, peft.CONFIG),
    ("model.safetensors*", "model-*.safetensors"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
    ("consolidated.*.pth", "mp_rank_*_model_states.pt", "*/mp_rank_*_model_states.pt"),
    ("_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "d/*", "ocdbt.process_*", "tokenizer/*"),
    (peft.WEIGHTS, peft.OLD_WEIGHTS),
)
_ADAPTER_DOWNLOADS = (_DOWNLOADS[0], _DOWNLOADS[-1], *_DOWNLOADS[1:-1])  # its folder may hold a whole model too


@dataclass(frozen=True)
class Location:
    """One checkpoint on this machine, or in a store's mirror."""

    name: str  # as the user or an adapter spelt it
    path: Path  # its folder, or one of PyTorch's files. For a jaxmp run, the chosen checkpoint's folder.
    from_hub: bool
    tag: str | None  # which save of a PyTorch run
    manifest: Mapping[str, Json] | None  # None for PyTorch's and PEFT's files
    where: Where = AT_THE_TOP  # within the Hub repository

    @property
    def is_adapter(self) -> bool:
        """Whether it holds an adapter and no base."""
        if self.manifest is not None:
            return "base" in self.manifest
        if peft.is_peft(self.path):
            return not hub.holds_model(self.path)
        return ptuning.is_prefix_only(self.path)


@dataclass(frozen=True)
class Overrides:
    """What the user supplies in place of a checkpoint's own config fields and tokenizer."""

    fields: Mapping[str, object] = field(default_factory=dict)
    tokenizer: object = None  # anything that `as_tokenizer` takes
    tokenizer_family: str | None = None
    chat_template: Source | None = None  # a file


@dataclass(frozen=True)
class ResolvedSource:
    """Everything that opening a model needs, with no name left to look up. `open_resolved` opens it."""

    base: Location
    overrides: Overrides
    adapter: Location | None = None
    base_named_by_adapter: bool = False


def resolve_source(
    source: Source,
    *,
    config: Mapping[str, object] | None = None,
    tokenizer: object = None,
    tokenizer_family: str | None = None,
    chat_template: Source | None = None,
    tag: str | None = None,
    adapter: Source | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> ResolvedSource:
    """Find the files that `load`'s arguments name, and download those on the Hub. No weight is read."""
    if config is not None and not isinstance(config, Mapping):
        raise JaxmpError(f'config must be a dict of fields, such as {{"num_heads": 8}}, not {type(config).__name__}.')
    overrides = Overrides(MappingProxyType(dict(config or {})), tokenizer, tokenizer_family, chat_template)
    location = _locate(source, tag, Where(revision, subfolder))
    if location.is_adapter:
        if adapter is not None:
            raise JaxmpError(f"{location.path} is an adapter itself. Give its base model as the source.")
        return ResolvedSource(_locate_base_of(location), overrides, location, base_named_by_adapter=True)
    if adapter is None:
        return ResolvedSource(location, overrides)
    return ResolvedSource(location, overrides, _locate_adapter(adapter))


def _locate(
    source: Source, tag: str | None = None, where: Where = AT_THE_TOP, downloads: Sequence[Sequence[str]] = _DOWNLOADS
) -> Location:
    path = _find(source, where, downloads)
    if trainer.saves_in(path):
        save = trainer.pick_save(path, tag)
        if tag is None:
            logging.getLogger("jaxmp").warning(f"Using {save}, the latest save in {path}. --tag chooses another.")
        path = save
        tag = None
    if path.name in (MANIFEST, peft.CONFIG, peft.WEIGHTS):
        path = path.parent
    if is_run(path):
        path = pick_checkpoint(path, tag)
        tag = None
    if tag is not None and (is_checkpoint(path) or peft.is_peft(path)):
        raise JaxmpError(f"{path} is a single checkpoint, which has no tags. Leave out the tag.")
    manifest = read_manifest(path) if is_checkpoint(path) else None
    from_hub = not is_store_url(source) and not local_path(source).exists()
    return Location(str(source), path, from_hub, tag, manifest, where if from_hub else AT_THE_TOP)


def _find(source: Source, where: Where, downloads: Sequence[Sequence[str]]) -> Path:
    if is_store_url(source):
        mirror = fetched(url_in(os.fspath(source), where).removesuffix(f"/{MANIFEST}"))
        if is_run(mirror) or is_checkpoint(mirror):  # its arrays are read in place
            return mirror
    return locate(source, *downloads, where=where, check=_check_supported)


def _check_supported(folder: Path) -> None:
    """Raise on what the settings of a download show, before its weights are fetched."""
    has_config = (folder / "config.json").exists()
    if peft.is_peft(folder) and not has_config:
        peft.read_settings(folder)
    elif has_config and not (folder / MANIFEST).exists():
        settings = Settings.read(folder / "config.json")
        shards = Shards("hf", folder, [TensorFile(folder / "config.json", {})], settings, [], headers_only=True)
        check_method(settings)
        if "model_type" in settings:
            find_dialect(shards)


def _locate_adapter(source: Source) -> Location:
    adapter = _locate(source, downloads=_ADAPTER_DOWNLOADS)
    if not adapter.is_adapter and not peft.is_peft(adapter.path):
        raise JaxmpError(f"{adapter.path} is not an adapter. Give one from save(..., adapter_only=True), or from PEFT.")
    return adapter


def _noted_base(adapter: Location) -> Mapping[str, Json]:
    if adapter.manifest is not None:
        return adapter.manifest["base"]
    if not peft.is_peft(adapter.path):
        return {"source": ptuning.base_of(adapter.path)}
    name, revision = peft.base_of(adapter.path)
    return {"source": name, "revision": revision}


def _locate_base_of(adapter: Location) -> Location:
    folder = adapter.path
    noted = _noted_base(adapter)
    name = noted.get("source")
    if name is None:
        raise JaxmpError(f"{folder} holds only an adapter, and does not say of which model. {NAME_THE_BASE}")
    try:
        revision = None if is_store_url(name) or local_path(name).exists() else noted.get("revision")
        base = _locate(name, noted.get("tag"), Where(revision, noted.get("subfolder")))
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The adapter in {folder} needs its base. {error} If it has moved: {NAME_THE_BASE}"
        ) from error
    if base.is_adapter:
        raise JaxmpError(f"The adapter in {folder} names another adapter as its base. {NAME_THE_BASE}")
    return base
