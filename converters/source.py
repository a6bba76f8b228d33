"""Opening any checkpoint, ours or PyTorch's, as a config, lazy tensors and a tokenizer."""

import dataclasses
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from jaxmp.checkpoint.base import as_base
from jaxmp.checkpoint.quantized import as_quantized_base
from jaxmp.checkpoint.weights import check_tensors
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.native import open_native
from jaxmp.converters.peft.ptuning import read_ptuning
from jaxmp.converters.peft.reading import read_peft
from jaxmp.converters.peft.settings import is_peft
from jaxmp.converters.peft.text import with_adapters_tokenizer
from jaxmp.converters.pytorch import open_pytorch
from jaxmp.converters.resolving import NAME_THE_BASE, Location, Overrides, ResolvedSource, resolve_source
from jaxmp.converters.tokens import check_tokenizer_fits
from jaxmp.data.hub import Source
from jaxmp.data.tokenizers.reading import with_chat_template
from jaxmp.nn.provenance import Sources
from jaxmp.nn.setup import Setup
from jaxmp.stores.mirror import place
from jaxmp.types import Json


def open_checkpoint(
    source: Source,
    *,
    config: Mapping[str, object] | None = None,
    tokenizer: object = None,
    tokenizer_family: str | None = None,
    tag: str | None = None,
    adapter: Source | None = None,
    headers_only: bool = False,
) -> Checkpoint:
    """`resolve_source` and then `open_resolved`. `config` supplies or overrides fields."""
    resolved = resolve_source(
        source, config=config, tokenizer=tokenizer, tokenizer_family=tokenizer_family, tag=tag, adapter=adapter
    )
    return open_resolved(resolved, headers_only=headers_only)


def open_resolved(source: ResolvedSource, *, headers_only: bool = False) -> Checkpoint:
    """The base, with its adapter if it has one. With `headers_only`, no weight is read, so none is compared."""
    found = _open_with_adapter(source, headers_only)
    template = source.overrides.chat_template
    if template is None:
        return found
    return dataclasses.replace(found, tokenizer=with_chat_template(found.tokenizer, template))


def _open_with_adapter(source: ResolvedSource, headers_only: bool) -> Checkpoint:
    adapter = source.adapter
    if adapter is None:
        return _open_whole(source.base, source.overrides, headers_only)

    if adapter.manifest is None:
        base = _open_whole(source.base, source.overrides, headers_only).without_adapters()
        read = read_peft if is_peft(adapter.path) else read_ptuning
        found = with_adapters_tokenizer(read(adapter.path, base), adapter.path, source.overrides)
        check_tensors(found.shapes(), found.tensors, adapter.path)
    else:
        # A base on its own may need facts, such as its number of heads, that the adapter has kept.
        kept = Overrides(adapter.manifest["base"].get("config", {}))
        base = _open_whole(source.base, kept, headers_only).without_adapters()
        base = dataclasses.replace(base, quantize=None, quantized={})  # the adapter's manifest decides
        if not headers_only:
            remedy = NAME_THE_BASE if source.base_named_by_adapter else None
            check = partial(as_base, adapter.manifest, folder=adapter.path, base=source.base.name, remedy=remedy)
            tensors, stored = as_quantized_base(adapter.manifest, base.tensors, partial(base.blueprint, Setup()), check)
            base = dataclasses.replace(base, tensors=tensors, quantized=stored)
        found = open_native(adapter.path, adapter.manifest, source.overrides, base)
    sources = Sources(base.sources.base, (adapter.path, *_tokenizer_paths(source.overrides)))
    return dataclasses.replace(found, origin=base.origin, sources=sources)


def _open_whole(location: Location, overrides: Overrides, headers_only: bool) -> Checkpoint:
    if location.manifest is None:
        found = open_pytorch(location.path, location.tag, overrides, headers_only)
    else:
        found = open_native(location.path, location.manifest, overrides)
    if found.tokenizer is not None:
        check_tokenizer_fits(found.tokenizer, found.config)
    sources = Sources((location.path, *found.sources.base), _tokenizer_paths(overrides))
    return dataclasses.replace(found, origin=_origin(location, overrides, found), sources=sources)


def _origin(location: Location, overrides: Overrides, found: Checkpoint) -> dict[str, Json]:
    """What an adapter's manifest notes in order to open this checkpoint again, as its base."""
    pytorch = location.manifest is None
    if location.manifest is not None:
        hub_name = location.manifest.get("hub_name")
    else:
        hub_name = location.name if location.from_hub else None
    fields = dataclasses.asdict(found.config)
    return {
        "source": location.name if location.from_hub else f"{location.path}",
        "tag": found.tag if pytorch else None,
        "pytorch": pytorch,
        "config": {name: value for name, value in fields.items() if name in overrides.fields},
        "hub_name": hub_name,  # under which PyTorch finds the same weights
        "layout": found.converted_from,  # and the form that they have there
        **{name: value for name, value in dataclasses.asdict(location.where).items() if value is not None},
    }


def _tokenizer_paths(overrides: Overrides) -> tuple[Path, ...]:
    given = overrides.tokenizer, overrides.chat_template
    return tuple(place(source) for source in given if isinstance(source, str | os.PathLike))
