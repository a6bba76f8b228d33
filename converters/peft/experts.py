"""PEFT's adapters on experts, in both of its forms.

With a module for each expert, as in transformers 4, they are plain LoRAs. On a fused tensor (`target_parameters`),
A is [experts * rank, in] and B is [out, rank * experts]. The adapter has the name of the tensor's module. A second
one on the same module wraps the first, which then has `.base_layer` in its name.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from jaxmp.converters.entries import Entry
from jaxmp.converters.experts import FusedExperts, expert_names, fused_among
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.peft.settings import MERGE_IT
from jaxmp.converters.peft.updates import Update, common_size, padded
from jaxmp.errors import JaxmpError, some
from jaxmp.tensor import Tensor, common_dtype, stack

# This version takes any fused tensor for [experts, out, in]. Some earlier ones took it for [experts, in, out].
PEFT_VERSION = (0, 22, 0)
INNER = ".base_layer"
_KNOWN_PARAMETERS = r"(.*\.)?(gate_up_proj|down_proj|(gate|router)\.weight)"

ScaleOf = Callable[[str, int], float]  # from the name of a module or a parameter, and the rank


def check_target_parameters(settings: Settings, entries: Mapping[str, Entry]) -> None:
    targets = settings.get("target_parameters", list, [])
    has_experts = any(entry.holds_experts for entry in entries.values())
    if others := [str(name) for name in targets if not (has_experts and re.fullmatch(_KNOWN_PARAMETERS, str(name)))]:
        raise JaxmpError(
            f"{settings.path} sets target_parameters to {some(others)}, but only experts and their routers are "
            f"supported there. {MERGE_IT}"
        )


def stacked_updates(updates: Mapping[str, Update], entries: Mapping[str, Entry]) -> dict[str, Update]:
    """`updates`, by the name of their weight, with those of single experts joined. Any other expert gets zeros."""
    joined = dict(updates)
    for entry in entries.values():
        if not entry.holds_experts:
            continue
        own = [joined.pop(name, None) for name in expert_names(entry)]
        if not (present := list(filter(None, own))):
            continue
        if any(update.magnitude for update in present):
            raise JaxmpError(f"The adapter has DoRA on the experts {entry.name}, which is not supported. {MERGE_IT}")
        rank, scale = common_size(present)
        a, b = zip(*(padded(update, entry.shape[1:], rank, scale) for update in own), strict=True)
        joined[entry.name] = Update(_stacked(a), _stacked(b), scale)
    return joined


def take_fused_updates(
    unused: dict[str, Tensor], entries: Mapping[str, Entry], settings: Settings, scale_of: ScaleOf, *, transposed: bool
) -> dict[str, Update]:
    """By the name of the entry. Their tensors are taken out of `unused`. Gate and up each get a copy of A."""
    updates = {}
    for fused in fused_among(entries.values()):
        for wrapper in (fused.module + INNER, fused.module):
            names = f"{wrapper}.lora_A.weight", f"{wrapper}.lora_B.weight"
            if set(names) <= unused.keys() and _fits(fused, *(unused[name] for name in names)):
                a, b = _by_expert(fused.shape[0], *(unused.pop(name).read() for name in names))
                if _is_turned(fused, a, settings, transposed):
                    a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
                scale = scale_of(fused.name, a.shape[1])
                for entry, rows in zip(fused.entries, np.split(b, len(fused.entries), axis=1), strict=True):
                    updates[entry.name] = Update(Tensor.of(a), Tensor.of(rows), scale)
                break
    return updates


def flattened(a: np.ndarray, b: np.ndarray, *, transposed: bool) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A and B for a fused tensor, from `a` [experts, rank, in] and `b` [experts, out, rank]."""
    if transposed:
        a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
    return a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def _by_expert(experts: int, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return a.reshape(experts, -1, a.shape[-1]), b.reshape(len(b), -1, experts).transpose(2, 0, 1)


def _fits(fused: FusedExperts, a: Tensor, b: Tensor) -> bool:
    """The names do not say which of a module's two tensors an adapter is for, but their sizes always differ."""
    experts, *sizes = fused.shape
    if len(a.shape) != 2 or len(b.shape) != 2 or not a.nbytes:
        return False
    return a.shape[0] == b.shape[1] and a.shape[0] % experts == 0 and sorted((a.shape[1], b.shape[0])) == sorted(sizes)


def _is_turned(fused: FusedExperts, a: np.ndarray, settings: Settings, transposed: bool) -> bool:
    """Whether B @ A is [in, out]."""
    _, outputs, inputs = fused.shape
    if outputs != inputs:
        return a.shape[-1] == outputs
    version = tuple(map(int, re.findall(r"\d+", settings.get("peft_version", str, ""))[:3]))
    if version < PEFT_VERSION:
        raise _ambiguous(fused, settings.path)
    return transposed


def _ambiguous(fused: FusedExperts, path: Path | None) -> JaxmpError:
    return JaxmpError(
        f"The matrices of {fused.name} are square, and {path} is from an earlier PEFT, whose versions differ on which "
        f"side is the input. In the version that trained it: {MERGE_IT}"
    )


def _stacked(matrices: tuple[Tensor, ...]) -> Tensor:
    shape = (len(matrices), *matrices[0].shape)
    return stack(shape, common_dtype(matrices), lambda expert: matrices[expert].read())
