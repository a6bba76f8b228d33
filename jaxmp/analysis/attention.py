"""Which attention a model runs, and why."""

from types import SimpleNamespace

from flax import nnx

from jaxmp.analysis import hlo
from jaxmp.analysis.stand_in import STAND_IN_SCOPE
from jaxmp.kernels.attention.api import MIN_QUERIES
from jaxmp.nn.attention.layer import Attention
from jaxmp.nn.setup import Setup
from jaxmp.types import Device

_AMPERE = SimpleNamespace(compute_capability="8.0")  # stands for the devices of an abstract mesh


def is_triton_attention(instruction: hlo.Instruction) -> bool:
    return (hlo.get_triton_kernel_name(instruction) or "").startswith("attention_")


def is_stand_in(instruction: hlo.Instruction) -> bool:
    """Whether it is part of the stand-in for cuDNN's attention. A fusion has the `op_name` of its root."""
    return STAND_IN_SCOPE in (instruction.attribute(r'op_name="([^"]*)"') or "")


def describe_compiled_attention(text: str) -> str:
    """Which attention kernels of a GPU program's HLO `text` are real. It is empty if there is no fused attention."""
    instructions = [each for computation in hlo.parse(text).values() for each in computation.values()]
    sentences = []
    if any(map(is_triton_attention, instructions)):
        sentences.append("This program has Triton's attention kernels, compiled as for a real run.")
    if any(map(is_stand_in, instructions)):
        sentences.append(
            "cuDNN's kernel needs a GPU to compile, so arrays of the same shapes stand in for it, "
            "without its workspace."
        )
    return " ".join(sentences)


def describe_attention(model: nnx.Module, setup: Setup) -> str:
    """A sentence or two for a report. It is empty if the model has no `jaxmp.nn.Attention`."""
    layers = _attention_layers(model)
    if not layers:
        return ""
    device = setup.placement.device
    subject = "Attention" if device else "On Ampere or later GPUs, attention"
    in_training = _kernels(layers, device or _AMPERE, training=True)
    otherwise = _kernels(layers, device or _AMPERE, training=False)
    if in_training == otherwise:
        text = f"{subject} is {in_training}."
    else:
        text = f"{subject} in training is {in_training}. Otherwise it is {otherwise}."
    if setup.execution.attention == "fused" and any(layer.dropout.rate for layer in layers):
        text += ' Dropout on its weights is left out, because of attention="fused".'
    return text


def _kernels(layers: list[Attention], device: Device, training: bool) -> str:
    def describe_layer(layer: Attention) -> str:
        reason = layer.why_portable(device, training)
        if reason is not None:
            return f"the portable one, because {reason}"
        kernel = "cuDNN's fused kernel (or Triton's, for a bias or an irregular mask)"
        if training and layer.drops_weights:
            kernel = "a Triton kernel with dropout"
        return f"{kernel}, from {MIN_QUERIES} queries on"

    return "; and in other layers ".join(dict.fromkeys(map(describe_layer, layers)))


def _attention_layers(model: nnx.Module) -> list[Attention]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Attention)]
