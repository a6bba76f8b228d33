"""Which of a model's weights are quantised, and changing a model to and from that form."""

from collections.abc import Iterator
from functools import partial
from typing import cast

import jax
import numpy as np
from flax import nnx

from jaxmp.errors import JaxmpError
from jaxmp.kernels.dequantize import dequantize
from jaxmp.nn.adapters import adapters_of
from jaxmp.nn.experts.mlps import ExpertLinear
from jaxmp.nn.linear import Linear
from jaxmp.nn.params import is_frozen
from jaxmp.nn.paths import is_in_stack, places
from jaxmp.nn.provenance import note_changed
from jaxmp.nn.quantized import QUANTIZED_KEY, SCALES, scales_of, true_shape
from jaxmp.nn.setup import setup_of
from jaxmp.quantization import CODES, Form
from jaxmp.sharding.axes import AXES_KEY, axes_of
from jaxmp.sharding.storage import as_stored, in_layer_order, storage_of

Layer = Linear | ExpertLinear


def layers_to_quantize(model: nnx.Module, kind: str) -> Iterator[tuple[Layer, Form]]:
    """The linear layers inside the blocks, but not those that are trained beside an adapter."""
    has_adapters = bool(adapters_of(model))
    for path, layer in list(places(model)):
        if not isinstance(layer, Layer) or not is_in_stack(path) or (has_adapters and not is_frozen(layer.weight)):
            continue
        shape = layer.weight.shape[1:]
        experts = isinstance(layer, ExpertLinear)
        inputs = len(shape) - len(layer.output_axes) - experts
        if kind == "int8" or shape[-1] % 2 == 0:  # two codes share a byte
            yield layer, Form(kind, shape, inputs, experts)


def quantize_shapes(blueprint: nnx.Module, kind: str) -> None:
    """Give a model that has shapes in place of its arrays those of codes and scales."""
    layers = list(layers_to_quantize(blueprint, kind))
    if not layers:
        raise JaxmpError("This model has nothing to quantise: no frozen jaxmp.nn.Linear inside a Stack.")
    for layer, form in layers:
        weight = layer.weight
        count = weight.shape[0]
        weight.set_metadata(QUANTIZED_KEY, kind)
        weight.set_value(jax.ShapeDtypeStruct((count, *form.codes_shape), CODES[kind]))
        scales = weight.replace(jax.ShapeDtypeStruct((count, *form.scales_shape), np.float32))
        if kind == "int8":
            scales.set_metadata(AXES_KEY, axes_of(weight, weight.ndim)[: -form.inputs] + (None,) * form.inputs)
        setattr(layer, SCALES, nnx.data(scales))


def dequantize_model(model: nnx.Module) -> None:
    """Store each quantised weight in the compute dtype, in place. The outputs stay the same."""
    layers = [node for _, node in places(model) if isinstance(node, Layer) and scales_of(node, node.weight) is not None]
    note_changed(model, (layer.weight for layer in layers))
    for layer in layers:
        setup = setup_of(layer)
        plain = cast(nnx.Param, layer.weight.copy())
        plain.set_value(jax.ShapeDtypeStruct(true_shape(layer.weight), setup.execution.dtype))
        plain.del_metadata(QUANTIZED_KEY)
        shardings = storage_of(as_stored(plain, setup.placement), setup.placement).get_value()
        convert = jax.jit(partial(_dequantized, layer, plain), out_shardings=shardings)
        plain.set_value(convert(layer.weight, getattr(layer, SCALES)))
        layer.weight = plain
        delattr(layer, SCALES)


def _dequantized(layer: Layer, plain: nnx.Param, codes: nnx.Param, scales: nnx.Param) -> jax.Array:
    placement = setup_of(layer).placement
    arrays = jax.tree.leaves(in_layer_order((codes, scales), placement))
    return as_stored(plain.replace(dequantize(arrays[0], arrays[1], plain.dtype)), placement).get_value()
