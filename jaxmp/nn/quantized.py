"""Quantised weights on the devices. `jaxmp.quantization` describes their forms.

A quantised layer's `weight` holds the codes, and its `scales` is one more parameter. So both are sharded, stacked and
saved as any other is. They are dequantised where the layer reads them, and again in the backward pass.
"""

from flax import nnx

from jaxmp.errors import JaxmpError

QUANTIZED_KEY = "quantized"  # the metadata of both parameters: the kind
SCALES = "scales"  # the layer's attribute


def kind_of(variable: object) -> str | None:
    """For the codes or the scales of a quantised weight."""
    return variable.get_metadata().get(QUANTIZED_KEY) if isinstance(variable, nnx.Variable) else None


def quantization_of(model: nnx.Module) -> str | None:
    return next(filter(None, (kind_of(node) for _, node in nnx.iter_graph(model))), None)


def scales_of(layer: nnx.Module, weight: nnx.Variable) -> nnx.Variable | None:
    """Those of the layer's `weight`, if it is quantised."""
    if kind_of(weight) is None:
        return None
    if getattr(layer, "weight", None) is not weight:
        raise JaxmpError("A quantised weight is read through its own layer, as in nn.read(linear, linear.weight).")
    return getattr(layer, SCALES)


def true_shape(weight: nnx.Variable) -> tuple[int, ...]:
    """The shape of the weight that the variable stands for."""
    *leading, last = weight.shape
    return (*leading, 2 * last) if kind_of(weight) == "nf4" else (*leading, last)
