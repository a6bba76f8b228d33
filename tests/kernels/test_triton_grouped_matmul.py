"""The Triton grouped matmul in the interpreter, against one NumPy matmul for each row."""

import jax
import numpy as np
import pytest

import jaxmp
from jaxmp import nn
from jaxmp.kernels.dequantize import dequantize
from jaxmp.kernels.grouped_matmul.api import decoding_matmul, grouped_matmul
from jaxmp.kernels.grouped_matmul.groups import Groups, InStack
from jaxmp.sharding.placement import Placement
from tests.helpers import assert_close, mesh
from tests.kernels.interpreter import interpret_triton, pytestmark  # noqa: F401


def make_groups(sizes, row_count):
    """The groups, and [rows, experts]: which expert each row has."""
    ends = np.cumsum(sizes)
    rows = np.arange(row_count)[:, None]
    groups = Groups(np.array(sizes, np.int32), row_count / len(sizes), Placement(mesh("1x1")))
    return groups, ((rows >= ends - sizes) & (rows < ends)).astype(np.float32)


@pytest.mark.parametrize(
    ("sizes", "row_count", "inputs", "outputs", "dtype", "capability"),
    [
        ([150, 0, 1, 105], 301, 70, 300, "float16", 90),
        ([0, 0, 129, 0], 129, 64, 128, "float16", 86),
        ([3, 0, 17, 1, 0], 23, 131, 8, "float16", 80),  # as LoRA's first factor
        ([70, 65], 140, 4, 67, "float32", 100),
        ([0, 0, 0], 5, 9, 3, "float32", 90),
    ],
)
def test_the_result_and_gradients_match_numpy(sizes, row_count, inputs, outputs, dtype, capability):
    rng = np.random.default_rng(0)
    shapes = (row_count, inputs), (2, len(sizes), outputs, inputs), (row_count, outputs)
    x, stack, gradient = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    groups, one_hot = make_groups(sizes, row_count)

    def compute_results(x, weight):
        y, backward = jax.vjp(lambda x, weight: grouped_matmul(x, weight, groups, InStack(stack, 1)), x, weight)
        return y, *backward(gradient)

    with interpret_triton(capability=capability) as launches:
        actual = jax.jit(compute_results)(x, stack[1])
    assert {kernel for kernel, _ in launches} == {"multiply_kernel", "weight_gradient_kernel"}
    x, weight, gradient = (array.astype(np.float32) for array in (x, stack[1], gradient))
    expected = [
        np.einsum("re,ri,eoi->ro", one_hot, x, weight),
        np.einsum("re,ro,eoi->ri", one_hot, gradient, weight),
        np.einsum("re,ro,ri->eoi", one_hot, gradient, x),
    ]
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3 if dtype == "float16" else 1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("code_dtype", "width", "scale_count"), [("int8", 96, 1), ("uint8", 48, 3), ("float16", 96, 0)]
)
def test_a_decoding_step_reads_quantized_or_narrower_weights_in_their_stack(code_dtype, width, scale_count):
    rng = np.random.default_rng(0)
    codes = rng.integers(-127, 128, (2, 3, 70, width)).astype(code_dtype)
    scales = rng.random((2, 3, 70, scale_count), np.float32)
    x = rng.normal(size=(21, 96)).astype(np.float32)
    groups, one_hot = make_groups([18, 0, 2], len(x))
    with interpret_triton() as launches:
        actual = decoding_matmul(x, InStack(codes, 1), InStack(scales, 1) if scale_count else None, groups)
    weight = dequantize(codes[1], scales[1], np.float32) if scale_count else codes[1].astype(np.float32)
    assert launches[-1][1]["weight_ptr"] == codes.shape
    np.testing.assert_allclose(actual, np.einsum("re,ri,eoi->ro", one_hot, x, weight), rtol=1e-4, atol=1e-3)


def test_it_can_be_vmapped():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 5, 4)).astype(np.float32), rng.normal(size=(2, 3, 4)).astype(np.float32)
    groups, one_hot = make_groups([2, 3], 5)
    with interpret_triton():
        actual = jax.vmap(lambda x: grouped_matmul(x, weight, groups))(x)
    assert_close(actual, np.einsum("re,bri,eoi->bro", one_hot, x, weight), 1e-5)


@pytest.mark.slow
def test_a_layer_with_lora_on_a_mesh_matches_the_reference_on_one_device():
    x = np.random.default_rng(0).normal(size=(3, 7, 20)).astype(np.float32)

    def compute_gradients(mesh):
        init = jax.nn.initializers.normal(0.3)
        layer = jaxmp.init(lambda rngs: nn.MixtureOfExperts(20, 12, experts=3, init=init, rngs=rngs), mesh=mesh)
        jaxmp.add_lora(layer, 2, targets="all")
        gradients = jax.jit(
            jax.grad(lambda layer: jax.numpy.sin(layer(x)).sum()), out_shardings=jax.NamedSharding(mesh, jax.P())
        )
        return jax.tree.leaves(jax.device_get(gradients(layer)))

    with interpret_triton() as launches:
        actual = compute_gradients(jaxmp.make_mesh(expert=2, devices=jax.devices()[:2]))
    assert {shapes["weight_ptr"][1] for _, shapes in launches if "weight_ptr" in shapes} == {2}  # of 3 experts
    for a, b in zip(actual, compute_gradients(mesh("1x1")), strict=True):
        assert_close(a, b, 1e-4)
