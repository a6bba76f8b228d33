"""Folder layouts: where the shards and settings of a PyTorch checkpoint lie."""

import os
import re
from pathlib import Path

from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.runs import is_run, pick_checkpoint
from jaxmp.converters.layouts import hub, megatron, meta, trainer
from jaxmp.converters.layouts.shards import Shards, unwrapped
from jaxmp.data.hub import Source
from jaxmp.data.tokenizers.reading import has_tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.paths import local_path
from jaxmp.stores.mirror import is_store_url

_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".gguf")
# From a pattern for a file's name to why it cannot be read.
_OTHER_FORMATS = {
    r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt|z3_rank_\d+_model_states\.pt": (
        "is a ZeRO-3 file, which holds only flattened slices of the weights. Give the folder with config.json and "
        "`latest`; or join them with the run's zero_to_fp32.py, or save with stage3_gather_16bit_weights_on_model_save"
    ),
    r"(bf16_)?zero_pp_rank_.*_optim_states\.pt": (
        "holds optimiser state, and there is no mp_rank_NN_model_states.pt beside it. Copy those files too"
    ),
    r".*\.gguf": "is a GGUF file, a format for quantised weights. Use the original checkpoint",
    r"config\.json|params\.json|model_config\.json": "has no weight files beside it. Download them too",
}


def find_shards(path: Path, tag: str | None) -> Shards:
    """The checkpoint that a folder, a tag folder or one of its files belongs to."""
    folder = path if path.is_dir() else path.parent
    file = path if not path.is_dir() and path.suffix in _WEIGHT_SUFFIXES else None
    if file is None or not _other_format([file]):
        # A Trainer under DeepSpeed saves the model beside DeepSpeed's own files.
        prefers_hub = file is None and tag is None and (folder / "latest").exists() and hub.holds_model(folder)
        for find in (hub.find,) if prefers_hub else (megatron.find, meta.find, hub.find):
            shards = find(folder, file, tag)
            if shards is None:
                continue
            if tag is not None and shards.tag != tag:
                raise JaxmpError(f"{path} has no tag folder {tag!r}. Give the run's folder, or leave out the tag.")
            return shards.renamed(unwrapped)
    nearby = [file] if file else [*sorted(folder.glob("*")), *sorted(folder.glob("*/*rank_*.pt"))]
    raise JaxmpError(
        _other_format(nearby)
        or f"{path} is not a checkpoint in a known layout. Give the folder that holds config.json (Hugging Face), "
        "params.json (Meta), or mp_rank_NN_model_states.pt or `latest` (GLM, SwissArmyTransformer, DeepSpeed)."
    )


def _other_format(paths: list[Path]) -> str | None:
    for pattern, problem in _OTHER_FORMATS.items():
        for path in paths:
            if re.fullmatch(pattern, path.name):
                return f"{path} {problem}."
    return None


def tokenizer_home(source: Source) -> tuple[Source, str | None]:
    """Where the tokenizer of a checkpoint lies, and its architecture where the layout shows it."""
    if is_store_url(source):
        mirror = fetched(source)
        return (pick_checkpoint(mirror) if mirror.exists() else source), None
    if not isinstance(source, str | os.PathLike) or not local_path(source).is_dir():
        return source, None
    folder = local_path(source)
    if is_run(folder):
        return pick_checkpoint(folder), None
    if trainer.saves_in(folder) and not has_tokenizer(folder):
        return trainer.pick_save(folder, None), None
    # Meta's downloads, and tag folders, have it one level up.
    nested = any(folder.glob("consolidated.*.pth")) or any(folder.glob("mp_rank_*.pt"))
    if nested and not has_tokenizer(folder) and has_tokenizer(folder.parent):
        folder = folder.parent
    # GLM's vocabulary files can be plain GPT-2's or BERT's, and only its runs have this tracker.
    architecture = "glm" if (folder / megatron.GLM_TRACKER).exists() else None
    return folder, architecture
