"""Quantised weights among a checkpoint's tensors: codes at the weight's own path, and scales beside them."""

from collections.abc import Callable, Mapping

import numpy as np
from flax import nnx

from jaxmp.checkpoint.weights import check_tensors, fill, slots
from jaxmp.nn.quantized import SCALES
from jaxmp.nn.quantizing import layers_to_quantize, quantize_shapes
from jaxmp.quantization import CODES, Form, dequantized
from jaxmp.tensor import Tensor
from jaxmp.types import Json

Tensors = Mapping[str, Tensor]


def forms_of(blueprint: nnx.Module, kind: str) -> dict[str, Form]:
    """By checkpoint path, those of the weights that are quantised, for a model in which none is yet."""
    by_variable = {id(layer.weight): form for layer, form in layers_to_quantize(blueprint, kind)}
    forms: dict[str, Form] = {}
    for path, variable in nnx.iter_graph(blueprint):
        if id(variable) in by_variable:
            (slot,) = slots(nnx.from_flat_state([(path, variable)]))
            forms |= dict.fromkeys(slot.paths, by_variable[id(variable)])
    return forms


def quantized(tensors: Tensors, forms: Mapping[str, Form]) -> dict[str, Tensor]:
    """The codes and scales of those of `tensors` that have a form."""
    found = {}
    for path, form in forms.items():
        if path in tensors and tensors[path].shape == form.shape:
            found[path], found[_scales_path(path)] = form.quantized(tensors[path])
    return found


def with_floats(tensors: Tensors, of_base: Tensors) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A quantised checkpoint's tensors with floats in place of its codes and scales; and those, with its base's."""
    own = {path: tensor for path, tensor in tensors.items() if _is_quantized(path, tensor)}
    stored = {**of_base, **own}
    floats = {path: tensor for path, tensor in as_floats(stored).items() if {path, _scales_path(path)} & own.keys()}
    return {path: tensor for path, tensor in tensors.items() if path not in own} | floats, stored


def as_quantized_base(
    manifest: Mapping[str, Json],
    tensors: Tensors,
    blueprint: Callable[[], nnx.Module],
    check: Callable[[Tensors], Tensors],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A base's tensors, and their codes and scales, after `check`. An adapter's manifest knows it by the latter."""
    kind = manifest.get("quantize")
    forms = {} if kind is None else forms_of(blueprint(), kind)
    known = manifest["base"].get("tensors", {})
    stored = quantized(
        tensors, {path: form for path, form in forms.items() if {path, _scales_path(path)} & known.keys()}
    )
    checked = check({**tensors, **stored})
    floats = {path: tensor if path in stored else checked[path] for path, tensor in tensors.items()}
    return floats, {path: checked[path] for path in stored}


def as_floats(stored: Tensors, like: Tensors | None = None) -> dict[str, Tensor]:
    """The weights that the codes and scales `stored` stand for, in float32 or in the dtypes that `like` has."""
    floats = {}
    for path, codes in stored.items():
        if _scales_path(path) in stored and path.endswith(".weight"):
            dtype = np.dtype(np.float32) if like is None else like[path].dtype
            floats[path] = dequantized(codes, stored[_scales_path(path)], dtype)
    return floats


def fill_quantized[M: nnx.Module](
    blueprint: M, kind: str | None, tensors: Tensors, ready: Tensors, source: object
) -> M:
    """As `fill`, but the weights are quantised on their way. `ready` has the codes and scales that exist already."""
    if kind is None:
        return fill(blueprint, tensors, source)
    check_tensors(blueprint, tensors, source)
    made = quantized(tensors, forms_of(blueprint, kind))
    quantize_shapes(blueprint, kind)
    return fill(blueprint, {**tensors, **{path: ready.get(path, made[path]) for path in made}}, source)


def _is_quantized(path: str, tensor: Tensor) -> bool:
    return path.endswith(f".{SCALES}") or (path.endswith(".weight") and tensor.dtype in CODES.values())


def _scales_path(path: str) -> str:
    return f"{path.rpartition('.')[0]}.{SCALES}"
