"""The quantised values, against bitsandbytes."""

import numpy as np
import pytest

from jaxmp.kernels.dequantize import dequantize
from jaxmp.quantization import Form, dequantized
from jaxmp.tensor import Tensor

FLOAT32 = np.dtype(np.float32)
# Rows of whole blocks, blocks that run on into the next row and end short, and heads.
SHAPES = [((5, 128), 1), ((7, 100), 1), ((1500, 48), 1), ((3, 4, 48), 1), ((10, 12, 6), 2)]


def weight_of(shape):
    weight = np.random.default_rng(0).standard_t(4, shape).astype(np.float32)
    weight[1] = 0
    return weight


@pytest.mark.parametrize(("shape", "inputs"), SHAPES)
def test_nf4_is_bitsandbytes(shape, inputs):
    functional = pytest.importorskip("bitsandbytes.functional")
    torch = pytest.importorskip("torch")
    weight = weight_of(shape)
    packed, state = functional.quantize_4bit(
        torch.tensor(weight.reshape(len(weight), -1)), quant_type="nf4", blocksize=64
    )
    wanted = functional.dequantize_4bit(packed, state).numpy().reshape(shape)
    codes, scales = Form("nf4", shape, inputs).quantized(Tensor.of(weight))
    assert codes.read().tobytes() == packed.numpy().tobytes()
    np.testing.assert_array_equal(dequantized(codes, scales, FLOAT32).read(), wanted)
    np.testing.assert_array_equal(dequantize(codes.read(), scales.read(), FLOAT32), wanted)


@pytest.mark.parametrize(("shape", "inputs"), SHAPES)
def test_int8_is_within_half_a_step_of_each_outputs_own_range(shape, inputs):
    weight = weight_of(shape)
    codes, scales = Form("int8", shape, inputs).quantized(Tensor.of(weight))
    step = abs(weight).max(tuple(range(-inputs, 0)), keepdims=True) / 127
    for values in (dequantized(codes, scales, FLOAT32).read(), dequantize(codes.read(), scales.read(), FLOAT32)):
        assert (abs(values - weight) <= 0.5001 * step).all()


@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize(("shape", "inputs"), SHAPES)
def test_a_shard_read_alone_and_a_second_quantisation_give_the_same_codes(shape, inputs, kind):
    form = Form(kind, shape, inputs)
    first = form.quantized(Tensor.of(weight_of(shape)))
    second = form.quantized(dequantized(*first, FLOAT32))
    for tensor, again in zip(first, second, strict=True):
        whole = tensor.read()
        assert whole.shape == tensor.shape and whole.dtype == tensor.dtype
        np.testing.assert_array_equal(tensor.rows(1, 3).read(), whole[1:3])
        np.testing.assert_array_equal(again.read(), whole)


def test_experts_share_no_block():
    weight = weight_of((3, 5, 20))
    together = Form("nf4", weight.shape, 1, experts=True).quantized(Tensor.of(weight))
    for tensor, alone in zip(together, Form("nf4", (5, 20), 1).quantized(Tensor.of(weight[2])), strict=True):
        np.testing.assert_array_equal(tensor.read()[2], alone.read())


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_a_weight_that_is_no_number_stays_so(kind):
    weight = weight_of((3, 64))
    weight[2, 5] = np.nan
    values = dequantized(*Form(kind, weight.shape, 1).quantized(Tensor.of(weight)), FLOAT32).read()
    assert np.isnan(values[2, 5]) and np.isfinite(values[:2]).all()
