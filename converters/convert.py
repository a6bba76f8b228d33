"""Writing an opened checkpoint, as ours or in a PyTorch layout."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxmp.checkpoint.folder import new_folder
from jaxmp.checkpoint.format import write_checkpoint
from jaxmp.checkpoint.shares import Share
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.entries import expand, parts_of
from jaxmp.converters.experts import scatter_experts
from jaxmp.converters.layouts import hub, megatron, meta
from jaxmp.converters.layouts.generation import GENERATION
from jaxmp.converters.names import dialect_for
from jaxmp.converters.names.dialect import Dialect
from jaxmp.converters.peft import ptuning
from jaxmp.converters.peft.writing import base_name, plan_peft, write_peft
from jaxmp.converters.splitting import Cut, check_split, split
from jaxmp.data.files import write_json
from jaxmp.data.tokenizers.export import export_files
from jaxmp.errors import JaxmpError, some
from jaxmp.models.config import Config
from jaxmp.sharding.hosts import Hosts
from jaxmp.tensor import Tensor

Progress = Callable[[int], object]  # called with the bytes of each tensor as it is read


@dataclass(frozen=True)
class Conversion:
    """A conversion that has passed every check that needs no writing. `write(folder, overwrite, progress)` does it."""

    title: str  # of the layout that it writes
    size: int  # in bytes
    write: Callable[[Path, bool, Progress], None]
    notices: list[str] = field(default_factory=list)


def plan_import(source: Checkpoint) -> Conversion:
    """Writing `source` as a jaxmp checkpoint."""
    description: dict[str, object] = {
        "architecture": source.config.architecture,
        "config": source.config.to_dict(),
    }
    if source.tag:
        description["tag"] = source.tag
    if source.generation:
        description["generation_config"] = source.generation
    if source.converted_from:
        description["converted_from"] = source.converted_from
    if source.quantize:
        description["quantize"] = source.quantize
    if source.adapted:
        description |= source.adapted
    elif hub_name := source.origin.get("hub_name"):
        description["hub_name"] = hub_name

    experts = {path for path, part in parts_of(source.shapes()).items() if part.holds_experts}

    def write(folder: Path, overwrite: bool, progress: Progress) -> None:
        tensors = _reporting(source.tensors, progress)
        shares = {path: Share.whole(tensor, holds_experts=path in experts) for path, tensor in tensors.items()}
        write_checkpoint(folder, shares, description, source.tokenizer, overwrite, Hosts(), only_copy=False)

    return Conversion("jaxmp", _size(source.tensors), write)


def plan_export(source: Checkpoint, target: str, count: int) -> Conversion:
    """Writing `source` in `count` shards of the PyTorch layout `target`, a value of --to."""
    if target in ("hf", "peft") and count != 1:
        raise JaxmpError("Hugging Face checkpoints are not split by rank. Leave out --mp, or use --mp 1.")
    if target == "peft":
        return _plan_prefix(source) if ptuning.has_only_a_prefix(source) else _plan_adapter(source)
    notices = []
    if source.quantize:
        notices.append(f"The weights are the numbers that their {source.quantize} codes stand for, as in training.")
        source = source.rounded()
    if source.adapted:
        source = source.merged()
        notices += _merge_notices(main_dtype(source.params))
    config = source.config
    dialect = dialect_for(config, target)
    settings = dialect.write_config(config, count)
    cuts = _cuts(source, dialect)
    check_split(cuts, count, dialect.title)

    dtype = main_dtype(source.params)
    buffers = {name: Tensor.of(value.astype(dtype)) for name, value in dialect.write_buffers(config).items()}
    ranks = [_as_stored(tensors, cuts, dialect) | buffers for tensors in split(cuts, source.tensors, count)]
    size = sum(map(_size, ranks))

    def write(folder: Path, overwrite: bool, progress: Progress) -> None:
        shards = [_reporting(tensors, progress) for tensors in ranks]
        with new_folder(folder, overwrite, size, only_copy=False) as new:
            new.mkdir()
            _write_tokenizer(source, new, for_hub=target == "hf")
            if dialect.layout == "hf":
                hub.write(new, shards[0], settings | {"torch_dtype": dtype.name})
                _write_generation(source, new)
            elif dialect.layout == "meta":
                meta.write(new, shards, settings)
            else:
                megatron.write(new, shards, settings, source.tag, glm=target == "glm")

    return Conversion(dialect.title, size, write, notices + dialect.export_notices(config))


def main_dtype(tensors: Mapping[str, Tensor]) -> np.dtype:
    """The dtype that holds the most bytes."""
    sizes: Counter[np.dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__)


def _merge_notices(dtype: np.dtype) -> list[str]:
    notices = ["The LoRA adapters are merged into the weights. For the adapters alone, use --to peft."]
    if dtype.itemsize == 2:
        notices.append(f"The sums are rounded to {dtype.name}, which changes the outputs. --dtype float32 does not.")
    return notices


def _cuts(source: Checkpoint, dialect: Dialect[Config]) -> list[Cut]:
    """Each tensor that the export holds. Together they must hold every parameter."""
    config, parts = source.config, parts_of(source.shapes())
    entries = [entry for entry in expand(dialect.table(config), parts) if entry.written]
    exported = {part.path for entry in entries for part in entry.parts}
    if left_out := sorted(parts.keys() - exported):
        raise JaxmpError(f"{dialect.title} has no place for {some(left_out)}. Choose another value of --to.")
    return [Cut(entry, dialect.split_axis(config, entry.name, entry.parts[0].split_axis)) for entry in entries]


def _as_stored(tensors: Mapping[str, Tensor], cuts: list[Cut], dialect: Dialect[Config]) -> dict[str, Tensor]:
    """One rank's `tensors` under the names, and with the experts in the form, that the framework's files have."""
    scattered = scatter_experts(tensors, [cut.entry for cut in cuts], transposed=dialect.transposes_experts)
    return {dialect.export_name(name): tensor for name, tensor in scattered.items()}


def _plan_adapter(source: Checkpoint) -> Conversion:
    tensors, settings = plan_peft(source)

    def write(folder: Path, overwrite: bool, progress: Progress) -> None:
        with new_folder(folder, overwrite, _size(tensors), only_copy=False) as new:
            new.mkdir()
            write_peft(new, _reporting(tensors, progress), settings)
            _write_tokenizer(source, new, for_hub=True)
            _write_generation(source, new)

    notices = []
    if source.quantize:
        notices.append(f"The adapter was trained on {source.quantize} weights, so its base should be quantised too.")
    if not settings["base_model_name_or_path"]:
        notices.append(
            "The base has no Hub name or PyTorch folder to note. Export it too, and use PeftModel.from_pretrained."
        )
    return Conversion("PEFT LoRA adapter", _size(tensors), write, notices)


def _plan_prefix(source: Checkpoint) -> Conversion:
    tensors = ptuning.plan_ptuning(source)

    def write(folder: Path, overwrite: bool, progress: Progress) -> None:
        with new_folder(folder, overwrite, _size(tensors), only_copy=False) as new:
            new.mkdir()
            ptuning.write_ptuning(new, _reporting(tensors, progress), base_name(source))
            _write_tokenizer(source, new, for_hub=True)

    notice = "A prefix is written for ChatGLM's own code, which loads it into model.transformer.prefix_encoder."
    return Conversion("P-tuning v2 prefix", _size(tensors), write, [notice])


def _write_generation(source: Checkpoint, folder: Path) -> None:
    """The source's own settings for generation, with the model's present token ids."""
    settings = dict(source.generation)
    stops = source.config.eos_token_id
    if stops:
        settings["eos_token_id"] = list(stops) if len(stops) > 1 else stops[0]
    for name in ("bos_token_id", "pad_token_id", "decoder_start_token_id"):
        if (index := getattr(source.config, name, None)) is not None:
            settings[name] = index
    if stops or source.generation:
        write_json(folder / GENERATION, settings)


def _write_tokenizer(source: Checkpoint, folder: Path, *, for_hub: bool) -> None:
    if source.tokenizer is not None:
        for name, data in export_files(source.tokenizer, for_hub=for_hub).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)


def _size(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _reporting(tensors: Mapping[str, Tensor], progress: Progress) -> dict[str, Tensor]:
    """The same tensors, each of which calls `progress` when it is read."""

    def report(array: np.ndarray) -> np.ndarray:
        progress(array.nbytes)
        return array

    return {name: tensor.convert(report, tensor.dtype) for name, tensor in tensors.items()}
