"""Parsing the text of a compiled XLA program (HLO) into computations and instructions."""

import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jaxmp.sharding.tracing import EXPECTED_TRIPS

ENTRY = ""  # the name under which `parse` lists the program's entry computation

# ENTRY %name (parameters) -> result {
#   ROOT %name = f32[8,100]{1,0} opcode(%operand, %operand), attributes
# }
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([^\s,]+)")
_CALLED = re.compile(r"(body|condition|calls|to_apply|\w+_computation)=%([^\s,)]+)")
# A loop's name ends in its innermost scope, maybe in brackets as in "transpose(jvp(scope))", and then "/while".
_OWN_EXPECTED_TRIPS = rf'op_name="[^"]*{EXPECTED_TRIPS.pattern}\)*/while"'
_TRITON_TARGET = 'custom_call_target="triton_kernel_call_ffi"'
_ESTIMATED_FLOPS = r'cost_estimate_json = "[^"]*\\22flops\\22: *(\d+)'  # MLIR writes a quote as \22
_MLIR_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")
_CALL_NAME = re.compile(rb"\x22.(\w+)\Z", re.DOTALL)  # the last field of a TritonAnyKernelCall: tag, length, name


class ArrayType(NamedTuple):
    dtype: str  # as XLA spells it, such as "bf16"
    bits: int  # of one element
    shape: tuple[int, ...]

    @property
    def total_bits(self) -> int:
        return self.bits * math.prod(self.shape)


@dataclass(frozen=True)
class Instruction:
    name: str
    results: list[ArrayType]  # several, if it returns a tuple
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        """The size of its results."""
        return sum(result.total_bits for result in self.results) // 8

    def attribute(self, pattern: str) -> str | None:
        """The first group of `pattern`, if the attributes match it."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None

    def trip_count(self, default: int) -> float:
        """How often a `while` runs its body. If that depends on the data: the average that it names, or `default`."""
        known = self.attribute(r'"known_trip_count":\{"n":"(\d+)"')
        return float(known or self.attribute(_OWN_EXPECTED_TRIPS) or default)

    def branches(self) -> list[str]:
        """The computations among which a `conditional` chooses by index."""
        return _NAME.findall(self.attribute(r"branch_computations=\{(.*?)\}") or "")


Computation = dict[str, Instruction]  # by name, with the root last


def parse(text: str) -> dict[str, Computation]:
    """The program's computations, by name."""
    return {ENTRY if is_entry else name: _instructions(body) for is_entry, name, body in _COMPUTATION.findall(text)}


def executed(
    program: dict[str, Computation], unknown_trips: int, name: str = ENTRY, times: float = 1
) -> Iterator[tuple[Instruction, Computation, float]]:
    """Each instruction of the computation `name` and of those it calls, with its computation and how often it runs."""
    for instruction in program[name].values():
        yield instruction, program[name], times
        for role, called in _CALLED.findall(instruction.attributes):
            trips = instruction.trip_count(unknown_trips) if role == "body" else 1
            yield from executed(program, unknown_trips, called, times * trips)
        for branch in instruction.branches():  # all of them count, since any may run
            yield from executed(program, unknown_trips, branch, times)


def product_flops(instruction: Instruction, computation: Computation) -> int:
    """The FLOPs of a `dot`, a cuBLAS call or a Triton call with a cost estimate; 0 for any other instruction."""
    if _TRITON_TARGET in instruction.attributes:
        return int(instruction.attribute(_ESTIMATED_FLOPS) or 0)
    if instruction.opcode == "dot":
        contracted = instruction.attribute(r"lhs_contracting_dims=\{(.*?)\}")
    elif "__cublas" in instruction.attributes:
        contracted = instruction.attribute(r'"lhs_contracting_dimensions":\[(.*?)\]')
    else:
        return 0
    left = computation[instruction.operands[0]].results[0]
    inner = math.prod(left.shape[dim] for dim in integers(contracted))
    return 2 * inner * math.prod(instruction.results[0].shape)


def get_triton_kernel_name(instruction: Instruction) -> str | None:
    """The name that `launch_kernel` gave a Triton call, such as "norm_forward_kernel"; otherwise None."""
    if _TRITON_TARGET not in instruction.attributes:
        return None
    # The name is only in `opaque`, an MLIR string literal that holds a zlib-compressed protobuf.
    escaped = (instruction.attribute(r'opaque = "([^"]*)"') or "").encode()
    compressed = _MLIR_ESCAPE.sub(lambda found: b"\\" if found[1] == b"\\" else bytes([int(found[1], 16)]), escaped)
    name = _CALL_NAME.search(zlib.decompress(compressed))
    return name[1].decode() if name else None


def integers(text: str | None) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text or "")]


def _instructions(body: str) -> Computation:
    computation = {}
    for name, result, opcode, operands, attributes in _INSTRUCTION.findall(body):
        # A boolean, "pred", has no width in its name, and takes a byte.
        results = [
            ArrayType(dtype, int(bits or 8), tuple(integers(dims))) for dtype, bits, dims in _ARRAY.findall(result)
        ]
        computation[name] = Instruction(name, results, opcode, _NAME.findall(operands), attributes)
    return computation
