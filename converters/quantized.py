"""Checkpoints that were published quantised. Their weights become lazy float32 tensors, which every name map takes."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxmp.converters.files.views import damaged
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.data.files import parse_json
from jaxmp.errors import JaxmpError
from jaxmp.quantization import LARGEST_INT8, nibbles
from jaxmp.tensor import Tensor

_FLOAT32 = np.dtype(np.float32)
_FP8 = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
_METHODS = ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit", "fp8", "fbgemm_fp8")
_OTHER_SETTINGS = ("quantization_args", "lora_args")  # of Meta's quantised releases
_OTHER_TENSORS = r"\.(qweight|qzeros|scales|weight_scale|weight_scale_inv|weight_packed|SCB|absmax|quant_map)$"
_OF_ACTIVATIONS = r"[._](input_scale|input_scale_ub|output_scale|activation_scale|k_scale|v_scale|kv_scale)$"
_REMEDY = "jaxmp opens bitsandbytes, FP8 and ChatGLM's int4 and int8. Use the original checkpoint, with --quantize."


def check_method(settings: Settings) -> None:
    """Refuse by name a kind of quantisation that is not read."""
    for key in _OTHER_SETTINGS:
        if settings.values.get(key):
            raise JaxmpError(f"The weights are quantised: {settings.path} has {key}. {_REMEDY}")
    described = settings.section("quantization_config").values
    method = described.get("quant_method")
    if method is None and (described.get("load_in_4bit") or described.get("load_in_8bit")):
        method = "bitsandbytes"
    if method == "compressed-tensors":
        kinds = {(weights.get("type"), weights.get("num_bits")) for weights in _compressed_weights(settings)}
        is_plain = not described.get("transform_config") and "pack" not in str(described.get("format"))
        method = "fp8" if kinds == {("float", 8)} and is_plain else f"{method}, {described.get('format')}"
    if described and method not in _METHODS:
        raise JaxmpError(
            f"The weights are quantised: {settings.path} has quantization_config ({method!s:.60}). {_REMEDY}"
        )


def dequantized(shards: Shards) -> Shards:
    """`shards` with float weights, and without their scales."""
    check_method(shards.settings)
    file = shards.ranks[0]
    tensors = dict(file.tensors)
    found: set[str] = set()
    if shards.layout == "hf":
        reader = _Reader(tensors, shards.settings, file.path)
        found = set(reader.convert_all())
    if left := [name for name in tensors if re.search(_OTHER_TENSORS, name)]:
        raise JaxmpError(f"The weights are quantised: {file.path} has {left[0]}. {_REMEDY}")
    if not found:
        return shards

    tensors = {name: tensor for name, tensor in tensors.items() if not re.search(_OF_ACTIVATIONS, name)}
    smallest = "nf4" if found == {"bitsandbytes nf4"} else "int8"
    shards.notices.append(
        f"The weights are stored as {' and '.join(sorted(found))}. They are read as the numbers that they stand for, "
        f"and activations are not quantised. To keep them small in memory, give --quantize {smallest}."
    )
    return dataclasses.replace(shards, ranks=[dataclasses.replace(file, tensors=tensors)])


def _compressed_weights(settings: Settings) -> list[dict[str, object]]:
    """How each group of compressed-tensors' layers has its weights quantised."""
    groups = settings.section("quantization_config").section("config_groups")
    described = [groups.section(name).section("weights").values for name in groups.values]
    return [weights for weights in described if weights]


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Replaces each quantised weight of `tensors`, and takes out the tensors that describe it."""

    tensors: dict[str, Tensor]
    settings: Settings
    path: Path

    def convert_all(self) -> Iterator[str]:
        """Yields the name of each weight's format."""
        for name, tensor in list(self.tensors.items()):
            module = name.removesuffix(".weight")
            if match := re.fullmatch(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)", name):
                self.tensors[match[1]] = self._as_conv1d(self._four_bit(match[1], self._take(name)))
                yield f"bitsandbytes {match[2]}"
            elif tensor.dtype == np.int8 and f"{module}.SCB" in self.tensors:
                self.tensors[name] = self._as_conv1d(self._eight_bit(tensor, module))
                yield "bitsandbytes int8"
            elif tensor.dtype in _FP8 and (f"{name}_scale" in self.tensors or f"{name}_scale_inv" in self.tensors):
                # Both kinds multiply: "inv" is the inverse of what the weight was multiplied by.
                scales = self.tensors.pop(f"{name}_scale_inv", None) or self._take(f"{name}_scale")
                self.tensors[name] = self._scaled(name, tensor, scales)
                yield "FP8"
            elif tensor.dtype == np.int8 and f"{name}_scale" in self.tensors and "quantization_bit" in self.settings:
                bits = self.settings.get("quantization_bit", int)
                self.tensors[name] = self._scaled(name, self._unpacked(tensor, bits), self._take(f"{name}_scale"))
                yield f"int{bits}"

    def _take(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise damaged(self.path, f"it lacks {name}, which a quantised weight needs")
        return self.tensors.pop(name)

    def _four_bit(self, name: str, described: Tensor) -> Tensor:
        state = Settings(parse_json(described.read().tobytes(), f"{name}'s quant_state in {self.path}"), self.path)
        shape = tuple(state.whole_numbers("shape"))
        block = state.get("blocksize", int)
        packed, table, scales = (self._take(name + suffix) for suffix in ("", ".quant_map", ".absmax"))
        size = math.prod(shape)
        fits = size > 0 and block > 0 and table.shape == (16,) and scales.shape == (math.ceil(size / block),)
        if not fits or packed.nbytes < size / 2:
            raise damaged(self.path, f"the tensors of {name} do not fit its quant_state")
        read_scales = self._nested(name, scales, state) if "nested_blocksize" in state else scales.read

        def read() -> np.ndarray:
            codes = nibbles(packed.read().reshape(-1).view(np.uint8))[:size]  # FSDP has them stored as floats
            return _blockwise(table.read()[codes], read_scales(), block).reshape(shape)

        return Tensor(shape, _FLOAT32, read)

    def _nested(self, name: str, codes: Tensor, state: Settings) -> Callable[[], np.ndarray]:
        """With double quantisation, the scales are 8-bit codes with scales of their own."""
        table, scales = (self._take(f"{name}.nested_{part}") for part in ("quant_map", "absmax"))
        block, offset = state.get("nested_blocksize", int), state.get("nested_offset", float)
        fits = block > 0 and table.shape == (256,) and scales.shape == (math.ceil(codes.shape[0] / block),)
        if not fits or codes.dtype != np.uint8:
            raise damaged(self.path, f"the nested scales of {name} do not fit its quant_state")
        return lambda: _blockwise(table.read()[codes.read()], scales.read(), block) + np.float32(offset)

    def _eight_bit(self, codes: Tensor, module: str) -> Tensor:
        order = self.tensors.pop(f"{module}.weight_format", None)
        if order is not None and order.read().any():
            raise JaxmpError(f"{module} in {self.path} is stored in a GPU's tiles, and not by rows. {_REMEDY}")
        fractions = codes.convert(lambda x: x / np.float32(LARGEST_INT8), _FLOAT32)
        return self._scaled(module, fractions, self._take(f"{module}.SCB"))

    def _as_conv1d(self, weight: Tensor) -> Tensor:
        """bitsandbytes makes linear layers of GPT-2's, whose own weights are transposed."""
        is_gpt2 = self.settings.values.get("model_type") == "gpt2"
        return weight.map(np.transpose, weight.shape[::-1]) if is_gpt2 else weight

    def _unpacked(self, codes: Tensor, bits: int) -> Tensor:
        if bits not in (4, 8):
            raise JaxmpError(
                f"{self.settings.path} has quantization_bit {bits}, but its weights are quantised. Set 4 or 8."
            )
        return codes if bits == 8 else codes.map(nibbles, (*codes.shape[:-1], 2 * codes.shape[-1]))

    def _scaled(self, name: str, values: Tensor, scales: Tensor) -> Tensor:
        """`scales` are for the whole tensor, for each row, or for each tile."""
        shape = values.shape
        counts = scales.shape + (1,) * (len(shape) - len(scales.shape))
        tile = self._tile(shape, counts)
        if tile is None:
            raise damaged(self.path, f"the scales of {name}, {scales.shape}, do not fit its shape {shape}")

        def read_rows(start: int, stop: int) -> np.ndarray:
            ranges = [np.arange(start, stop), *map(np.arange, shape[1:])]
            own = [
                indices // side if count > 1 else [0] for indices, side, count in zip(ranges, tile, counts, strict=True)
            ]
            factors = scales.read().astype(np.float32).reshape(counts)[np.ix_(*own)]
            return values.rows(start, stop).read().astype(np.float32) * factors

        return Tensor(shape, _FLOAT32, lambda: read_rows(0, shape[0]), read_rows if values.read_rows else None)

    def _tile(self, shape: tuple[int, ...], counts: tuple[int, ...]) -> list[int] | None:
        """The sides of the part of a weight that shares a scale, if there are `counts` such parts."""
        if len(counts) != len(shape) or not all(counts):
            return None
        named = self.settings.section("quantization_config").whole_numbers("weight_block_size")
        for weights in _compressed_weights(self.settings):
            named = named or Settings(weights).whole_numbers("block_structure")
        even = [size // count for size, count in zip(shape, counts, strict=True)]
        for tile in ([1] * (len(shape) - len(named)) + named, even):
            if len(tile) == len(shape) and all(tile) and tuple(map(math.ceil, np.divide(shape, tile))) == counts:
                return tile
        return None


def _blockwise(values: np.ndarray, scales: np.ndarray, block: int) -> np.ndarray:
    return values.astype(np.float32) * scales.astype(np.float32).repeat(block)[: len(values)]
