"""An opened checkpoint, whatever its layout: a config, lazy tensors and a tokenizer."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxmp.checkpoint.quantized import as_floats, forms_of, quantized
from jaxmp.converters.entries import parts_of
from jaxmp.converters.skeleton import Skeleton, skeleton_of
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.dtypes import is_float
from jaxmp.errors import JaxmpError
from jaxmp.models.adapters import ADAPTER_KINDS
from jaxmp.models.config import Config
from jaxmp.nn.adapters import with_adapters
from jaxmp.nn.building import blueprint
from jaxmp.nn.paths import general_path
from jaxmp.nn.provenance import Sources
from jaxmp.nn.setup import Setup
from jaxmp.tensor import Tensor, stack
from jaxmp.types import Json


@dataclass(frozen=True)
class Checkpoint:
    """`tensors` are keyed by our parameter paths, in their stored dtype."""

    folder: Path
    layout: str  # "jaxmp", or the title of a dialect
    config: Config
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer | None
    split: int = 1  # the number of model-parallel shards that it was stored in
    tag: str | None = None
    notices: list[str] = field(default_factory=list)
    adapted: dict[str, Json] = field(default_factory=dict)  # the manifest's entries from `describe_adapters`
    origin: dict[str, Json] = field(default_factory=dict)  # the arguments that open it, or its base, again
    own_paths: frozenset[str] = frozenset()  # of an adapter-only checkpoint, those that it holds itself
    sources: Sources = field(default_factory=Sources)
    skeleton: Skeleton | None = None  # traced while opening it, and used for as long as `config` is unchanged
    generation: dict[str, Json] = field(default_factory=dict)  # its generation_config.json, which exports pass on
    converted_from: str | None = None  # the title of the dialect that its weights first came in
    quantize: str | None = None  # how its weights were quantised when it was saved, which `load` repeats
    quantized: dict[str, Tensor] = field(default_factory=dict)  # their codes and scales. `tensors` has floats.

    @property
    def params(self) -> dict[str, Tensor]:
        return {path: tensor for path, tensor in self.tensors.items() if path.startswith("params.")}

    @property
    def base_tensors(self) -> dict[str, Tensor]:
        """The parameters that opening `origin` as a base gives."""
        frozen = self.without_adapters().params
        return {path: tensor for path, tensor in frozen.items() if path not in self.own_paths}

    def blueprint(self, setup: Setup, param_dtype: DTypeLike = "float32") -> nnx.Module:
        """A new model with its adapters, and with shapes in place of its arrays."""
        build = skeleton_of(self.config, self.skeleton).build
        return blueprint(with_adapters(build, self.adapted, ADAPTER_KINDS), setup, param_dtype)

    def shapes(self) -> nnx.State:
        """The shapes of the arrays that the model has, its adapters' included."""
        if self.adapted:
            return nnx.state(self.blueprint(Setup()))
        return skeleton_of(self.config, self.skeleton).shapes

    def is_trained(self, path: str) -> bool:
        """Whether the tensor is trained beside a frozen base."""
        return general_path(path) in self.adapted.get("trained", ())

    def without_adapters(self) -> "Checkpoint":
        """Only the frozen base: no adapter, and nothing else that is trained beside it."""
        frozen = {path: tensor for path, tensor in self.tensors.items() if not self.is_trained(path)}
        return dataclasses.replace(self, tensors=frozen, adapted={})

    def astype(self, dtype: np.dtype) -> "Checkpoint":
        """The weights in `dtype`. Adapters stay as they are, and so does a router's bias, which is no parameter."""
        tensors = dict(self.tensors)
        for path, tensor in self.params.items():
            if is_float(tensor.dtype) and tensor.dtype != dtype and not self.is_trained(path):
                tensors[path] = tensor.convert(partial(_checked_cast, path, dtype), dtype)
        return dataclasses.replace(self, tensors=tensors)

    def rounded(self) -> "Checkpoint":
        """With the values that its quantised weights stand for, so that it computes the same without quantisation."""
        if self.quantize is None:
            return self
        stored = quantized(self.tensors, forms_of(self.blueprint(Setup()), self.quantize)) | self.quantized
        tensors = self.tensors | as_floats(stored, like=self.tensors)
        return dataclasses.replace(self, tensors=tensors, quantize=None, quantized={})

    def merged(self) -> "Checkpoint":
        """With each LoRA adapter added to its weight."""
        adapters = self.adapted.get("adapters", {})
        if other := [path for path in adapters if not path.endswith(".lora")]:
            raise JaxmpError(
                f"{other[0]} cannot be merged into the weights, and PyTorch's layouts have no place for it."
            )
        tensors = {path: tensor for path, tensor in self.tensors.items() if ".lora." not in path}
        parts = parts_of(skeleton_of(self.config, self.skeleton).shapes)
        adapted_modules = [path.removesuffix(".lora.a") for path in self.tensors if path.endswith(".lora.a")]
        for module in adapted_modules:
            settings = adapters[general_path(f"{module}.lora")]
            a = self.tensors[f"{module}.lora.a"]
            b = self.tensors[f"{module}.lora.b"]
            merge = _merged_experts if parts[f"{module}.weight"].holds_experts else _merged
            tensors[f"{module}.weight"] = merge(tensors[f"{module}.weight"], a, b, settings["alpha"] / settings["rank"])
        return dataclasses.replace(self, tensors=tensors, adapted={})


def _checked_cast(path: str, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    if dtype == np.float16:
        overflowed = values[np.isinf(cast)]
        if np.isfinite(overflowed).any():
            raise JaxmpError(f"{path} holds {overflowed[0]}, which float16 cannot. Use bfloat16 or float32.")
    return cast


def _merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return weight.map(partial(_add_product, a, b, scale), weight.shape)


def _merged_experts(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    def read(expert: int) -> np.ndarray:
        return _merged(weight.row(expert), a.row(expert), b.row(expert), scale).read()

    return stack(weight.shape, weight.dtype, read)


def _add_product(a: Tensor, b: Tensor, scale: float, weight: np.ndarray) -> np.ndarray:
    update = np.tensordot(b.read().astype(np.float32), a.read().astype(np.float32), 1)
    return (weight.astype(np.float32) + scale * update).astype(weight.dtype)
