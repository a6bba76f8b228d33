"""The fused attention kernels in 16 bits against the reference in float32, for each kind of mask."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmp import nn
from jaxmp.nn.arrangement import ArrangedMask
from jaxmp.nn.building import blueprint, init
from jaxmp.nn.inputs import read_inputs
from jaxmp.nn.prefix import Prefix
from jaxmp.nn.setup import execution_of, make_setup, placement_of
from jaxmp.selftest.fallbacks import catch_fallbacks
from jaxmp.selftest.meshes import mesh_name, squarest_mesh
from jaxmp.selftest.outcome import Arrays, Checks, Outcome, compare
from jaxmp.sharding.mesh import make_mesh

_LIMITS = {"bfloat16": 0.03, "float16": 0.005}
_BATCH = 3
_SIZE = 64
_HEADS = 6
_KV_HEADS = 2
_HEAD_DIM = 64
# The lengths are odd, and span more than two of the kernel's tiles.
_LENGTH = 267
_SOURCE_LENGTH = 333
_REACH = 20  # the largest distance that the relative bias tells apart
_DROPOUT = 0.2
_KERNELS = "dot_product_attention_fwd", "call_exported"  # in the names of their primitives


@dataclass(frozen=True)
class Case:
    mask: nn.Mask
    relative_bias: bool = False
    cross: bool = False
    adapter: bool = False
    dropout: bool = False
    dtype: str = "bfloat16"


def cases() -> dict[str, Case]:
    index = np.arange(_LENGTH)
    lengths = np.array([[_LENGTH], [200], [37]])
    right = index < lengths
    left = index >= _LENGTH - lengths
    documents = index // np.array([[_LENGTH], [150], [41]])
    source = np.arange(_SOURCE_LENGTH) < np.array([[_SOURCE_LENGTH], [130], [5]])
    causal = _mask(causal=True)
    packed = _mask(causal=True, segment_ids=documents)
    prefix = dataclasses.replace(causal, prefix_length=np.array([_LENGTH - 3, 140, 1]))
    return {
        "causal": Case(causal),
        "causal, float16": Case(causal, dtype="float16"),
        "no mask": Case(_mask(causal=False)),
        "padding on the right": Case(_right_padded(_mask(causal=True, attention_mask=right))),
        "padding on the left": Case(_mask(causal=True, attention_mask=left)),
        "GLM's prefix": Case(prefix),
        "GLM's prefix, padded": Case(_right_padded(dataclasses.replace(prefix, keys=right))),
        "packed documents": Case(ArrangedMask(**vars(packed), most_segments=8)),
        "packed documents, without offsets": Case(packed),
        "T5's relative bias, padded": Case(_right_padded(nn.Mask(keys=right)), relative_bias=True),
        "cross-attention, padded": Case(_right_padded(nn.Mask(keys=source)), cross=True),
        "prefix adapter": Case(causal, adapter=True),
        "GLM's prefix, with dropout": Case(prefix, dropout=True),
        "T5's relative bias, with dropout": Case(_right_padded(nn.Mask(keys=right)), relative_bias=True, dropout=True),
    }


def attention_checks(devices: Sequence[jax.Device]) -> Checks:
    comparison = _Comparison(devices[0])
    every = cases()
    for name, case in every.items():
        yield name, partial(comparison.check, case, make_mesh(devices=devices))
    if len(devices) > 1:
        data, model = squarest_mesh(len(devices))
        mesh = make_mesh(data, model, devices=devices)
        for name in ("padding on the right", "packed documents", "GLM's prefix, with dropout"):
            yield f"{name}, {mesh_name(data, model)}", partial(comparison.check, every[name], mesh)


class _Comparison:
    def __init__(self, device: jax.Device) -> None:
        self._device = device
        self._layers: dict[tuple[bool, bool, Mesh, str, str], nn.Attention] = {}

    def check(self, case: Case, mesh: Mesh) -> Outcome:
        shapes_only = blueprint(partial(_build, case), make_setup(mesh, dtype=case.dtype))
        reason = shapes_only.why_portable(self._device, training=case.dropout)
        if reason is not None:
            return Outcome(verdict="skipped", note=reason)
        with catch_fallbacks() as fallbacks:
            found, is_fused = _run(self._layer(case, mesh, case.dtype, "auto"), case)
        if fallbacks:
            return fallbacks[0]
        if not is_fused:
            return Outcome(verdict="error", note="a fused kernel should apply, but the reference ran with no warning")
        wanted, _ = _run(self._layer(case, make_mesh(devices=[self._device]), "float32", "portable"), case)
        return compare(found, wanted, _LIMITS[case.dtype])

    def _layer(self, case: Case, mesh: Mesh, dtype: str, attention: str) -> nn.Attention:
        """Its weights depend only on whether it has the adapter."""
        key = case.adapter, case.dropout, mesh, dtype, attention
        if key not in self._layers:
            self._layers[key] = init(partial(_build, case), mesh=mesh, dtype=dtype, attention=attention)
        return self._layers[key]


def _mask(*, causal: bool, **keywords: np.ndarray) -> nn.Mask:
    """The mask that a model makes of these keywords."""
    ids = np.zeros((_BATCH, _LENGTH), np.int32)
    return read_inputs({"input_ids": ids, **keywords}, (1, _SIZE), None, causal=causal).mask


def _right_padded(mask: nn.Mask) -> nn.Mask:
    """As a training step has it, once the host has looked at the batch."""
    return ArrangedMask(**vars(mask), right_padded=True)


def _build(case: Case, rngs: nnx.Rngs) -> nn.Attention:
    # Scores of about unit variance: with smaller ones, attention is a plain mean that hides a wrong scale.
    weights = nnx.initializers.normal(_SIZE**-0.5)
    layer = nn.Attention(
        _SIZE,
        _HEADS,
        num_kv_heads=_KV_HEADS,
        head_dim=_HEAD_DIM,
        bias=False,
        dropout=_DROPOUT * case.dropout,
        init=weights,
        rngs=rngs,
    )
    if case.adapter:
        layer.prefix = Prefix(layer, length=5, rngs=rngs)
    return layer


def _run(layer: nn.Attention, case: Case) -> tuple[Arrays, bool]:
    """The result and the gradients of the inputs and weights; and whether the program calls a fused kernel."""
    rng = np.random.default_rng(0)
    shapes = {"input": [_BATCH, _LENGTH, _SIZE]}
    if case.cross:
        shapes["memory"] = [_BATCH, _SOURCE_LENGTH, _SIZE]
    if case.relative_bias:
        shapes["bias"] = [_HEADS, 2 * _REACH + 1]
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    cotangent = rng.standard_normal(shapes["input"], np.float32)
    graphdef, state = nnx.split(layer)
    params, rest = nnx.filter_state(state, nnx.Param), nnx.filter_state(state, nnx.Not(nnx.Param))

    def loss(
        params: nnx.State, inputs: Mapping[str, jax.Array], rest: nnx.State, mask: nn.Mask
    ) -> tuple[jax.Array, jax.Array]:
        cast = {name: x.astype(execution_of(layer).dtype) for name, x in inputs.items()}
        bias = nn.RelativeBias(cast["bias"]) if case.relative_bias else None
        model = nnx.merge(graphdef, params, rest, copy=True)
        model.train()
        result = model(cast["input"], mask=mask, bias=bias, memory=cast.get("memory")).astype(jnp.float32)
        return (result * cotangent).sum(), result

    whole = placement_of(layer).storage((), ())
    program = jax.jit(jax.grad(loss, (0, 1), has_aux=True), out_shardings=whole)
    jaxpr = str(program.trace(params, inputs, rest, case.mask).jaxpr)
    gradients, result = jax.device_get(program(params, inputs, rest, case.mask))
    of_params, of_inputs = gradients
    arrays = {"the result": result}
    arrays |= {f"the gradient of the {name}": gradient for name, gradient in of_inputs.items()}
    for path, variable in nnx.to_flat_state(of_params):
        arrays[f"the gradient of {'.'.join(map(str, path))}"] = variable.get_value()
    return arrays, any(kernel in jaxpr for kernel in _KERNELS)
