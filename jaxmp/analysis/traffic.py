"""What a compiled training step asks of a GPU's memory and links, in bytes."""

import math
import re
from dataclasses import dataclass

from jaxmp.analysis import hlo
from jaxmp.analysis.attention import is_stand_in, is_triton_attention
from jaxmp.analysis.collectives import collectives_of
from jaxmp.analysis.compiling import compile_job
from jaxmp.analysis.options import Options
from jaxmp.analysis.target import Target
from jaxmp.analysis.workload import Workload
from jaxmp.kernels.cross_entropy import GPU_CHUNK
from jaxmp.training.runner import bytes_of

# Bookkeeping that launches no kernel, and collectives, which are counted apart.
_NO_KERNEL = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|add-dependency|after-all|\w+-id"
    r"|(all|async|collective|reduce-scatter|send|recv)\b.*|fusion-done"
)
_FUSIONS = ("fusion", "fusion-start")  # the second runs on another stream
_READS_A_PART = ("slice", "dynamic-slice", "gather")
# These write into their first operand, in place. The number is that of the operand which is written.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}


@dataclass(frozen=True)
class Traffic:
    """In bytes, for one device and one step."""

    runner: str
    moved: int  # read and written by all kernels but the matmuls and attention
    sent: int  # to other devices
    held: int
    fits: bool


def measure_traffic(work: Workload, target: Target, options: Options) -> Traffic:
    """The traffic of the step that `train_step` would run on `target`, if all the batch's tokens have labels."""
    runner, step = compile_job(work, target, options)
    # The one loop that does not name its length is the loss's, over all its chunks but the first.
    trips = math.ceil(work.tokens / options.batch_shards / GPU_CHUNK) - 1
    collectives = collectives_of(step, target.mesh(options), trips)
    held = bytes_of(step)
    return Traffic(
        runner=runner,
        moved=moved_bytes(step.as_text() or "", trips),
        sent=sum(collective.bytes for collective in collectives),
        held=held,
        fits=held <= target.usable,
    )


def moved_bytes(text: str, unknown_trips: int) -> int:
    """The bytes that a GPU program reads and writes outside its matmuls, attention and collectives.

    A loop whose length depends on the data is taken to run `unknown_trips` times, unless it names its average.
    """
    program = hlo.parse(text)

    def of_computation(name: str) -> float:
        return sum(of_instruction(instruction, program[name]) for instruction in program[name].values())

    def of_instruction(instruction: hlo.Instruction, computation: hlo.Computation) -> float:
        if _NO_KERNEL.fullmatch(instruction.opcode) or "AllocateBuffer" in instruction.attributes:
            return 0
        if instruction.opcode == "conditional":
            raise ValueError(f"{instruction.name} is a conditional, whose cost depends on the data.")
        called = instruction.attribute(r"(?:body|calls|to_apply)=%([^\s,]+)") or ""
        if instruction.opcode == "while":
            return of_computation(called) * instruction.trip_count(unknown_trips)
        if instruction.opcode == "call":
            return of_computation(called)

        kernel = program[called] if instruction.opcode in _FUSIONS else _as_fusion(instruction, computation)
        if is_stand_in(instruction) or any(map(_is_matmul, kernel.values())):
            return 0
        inputs = [each for each in kernel.values() if each.opcode == "parameter"]
        *_, root = kernel.values()
        return sum(_read(each, kernel) for each in inputs) + _written(root, kernel)

    return round(of_computation(hlo.ENTRY))


def _is_matmul(instruction: hlo.Instruction) -> bool:
    """Whether it is a `dot`, a cuBLAS call, or a Triton kernel for attention or the grouped matmul."""
    if instruction.opcode == "dot" or 'custom_call_target="__cublas' in instruction.attributes:
        return True
    kernel_name = hlo.get_triton_kernel_name(instruction) or ""
    return kernel_name.startswith("grouped_matmul_") or is_triton_attention(instruction)


def _as_fusion(instruction: hlo.Instruction, computation: hlo.Computation) -> hlo.Computation:
    """An instruction outside any fusion, as a fusion of its own."""
    inputs = {
        name: hlo.Instruction(name, computation[name].results, "parameter", [], "") for name in instruction.operands
    }
    return inputs | {instruction.name: instruction}


def _read(value: hlo.Instruction, kernel: hlo.Computation) -> int:
    """How many bytes of `value` the kernel reads."""
    needed = 0
    for user in kernel.values():
        if value.name not in user.operands:
            continue
        is_first = user.operands[0] == value.name
        if user.opcode == "bitcast":
            needed += _read(user, kernel)
        elif is_first and user.opcode in _READS_A_PART:
            needed += user.bytes
        elif not (is_first and user.opcode in _UPDATES):
            needed += value.bytes
    return min(needed, value.bytes)


def _written(value: hlo.Instruction, kernel: hlo.Computation) -> int:
    """How many bytes the kernel writes for its result `value`."""
    if value.opcode in ("tuple", "bitcast"):
        return sum(_written(kernel[name], kernel) for name in value.operands)
    if value.opcode in _UPDATES:
        return kernel[value.operands[_UPDATES[value.opcode]]].bytes
    return value.bytes
