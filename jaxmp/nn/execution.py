"""How a model computes, wherever its arrays live."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np

from jaxmp.dtypes import FLOATS

ATTENTION_SETTINGS = ("auto", "portable", "fused")
Runner = Literal["scanned", "unrolled", "decode"]


@dataclass(frozen=True)
class Execution:
    # The user chooses these.
    dtype: np.dtype = FLOATS["float32"]
    remat: bool | str = False
    attention: str = "auto"

    # Training, decoding and planning set the rest, each on its own copy of the model.
    runner: Runner = "scanned"  # how a `Stack` walks its layers: see `jaxmp.nn.runners`
    sums_gradients: bool = False  # whether the backward pass adds to the gradients of earlier microbatches
    microbatches: int | None = None  # of a pipeline, which otherwise chooses a number
    attention_kernel: Callable[..., jax.Array] | None = None  # replaces cuDNN's, which needs a GPU to compile

    @property
    def unrolled(self) -> bool:
        return self.runner == "unrolled"

    @property
    def decoding(self) -> bool:
        """Whether this is a decoding step, which has few tokens: see `jaxmp.kernels.matmul.few_tokens`."""
        return self.runner == "decode"
