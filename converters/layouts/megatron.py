"""THUDM/GLM, SwissArmyTransformer and DeepSpeed: a tracker file, and `<tag>/mp_rank_NN_model_states.pt`.

A run's folder has a tag folder for each save, and its tracker file holds the name of the latest.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxmp.converters.files import TensorFile
from jaxmp.converters.files.torch_reader import read_torch
from jaxmp.converters.files.torch_writer import write_torch
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards, read_ranks
from jaxmp.data.files import inside, read_text, write_json
from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor

GLM_TRACKER = "latest_checkpointed_iteration.txt"
_DEEPSPEED_TRACKER = "latest"
# After fine-tuning the two can disagree. GLM's code follows the first.
_TRACKERS = (GLM_TRACKER, _DEEPSPEED_TRACKER)
_SHARD = r"mp_rank_(\d+)_model_states\.pt"
_SHARD_GLOB = "mp_rank_*_model_states.pt"
_SETTINGS = "model_config.json"


def find(folder: Path, file: Path | None, tag: str | None) -> Shards | None:
    if file is not None and not file.match(_SHARD_GLOB):
        # A whole model that someone renamed, unless another layout's settings lie beside it.
        other_settings = (folder / "config.json").exists() or (folder / "params.json").exists()
        if file.suffix == ".safetensors" or other_settings:
            return None
        return _in_own_folder(folder, [read_torch(file)], [])

    notices: list[str] = []
    weights = folder if file is not None else _tag_folder(folder, tag, notices)
    if weights is None:
        return None
    ranks = read_ranks(weights, _SHARD)
    if not ranks:
        return None
    if weights == folder:
        return _in_own_folder(folder, ranks, notices)
    return _shards(ranks, [weights, folder], tag or weights.name, notices)


def write(
    folder: Path, ranks: Sequence[Mapping[str, Tensor]], settings: Mapping[str, object], tag: str | None, *, glm: bool
) -> None:
    """With `glm`, also what THUDM/GLM's own code reads: the iteration and the split in each shard, and its tracker."""
    # GLM's change_mp.py and SwissArmyTransformer both need a number.
    if not (tag and tag.isascii() and tag.isdigit() and len(tag) < 18):
        tag = "1"
    (folder / tag).mkdir()
    facts = {"iteration": int(tag), "mp_world_size": len(ranks), "dp_world_size": 1} if glm else {}
    paths = [folder / tag / f"mp_rank_{rank:02d}_model_states.pt" for rank in range(len(ranks))]
    write_torch({path: {"module": tensors, **facts} for path, tensors in zip(paths, ranks, strict=True)})
    if settings:
        write_json(folder / _SETTINGS, settings)
    (folder / _DEEPSPEED_TRACKER).write_text(tag)
    if glm:
        (folder / GLM_TRACKER).write_text(tag)


def _in_own_folder(folder: Path, ranks: list[TensorFile], notices: list[str]) -> Shards:
    """The weights lie in the folder that the user gave, which may be a tag folder of a run."""
    if any((folder.parent / name).exists() for name in (*_TRACKERS, _SETTINGS)):
        return _shards(ranks, [folder, folder.parent], folder.name, notices)
    return _shards(ranks, [folder], None, notices)


def _shards(ranks: list[TensorFile], folders: list[Path], tag: str | None, notices: list[str]) -> Shards:
    """`folders` are searched for the settings and the tokenizer: that of the weights, and then the run's."""
    files = [folder / _SETTINGS for folder in folders if (folder / _SETTINGS).exists()]
    settings = Settings.read(files[0]) if files else Settings()
    return Shards("megatron", folders[-1], ranks, settings, folders, tag, notices=notices)


def _tag_folder(folder: Path, tag: str | None, notices: list[str]) -> Path | None:
    """The folder of the weights: that of `tag`, or of a tracker's tag, or the only one that there is."""
    tags = sorted({path.parent.name for path in folder.glob(f"*/{_SHARD_GLOB}")})
    flat = folder if any(folder.glob(_SHARD_GLOB)) else None
    if tag is not None:
        choices = {"--tag": tag}
    else:
        trackers = [folder / name for name in _TRACKERS if (folder / name).exists()]
        choices = {str(tracker): read_text(tracker).strip() for tracker in trackers}
    if not choices:
        if flat is not None or not tags:
            return flat
        if len(tags) > 1:
            raise JaxmpError(f"{folder} has no tracker file, and several tags: {', '.join(tags)}. Choose with --tag.")
        return folder / tags[0]

    chooser, chosen = next(iter(choices.items()))
    if not chosen:
        raise JaxmpError(f"{chooser} is empty. Choose one of the tags ({', '.join(tags) or 'none'}) with --tag.")
    weights = inside(folder, chosen, chooser)
    if any(weights.glob(_SHARD_GLOB)):
        if len(set(choices.values())) > 1:
            notices.append(
                f"The tracker files disagree; using {chosen!r}, as GLM does. --tag chooses among: {', '.join(tags)}."
            )
        return weights
    # `find_shards` has better messages for ZeRO-3's files, and for a tag given to a checkpoint that has none.
    if any(weights.glob("*rank_*.pt")) or (tag is not None and not tags):
        return flat
    others = f"Choose one of {', '.join(tags)} with --tag." if tags else "Copy that folder too."
    raise JaxmpError(f"{chooser} names the tag {chosen!r}, but {weights} holds no mp_rank_NN_model_states.pt. {others}")
