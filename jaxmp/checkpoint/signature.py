"""A few of a model's weights, by which to recognise it on another mesh or in another dtype."""

from collections.abc import Mapping
from typing import TypedDict

import jax
import numpy as np
from flax import nnx

from jaxmp.checkpoint.identity import is_close
from jaxmp.checkpoint.weights import stored_slots, tensors_of
from jaxmp.nn.paths import general_path
from jaxmp.tensor import Tensor

_SAMPLE_SIZE = 8


class Sample(TypedDict):
    """Some values of a tensor's first row. It is stored in `jaxmp.json`, so the names are permanent."""

    dtype: str
    values: list[float]


Signature = dict[str, Sample]  # by checkpoint path


def signature_of(tensors: Mapping[str, Tensor]) -> Signature:
    return {
        path: Sample(dtype=tensors[path].dtype.name, values=_sample(tensors[path]).tolist())
        for path in _select_paths(tensors)
    }


def compute_model_signature(model: nnx.Module) -> Signature:
    """`signature_of` the model's tensors. One program fetches the first rows of those that lie on a single GPU."""
    tensors = tensors_of(model)
    slots = stored_slots(model)
    arrays, layers = {}, {}
    for path in _select_paths(tensors):
        slot = slots[path]
        if len(tensors[path].shape) > 1 and slot.padded is None and _is_on_one_accelerator(slot.value):
            arrays[path] = slot.value
            layers[path] = slot.paths.index(path) if slot.stacked else None

    def slice_first_rows(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {path: x[:1] if layers[path] is None else x[layers[path], :1] for path, x in arrays.items()}

    first_rows = jax.device_get(jax.jit(slice_first_rows)(arrays)) if arrays else {}
    return signature_of(tensors | {path: Tensor.of(row) for path, row in first_rows.items()})


def _is_on_one_accelerator(array: object) -> bool:
    if not isinstance(array, jax.Array) or array.sharding.memory_kind != "device":
        return False
    return [device.platform != "cpu" for device in array.devices()] == [True]


def _select_paths(tensors: Mapping[str, Tensor]) -> list[str]:
    params = sorted(path for path in tensors if path.startswith("params."))
    # Norms and biases start the same in every model.
    matrices = [path for path in params if len(tensors[path].shape) > 1]
    # One layer of each kind of matrix: training or merging may have changed only one kind.
    return list({general_path(path): path for path in matrices or params}.values())


def first_difference(signature: Signature, tensors: Mapping[str, Tensor]) -> str | None:
    """The path of a tensor that does not match the signature, if there is one."""
    for path, known in signature.items():
        if path not in tensors:
            return path
        same_dtype = tensors[path].dtype.name == known["dtype"]
        if not is_close(_sample(tensors[path]), np.array(known["values"]), same_dtype):
            return path
    return None


def _sample(tensor: Tensor) -> np.ndarray:
    row = tensor.rows(0, 1) if len(tensor.shape) > 1 else tensor
    values = row.read().reshape(-1)
    stride = max(len(values) // _SAMPLE_SIZE, 1)
    return np.nan_to_num(values[::stride][:_SAMPLE_SIZE].astype(np.float64))
