"""The kernels of the grouped matmul. `triton.py` prepares their inputs."""

import triton
import triton.language as tl

from jaxmp.quantization import LARGEST_INT8

_LARGEST_INT8 = tl.constexpr(LARGEST_INT8)

# fmt: off


@triton.jit
def multiply_kernel(
    input_ptr: tl.tensor, weight_ptr: tl.tensor, scale_ptr: tl.tensor, nf4_ptr: tl.tensor, tile_ptr: tl.tensor,
    output_ptr: tl.tensor,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, SCALE_COUNT: tl.constexpr, IS_NF4: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:
    """One tile of input [rows, DEPTH] times some columns of its matrix. The grid is (tiles * column blocks,).

    A matrix is [DEPTH, WIDTH], or if TRANSPOSED, [WIDTH, DEPTH]. A quantized one has [WIDTH, SCALE_COUNT] scales.
    """
    block_count = tl.cdiv(WIDTH, BLOCK_COLUMNS)
    tile_ptr += 3 * (tl.program_id(0) // block_count)
    matrix, start, end = tl.load(tile_ptr).to(tl.int64), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
    rows = (start + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(0) % block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    if start >= end:
        return
    if matrix < 0:
        tl.store(output_ptr + rows * WIDTH + columns, 0.0, (rows < end) & (columns < WIDTH))
        return
    row_pointers = input_ptr + tl.minimum(rows, end - 1) * DEPTH
    weight_ptr += matrix * (WIDTH * DEPTH // (2 if IS_NF4 else 1))
    scale_ptr += matrix * (WIDTH * SCALE_COUNT)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for first_index in range(0, DEPTH, BLOCK_DEPTH):
        indices = first_index + tl.arange(0, BLOCK_DEPTH)
        inputs = tl.load(row_pointers + indices[None, :], _is_below(indices[None, :], DEPTH, BLOCK_DEPTH), 0.0)
        depths = indices[:, None]
        is_valid = _is_below(depths, DEPTH, BLOCK_DEPTH) & _is_below(columns, WIDTH, BLOCK_COLUMNS)
        offsets = columns * DEPTH + depths if TRANSPOSED else depths * WIDTH + columns
        if IS_NF4:
            codes = tl.load(weight_ptr + offsets // 2, is_valid, 0).to(tl.int32) >> (4 - depths % 2 * 4) & 15
            scales = tl.load(scale_ptr + offsets // (DEPTH // SCALE_COUNT), is_valid, 0.0)
            weights = tl.load(nf4_ptr + codes) * scales
        elif SCALE_COUNT > 0:
            scales = tl.load(scale_ptr + columns, columns < WIDTH, 0.0) / _LARGEST_INT8
            weights = tl.load(weight_ptr + offsets, is_valid, 0).to(tl.float32) * scales
        else:
            weights = tl.load(weight_ptr + offsets, is_valid, 0.0)
        accumulator = tl.dot(inputs, weights.to(inputs.dtype), accumulator, input_precision=PRECISION)
    is_output = (rows < end) & _is_below(columns, WIDTH, BLOCK_COLUMNS)
    tl.store(output_ptr + rows * WIDTH + columns, accumulator.to(output_ptr.dtype.element_ty), is_output)


@triton.jit
def weight_gradient_kernel(
    gradient_ptr: tl.tensor, input_ptr: tl.tensor, offset_ptr: tl.tensor, output_ptr: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:
    """output[group] = gradient[its rows].T @ input[its rows]. The grid is (input blocks, output blocks, groups)."""
    group = tl.program_id(2)
    start, end = tl.load(offset_ptr + group), tl.load(offset_ptr + group + 1)
    input_indices = tl.program_id(0) * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
    output_indices = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_input = _is_below(input_indices, INPUTS, BLOCK_INPUTS)
    is_output = _is_below(output_indices, OUTPUTS, BLOCK_OUTPUTS)
    accumulator = tl.zeros([BLOCK_OUTPUTS, BLOCK_INPUTS], tl.float32)
    for first_row in range(start, end, BLOCK_ROWS):
        rows = (first_row + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
        is_gradient = (rows < end) & is_output[None, :]
        gradient = tl.load(gradient_ptr + rows * OUTPUTS + output_indices[None, :], is_gradient, 0.0)
        inputs = tl.load(input_ptr + rows * INPUTS + input_indices, (rows < end) & is_input, 0.0)
        accumulator = tl.dot(tl.trans(gradient), inputs, accumulator, input_precision=PRECISION)
    output_ptr += group.to(tl.int64) * (OUTPUTS * INPUTS) + output_indices[:, None] * INPUTS + input_indices
    tl.store(output_ptr, accumulator.to(output_ptr.dtype.element_ty), is_output[:, None] & is_input)


@triton.jit
def _is_below(indices: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`indices < SIZE`, as a constant if no block overhangs, so that the compiler removes the mask."""
    return tl.full(indices.shape, True, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE
