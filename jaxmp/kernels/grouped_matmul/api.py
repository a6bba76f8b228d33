"""The grouped matmul: rows that are sorted by expert, each times its own expert's matrix."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxmp.kernels import dispatch
from jaxmp.kernels.checkpoint_names import PRODUCT
from jaxmp.kernels.devices import AMPERE, get_compute_capability
from jaxmp.kernels.grouped_matmul import reference
from jaxmp.kernels.grouped_matmul.groups import Groups, InStack
from jaxmp.kernels.grouped_matmul.triton import TritonBackend
from jaxmp.sharding.placement import Placement

_SAMPLE_SIZES = (150, 0, 1, 77)  # in _SAMPLE_ROWS, so that an expert has no rows, and some rows have no expert
_SAMPLE_ROWS = 256


class _Backend(Protocol):
    """The functions of the module `reference`."""

    def multiply(self, x: jax.Array, weight: InStack, groups: Groups, over: int) -> jax.Array: ...

    def multiply_few_rows(self, x: jax.Array, weight: InStack, scales: InStack | None, groups: Groups) -> jax.Array: ...

    def compute_weight_gradient(self, gradient: jax.Array, x: jax.Array, groups: Groups) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Call:
    x: jax.Array
    weight: jax.Array | None  # what receives the gradient. A decoding step has none.
    origin: InStack  # where the weight's values, or its codes, are read
    scales: InStack | None
    groups: Groups


def grouped_matmul(x: jax.Array, weight: jax.Array, groups: Groups, origin: InStack | None = None) -> jax.Array:
    """Each row of `x` [rows, inputs] times its expert's part of `weight` [experts, outputs, inputs]; or zeros.

    If `weight` is a slice of a stack, its values are read at that `origin`. It then only takes the gradient.
    """
    origin = origin or InStack(jax.lax.stop_gradient(weight)[None], 0)
    return checkpoint_name(_dispatch_call(_Call(x, weight, origin, None, groups)), PRODUCT)


def decoding_matmul(x: jax.Array, weight: InStack, scales: InStack | None, groups: Groups) -> jax.Array:
    """`grouped_matmul` for a step of few tokens, without gradients. With `scales`, `weight` holds quantized codes."""
    return _dispatch_call(_Call(x, None, weight, scales, groups))


def _dispatch_call(call: _Call) -> jax.Array:
    placement = call.groups.placement
    selected = None
    capability = get_compute_capability(placement.device)
    if capability >= AMPERE:  # if Triton is not installed, the fallback says so
        candidate = dispatch.Implementation("Triton", partial(_run, TritonBackend(capability)))
        groups = dataclasses.replace(call.groups, placement=Placement())
        local_call = jax.tree.map(jnp.asarray, dataclasses.replace(call, groups=groups))
        selected = dispatch.select_implementation(GROUPED_MATMUL, [candidate], local_call, placement)
    return _run(reference, call) if selected is None else selected.run(call)


def _run(backend: _Backend, call: _Call) -> jax.Array:
    if call.weight is None:
        return backend.multiply_few_rows(call.x, call.origin, call.scales, call.groups)
    return _multiply(backend, call.x, call.weight, call.origin, call.groups)


_Residuals = tuple[jax.Array, InStack, Groups]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(backend: _Backend, x: jax.Array, weight: jax.Array, origin: InStack, groups: Groups) -> jax.Array:
    return backend.multiply(x, origin, groups, over=1)


def _run_forward(
    backend: _Backend, x: jax.Array, weight: jax.Array, origin: InStack, groups: Groups
) -> tuple[jax.Array, _Residuals]:
    return _multiply(backend, x, weight, origin, groups), (x, origin, groups)


def _run_backward(
    backend: _Backend, residuals: _Residuals, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    x, origin, groups = residuals
    d_x = backend.multiply(gradient, origin, groups, over=0)
    return d_x, backend.compute_weight_gradient(gradient, x, groups), None, None


_multiply.defvjp(_run_forward, _run_backward)


def _make_sample(call: _Call) -> _Call:
    """Few rows and experts, with the real matrix shape and tile size, so that the kernels are the same."""
    rng = np.random.default_rng(0)
    expert_count = len(_SAMPLE_SIZES)

    def draw_values(shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """Repeats of one random vector of a prime length, since drawing a whole matrix would take seconds."""
        codes = rng.integers(-127, 128, 65_537)
        return np.resize((codes if dtype.kind in "iu" else codes / 512).astype(dtype), shape)

    def draw_stack(original: InStack) -> InStack:
        return InStack(draw_values((1, expert_count, *original.stack.shape[2:]), original.stack.dtype), 0)

    origin = draw_stack(call.origin)
    sizes: Any = np.array(_SAMPLE_SIZES, np.int32)
    return _Call(
        x=draw_values((_SAMPLE_ROWS, call.x.shape[1]), call.x.dtype),
        weight=None if call.weight is None else origin.stack[0],
        origin=origin,
        scales=None if call.scales is None else draw_stack(call.scales),
        groups=dataclasses.replace(call.groups, sizes=sizes),
    )


def _compute_results(run: Callable[[_Call], jax.Array], call: _Call) -> list[jax.Array]:
    """The output, and outside decoding the gradients of the operands."""
    if call.weight is None:
        return [run(call)]
    y, backward = jax.vjp(lambda x, weight: run(dataclasses.replace(call, x=x, weight=weight)), call.x, call.weight)
    return [y, *backward(y + 1)]


GROUPED_MATMUL = dispatch.Operation(
    "The experts' grouped matmul", partial(_run, reference), _make_sample, _compute_results, tolerance=0.02
)
