"""DeepSpeed's ZeRO-3 files, beside a Hugging Face config.json. Each rank holds an equal slice of every weight."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from jaxmp.converters.files import TensorFile, pickles
from jaxmp.converters.files.torch_reader import TorchFile, open_torch
from jaxmp.data.files import inside, read_text
from jaxmp.errors import JaxmpError
from jaxmp.tensor import Tensor, concatenate
from jaxmp.types import Json

_MODEL_STATES = r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt"
_OPTIMIZER_STATES = r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt"
_USE_DEEPSPEED = "Join the files with the run's zero_to_fp32.py."


def find_states(folder: Path) -> Path | None:
    """The folder of the ranks' files that `folder`'s tracker names."""
    tracker = folder / "latest"
    if not tracker.is_file():
        return None
    states = inside(folder, read_text(tracker).strip(), tracker)
    return states if states.is_dir() and _by_rank(states, _MODEL_STATES) else None


def read_states(folder: Path) -> TensorFile:
    """The whole weights: the optimiser's float32 copies of those that were trained, and the frozen ones."""
    if any(folder.glob("*_mp_rank_01_*")):
        raise JaxmpError(f"{folder} is from a ZeRO-3 run with model parallelism too. {_USE_DEEPSPEED}")
    try:
        return _join(folder)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise JaxmpError(f"{folder} does not hold what ZeRO-3 usually saves ({error!r}). {_USE_DEEPSPEED}") from None


def _join(folder: Path) -> TensorFile:
    optimizers = [open_torch(path) for path in _by_rank(folder, _OPTIMIZER_STATES).values()]
    if not optimizers:
        raise JaxmpError(
            f"{folder} lacks its *_optim_states.pt files, in which ZeRO-3 keeps the weights. Copy them too."
        )
    ranks = _entries(optimizers[0].top["optimizer_state_dict"])["partition_count"]
    ranks = max(ranks) if isinstance(ranks, list) else ranks
    for pattern in (_OPTIMIZER_STATES, _MODEL_STATES):
        if (present := list(_by_rank(folder, pattern))) != list(range(ranks)):
            raise JaxmpError(f"{folder} is from {ranks} ZeRO-3 ranks, but has files of the ranks {present}. Copy all.")
    models = [open_torch(path) for path in _by_rank(folder, _MODEL_STATES).values()]
    first = models[0]

    tensors = _trained(first, [_flat_weights(file) for file in optimizers])
    for name, shape in _shapes(first.top.get("frozen_param_shapes") or {}).items():
        slices = [file.tensor(name, _entries(file.top["frozen_param_fragments"])[name]) for file in models]
        tensors[name] = _whole(slices, shape)
    module = _entries(first.top["module"])
    for name in first.top.get("buffer_names") or ():
        if name in module:
            tensors[name] = first.tensor(name, module[name])
    for name, original in _entries(first.top.get("shared_params") or {}).items():
        tensors[name] = tensors[original]
    return TensorFile(first.path, tensors)


def _trained(model: TorchFile, flat: list[Tensor]) -> dict[str, Tensor]:
    """`flat` has each rank's slices of the trained weights, in order. The last rank's slices may end in padding."""
    tensors = {}
    start = 0
    for group in model.top["param_shapes"]:
        for name, shape in _shapes(group).items():
            stop = start + math.ceil(math.prod(shape) / len(flat))
            tensors[name] = _whole([weights.rows(start, stop) for weights in flat], shape)
            start = stop
    if any(weights.shape != (start,) for weights in flat):
        raise JaxmpError(f"The ZeRO-3 files in {model.path.parent} are not from one save. Copy them again.")
    return tensors


def _flat_weights(file: TorchFile) -> Tensor:
    groups = _entries(file.top["optimizer_state_dict"])["fp32_flat_groups"]
    return concatenate([file.tensor("fp32_flat_groups", group) for group in groups])


def _whole(slices: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    return concatenate(slices).rows(0, math.prod(shape)).reshape(shape)


def _shapes(pickled: Json) -> dict[str, tuple[int, ...]]:
    """From a mapping to `torch.Size`s."""
    return {name: tuple(size.args[0]) for name, size in _entries(pickled).items()}


def _entries(pickled: Json) -> dict[str, Json]:
    entries = pickles.entries(pickled)
    if entries is None:
        raise TypeError("a dict is expected")
    return entries


def _by_rank(folder: Path, pattern: str) -> dict[int, Path]:
    matches = (re.fullmatch(pattern, path.name) for path in folder.iterdir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))
