"""Opening a checkpoint in one of PyTorch's layouts."""

import dataclasses
from pathlib import Path

from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.entries import expand, parts_of
from jaxmp.converters.experts import gather_experts
from jaxmp.converters.joining import join
from jaxmp.converters.layouts import find_shards, meta
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names import find_dialect
from jaxmp.converters.peft.ptuning import split_off_prefix, with_prefix
from jaxmp.converters.quantized import dequantized
from jaxmp.converters.resolving import Overrides
from jaxmp.converters.skeleton import skeleton_of
from jaxmp.converters.tokens import with_tokenizer
from jaxmp.data.tokenizers.reading import has_tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.nn.provenance import Sources


def open_pytorch(path: Path, tag: str | None, overrides: Overrides, headers_only: bool) -> Checkpoint:
    """The checkpoint that `path` belongs to, with its shards joined and its tensors under our paths."""
    shards = dataclasses.replace(find_shards(path, tag), headers_only=headers_only)
    shards = dequantized(shards)
    shards, prefix = split_off_prefix(shards)
    dialect = find_dialect(shards)
    shards = shards.renamed(dialect.rename)
    config = dialect.make_config(shards, overrides.fields)
    shards = shards.without(dialect.left_out(shards.settings))
    if config.num_layers > len(shards.names):
        raise JaxmpError(
            f"The config has {config.num_layers} layers, but {shards.folder} has only {len(shards.names)} tensors."
        )

    # The tokenizer completes the config, so it is read before the model is traced.
    tokenizer_source = _own_tokenizer(shards) if overrides.tokenizer is None else overrides.tokenizer
    config, tokenizer = with_tokenizer(config, overrides.fields, tokenizer_source, overrides.tokenizer_family)

    skeleton = skeleton_of(config)
    parts = parts_of(skeleton.shapes)
    entries = expand(dialect.table(config, shards), parts)
    tensors = join(gather_experts(shards, entries, transposed=dialect.transposes_experts), entries, dialect.buffers)
    if lacking := [name for name in parts if name not in tensors]:
        raise JaxmpError(f"With this config the model has {lacking[0]}, which {dialect.title} files do not hold.")
    # After the join, whose messages say more than "the checksum differs".
    if shards.layout == "meta" and not headers_only:
        meta.verify_shards(shards)
    found = Checkpoint(
        shards.folder,
        dialect.title,
        config,
        tensors,
        tokenizer,
        split=len(shards.ranks),
        tag=shards.tag,
        notices=shards.notices,
        sources=Sources((shards.folder, *shards.tokenizer_folders, shards.ranks[0].path)),
        skeleton=skeleton,
        generation=shards.generation,
        converted_from=dialect.title,
    )
    return with_prefix(found, prefix, shards.folder) if prefix else found


def _own_tokenizer(shards: Shards) -> Path | None:
    """The folder of the tokenizer that came with the weights."""
    for folder in shards.tokenizer_folders:
        if has_tokenizer(folder):
            if shards.layout == "meta" and not shards.headers_only:
                meta.verify_tokenizer(shards, folder)
            return folder
    shards.notices.append(
        f"No tokenizer was found in {shards.folder}, so the model works on ids only. To add one, pass "
        "--tokenizer PATH (in Python, tokenizer=)."
    )
    return None
