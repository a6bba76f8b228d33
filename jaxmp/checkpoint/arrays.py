"""A user's own arrays as a source of weights, such as a PyTorch state dict under our names."""

import math
from collections.abc import Mapping

import numpy as np
from flax import nnx

from jaxmp.checkpoint.weights import Slot, stored_slots
from jaxmp.dtypes import is_float
from jaxmp.errors import JaxmpError, some, unknown
from jaxmp.sharding.axes import Axes
from jaxmp.tensor import Tensor


def flat_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    """A weight's shape in PyTorch, where the heads and their channels are one dimension."""
    if "head_dim" not in axes[1:]:
        return shape
    dim = axes.index("head_dim") - 1
    return (*shape[:dim], math.prod(shape[dim : dim + 2]), *shape[dim + 2 :])


def tensors_from(arrays: Mapping[str, object], model: nnx.Module) -> dict[str, Tensor]:
    """`arrays`, whose keys are paths in `model` such as "layers.0.mlp.up.weight", as its checkpoint would hold them."""
    slots = stored_slots(model)
    paths = {}  # the checkpoint's, by the user's names for them
    for path in slots:
        group, _, name = path.partition(".")
        if group != "rngs":
            paths[name] = path

    missing = [name for name in paths if name not in arrays]
    extra = [name for name in arrays if name not in paths]
    if extra:
        raise unknown("weight", extra[0], missing or paths, "Rename it to the model's own path, or leave it out.")
    if missing:
        raise JaxmpError(f"The arrays lack {some(missing)}. Give one for each of the model's weights.")
    return {path: _checked_tensor(name, arrays[name], slots[path]) for name, path in paths.items()}


def _checked_tensor(name: str, value: object, slot: Slot) -> Tensor:
    array = _as_array(name, value)
    shape = slot.stored.shape
    pytorch_shape = flat_shape(shape, slot.axes)
    if array.shape not in (shape, pytorch_shape):
        hint = " Transpose it." if array.shape[::-1] == pytorch_shape else ""
        raise JaxmpError(f"{name} has the shape {array.shape}, but the model's has {shape}.{hint}")
    if is_float(slot.stored.dtype) and array.dtype.kind in "biu":
        raise JaxmpError(f"{name} is {array.dtype}, but the model's is a float. Is it quantised?")
    return Tensor.of(array.reshape(shape))


def _as_array(name: str, value: object) -> np.ndarray:
    remedy = "Give NumPy arrays; from PyTorch, tensor.detach().cpu().float().numpy()."
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise JaxmpError(f"{name} cannot be read ({error}). {remedy}") from None
    if array.dtype.kind in "OUS":
        raise JaxmpError(f"{name} is a {type(value).__name__}, not an array. {remedy}")
    return array
