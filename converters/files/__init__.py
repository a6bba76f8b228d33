"""Tensor files. Reading one gives lazy tensors: only its header is touched until they are read."""

from dataclasses import dataclass, field
from pathlib import Path

from jaxmp.tensor import Tensor


@dataclass(frozen=True)
class TensorFile:
    path: Path
    tensors: dict[str, Tensor]
    facts: dict[str, int] = field(
        default_factory=dict
    )  # whole numbers stored beside the weights, such as the iteration
