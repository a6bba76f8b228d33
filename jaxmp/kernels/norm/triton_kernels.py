"""RMSNorm, or with HAS_BIAS LayerNorm, of the rows of an array [row_count, WIDTH]."""

import triton
import triton.language as tl

# fmt: off


@triton.jit
def forward_kernel(
    input_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, row_count: tl.tensor, output_ptr: tl.tensor,
    WIDTH: tl.constexpr, EPS: tl.constexpr, HAS_BIAS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Each program takes one block of rows."""
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    offsets, is_valid = _locate_block(tl.program_id(0), row_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    standardized, _ = _standardize(tl.load(input_ptr + offsets, is_valid, 0.0), is_valid, WIDTH, EPS, HAS_BIAS)
    output = standardized * tl.load(weight_ptr + columns, columns < WIDTH, 0.0)
    if HAS_BIAS:
        output += tl.load(bias_ptr + columns, columns < WIDTH, 0.0)
    tl.store(output_ptr + offsets, output.to(output_ptr.dtype.element_ty), is_valid)


@triton.jit
def backward_kernel(
    input_ptr: tl.tensor, d_residual_ptr: tl.tensor, d_output_ptr: tl.tensor, weight_ptr: tl.tensor,
    row_count: tl.tensor, d_input_ptr: tl.tensor, sum_ptr: tl.tensor,
    WIDTH: tl.constexpr, EPS: tl.constexpr, HAS_BIAS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:
    """The programs take the blocks in turn. `sum_ptr` [programs, 1 or 2, WIDTH] gets their d_weight and d_bias."""
    columns = tl.arange(0, BLOCK_WIDTH)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0)[None, :]
    d_weight = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    d_bias = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        offsets, is_valid = _locate_block(block, row_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
        inputs = tl.load(input_ptr + offsets, is_valid, 0.0)
        d_output = tl.load(d_output_ptr + offsets, is_valid, 0.0).to(tl.float32)
        d_residual = tl.load(d_residual_ptr + offsets, is_valid, 0.0)
        standardized, inverse_rms = _standardize(inputs, is_valid, WIDTH, EPS, HAS_BIAS)
        d_weight += d_output * standardized
        gradient = d_output * weight
        d_input = gradient - standardized * (tl.sum(gradient * standardized, 1, keep_dims=True) / WIDTH)
        if HAS_BIAS:
            d_bias += d_output
            d_input -= tl.sum(gradient, 1, keep_dims=True) / WIDTH
        tl.store(d_input_ptr + offsets, (d_input * inverse_rms + d_residual).to(d_input_ptr.dtype.element_ty), is_valid)
    sum_ptr += tl.program_id(0) * (2 * WIDTH if HAS_BIAS else WIDTH)
    tl.store(sum_ptr + columns, tl.sum(d_weight, 0), columns < WIDTH)
    if HAS_BIAS:
        tl.store(sum_ptr + WIDTH + columns, tl.sum(d_bias, 0), columns < WIDTH)


@triton.jit
def _locate_block(
    block: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a block of rows, and their mask."""
    rows = (block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    return rows * WIDTH + columns, (rows < row_count) & (columns < WIDTH)


@triton.jit
def _standardize(
    inputs: tl.tensor, is_valid: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr, CENTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows with a mean square of 1, and zeros where they are not valid; and the factors that scaled them."""
    values = inputs.to(tl.float32)
    if CENTER:
        values = tl.where(is_valid, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + EPS)
    return tl.where(is_valid, values * inverse_rms, 0.0), inverse_rms
