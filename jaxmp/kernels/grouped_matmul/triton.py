"""The grouped matmul in Triton: one launch, whatever the sizes of the groups."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxmp.kernels.array_ops import round_up
from jaxmp.kernels.grouped_matmul.groups import Groups, InStack
from jaxmp.kernels.matmul.api import matmul_precision
from jaxmp.kernels.triton_launch import get_block_size, has_large_shared_memory, launch_kernel
from jaxmp.quantization import CODES, NF4

_KERNELS = "jaxmp.kernels.grouped_matmul.triton_kernels"
_MIN_ROWS_FOR_LARGE_TILES = 32  # of an expert. With fewer, reading its matrix takes most of the time.


@dataclass(frozen=True)
class Tiles:
    """The largest block of a result, `rows` by `columns`; the step along the summed `depth`; and launch options."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class TritonBackend:
    """The functions of the module `reference`, for a GPU of this compute `capability`."""

    capability: int

    def multiply(
        self, x: jax.Array, weight: InStack, groups: Groups, over: int, scales: InStack | None = None
    ) -> jax.Array:
        row_count, depth = x.shape
        width = weight.stack.shape[3 - over]
        is_nf4 = weight.stack.dtype == CODES["nf4"]
        tiles = self.select_tiles(x, groups, is_converted=weight.stack.dtype != x.dtype)
        tile_table = _make_tile_table(groups.sizes, row_count, tiles.rows, weight.layer * weight.stack.shape[1])
        block_columns = _fit_block(width, tiles.columns)
        inputs = {
            "input_ptr": x,
            "weight_ptr": weight.stack,
            "scale_ptr": None if scales is None else scales.stack,
            "nf4_ptr": jnp.asarray(NF4) if is_nf4 else None,
            "tile_ptr": tile_table,
        }
        return launch_kernel(
            f"{_KERNELS}:multiply_kernel",
            self.capability,
            inputs,
            jax.ShapeDtypeStruct((row_count, width), x.dtype),
            (len(tile_table) * math.ceil(width / block_columns),),
            flops=2 * _estimate_rows(x, groups) * depth * width,
            DEPTH=depth,
            WIDTH=width,
            TRANSPOSED=over == 1,
            SCALE_COUNT=0 if scales is None else scales.stack.shape[3],
            IS_NF4=is_nf4,
            BLOCK_ROWS=tiles.rows,
            BLOCK_COLUMNS=block_columns,
            BLOCK_DEPTH=get_block_size(depth, tiles.depth),
            **_get_launch_options(x, tiles, tiles.rows * block_columns),
        )

    def multiply_few_rows(self, x: jax.Array, weight: InStack, scales: InStack | None, groups: Groups) -> jax.Array:
        return self.multiply(x, weight, groups, over=1, scales=scales)

    def compute_weight_gradient(self, gradient: jax.Array, x: jax.Array, groups: Groups) -> jax.Array:
        outputs, inputs = gradient.shape[1], x.shape[1]
        tiles = self.select_gradient_tiles(x)
        block_outputs, block_inputs = _fit_block(outputs, tiles.rows), _fit_block(inputs, tiles.columns)
        offsets = jnp.cumulative_sum(groups.sizes.astype(jnp.int32), include_initial=True)
        return launch_kernel(
            f"{_KERNELS}:weight_gradient_kernel",
            self.capability,
            {"gradient_ptr": gradient, "input_ptr": x, "offset_ptr": offsets},
            jax.ShapeDtypeStruct((len(groups.sizes), outputs, inputs), x.dtype),
            (math.ceil(inputs / block_inputs), math.ceil(outputs / block_outputs), len(groups.sizes)),
            flops=2 * _estimate_rows(x, groups) * outputs * inputs,
            OUTPUTS=outputs,
            INPUTS=inputs,
            BLOCK_OUTPUTS=block_outputs,
            BLOCK_INPUTS=block_inputs,
            BLOCK_ROWS=tiles.depth,
            **_get_launch_options(x, tiles, block_outputs * block_inputs),
        )

    def select_tiles(self, x: jax.Array, groups: Groups, *, is_converted: bool) -> Tiles:
        """`is_converted` says that the weight is quantized or cast in the kernel, which takes more registers."""
        is_large = groups.mean_size >= _MIN_ROWS_FOR_LARGE_TILES
        if x.dtype.itemsize == 4 or is_converted:
            return Tiles(64 if is_large else 16, 64, 32 if x.dtype.itemsize == 4 else 64, warps=4, stages=2)
        if not is_large:
            return Tiles(16, 64, 128, warps=4, stages=4)
        if not has_large_shared_memory(self.capability):
            return Tiles(128, 128, 32, warps=4, stages=4)
        return Tiles(128, 256, 64, warps=8, stages=3 if self.capability == 80 else 4)

    def select_gradient_tiles(self, x: jax.Array) -> Tiles:
        if x.dtype.itemsize == 4:
            return Tiles(64, 64, 32, warps=4, stages=2)
        if not has_large_shared_memory(self.capability):
            return Tiles(128, 128, 32, warps=4, stages=4)
        return Tiles(128, 256, 64, warps=8, stages=3)


def _estimate_rows(x: jax.Array, groups: Groups) -> int:
    """How many rows have an expert under an even load."""
    return min(round(groups.mean_size * len(groups.sizes)), len(x))


def _fit_block(size: int, maximum: int) -> int:
    """The largest block up to `maximum`, or half of that if it pads `size` an eighth less."""
    block = get_block_size(size, maximum)
    if block > 64 and round_up(size, block) > 1.125 * round_up(size, block // 2):
        return block // 2
    return block


def _get_launch_options(x: jax.Array, tiles: Tiles, block_size: int) -> dict[str, str | int]:
    is_exact = matmul_precision(x.dtype) is not None or jax.config.jax_default_matmul_precision in (
        "highest",
        "float32",
    )
    return {
        "PRECISION": "ieee" if is_exact and x.dtype.itemsize == 4 else "tf32",
        "num_warps": tiles.warps if block_size >= 128 * 128 else 4,
        "num_stages": tiles.stages,
    }


def _make_tile_table(sizes: jax.Array, row_count: int, tile_rows: int, first_matrix: jax.Array | int) -> jax.Array:
    """[tiles, 3]: each tile's matrix, first row and end of rows. The matrix is -1 for the rows that have no expert.

    There are enough tiles for any `sizes`, and those that are left over are empty.
    """
    group_count = len(sizes)
    sizes = jnp.append(sizes, row_count - sizes.sum()).astype(jnp.int32)
    tile_counts = (sizes + tile_rows - 1) // tile_rows
    row_ends, tile_ends = jnp.cumsum(jnp.stack([sizes, tile_counts]), axis=1)
    tiles = jnp.arange(row_count // tile_rows + min(len(sizes), row_count))
    groups = jnp.minimum((tiles[:, None] >= tile_ends).sum(1), group_count)
    starts = (row_ends - sizes - (tile_ends - tile_counts) * tile_rows)[groups] + tiles * tile_rows
    return jnp.stack([jnp.where(groups < group_count, first_matrix + groups, -1), starts, row_ends[groups]], 1)
