"""The Triton norm kernels in the interpreter, against PyTorch and the reference."""

import jax
import numpy as np
import pytest

from jaxmp.kernels.norm.api import try_fused_norm
from jaxmp.sharding.placement import Placement
from tests.helpers import mesh
from tests.kernels.interpreter import interpret_triton, pytestmark, torch  # noqa: F401


def compute_with_pytorch(x, weight, bias, d_residual, d_y):
    inputs = [torch.tensor(array, requires_grad=True) for array in (x, weight, bias) if array is not None]
    normalize = torch.nn.functional.rms_norm if bias is None else torch.nn.functional.layer_norm
    y = normalize(inputs[0], weight.shape, *inputs[1:], eps=1e-3)
    ((y * torch.tensor(d_y)).sum() + (inputs[0] * torch.tensor(d_residual)).sum()).backward()
    return [y.detach().numpy(), *(tensor.grad.numpy() for tensor in inputs)]


@pytest.mark.parametrize(
    ("mesh_shape", "shape", "has_bias", "local_shape"),
    [
        ("1x1", (3, 7, 20), False, (3, 7, 20)),
        ("1x1", (1, 259, 2100), True, (1, 259, 2100)),  # more blocks than programs
        ("2x2", (4, 5, 24), True, (2, 5, 24)),
    ],
)
def test_the_result_and_gradients_are_pytorchs(mesh_shape, shape, has_bias, local_shape):
    rng = np.random.default_rng(0)
    x, d_residual, d_y = rng.standard_normal((3, *shape), np.float32) + 1
    weight, bias = rng.standard_normal((2, shape[-1]), np.float32)
    bias = bias if has_bias else None
    placement = Placement(mesh(mesh_shape))

    def compute_results(*inputs):
        (_, y), backward = jax.vjp(lambda *inputs: try_fused_norm(placement, *inputs, 1e-3), *inputs)
        return jax.tree.leaves((y, backward((d_residual, d_y))))

    with interpret_triton() as launches:
        actual = jax.jit(compute_results)(x, weight, bias)
    assert {shapes["input_ptr"] for _, shapes in launches} == {local_shape}
    for a, b in zip(actual, compute_with_pytorch(x, weight, bias, d_residual, d_y), strict=True):
        assert np.linalg.norm(a - b) <= 1e-5 * np.linalg.norm(b)


def test_a_batch_that_the_mesh_does_not_divide_is_left_to_xla():
    with interpret_triton():
        assert try_fused_norm(Placement(mesh("2x2")), np.ones((3, 5, 8)), np.ones(8), None, 1e-3) is None
