"""The collectives in a compiled program, and how often one run of the program executes each."""

import math
import re
from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmp.analysis import hlo

_KINDS = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")


@dataclass(frozen=True)
class Collective:
    kind: str
    axis: str  # the mesh axes that it crosses, such as "model" or "data,model"
    devices: int  # in each group
    dtype: str
    shape: tuple[int, ...]  # of its result on one device
    count: int
    bytes: int  # that one device sends, in all `count` of them

    def crosses(self, mesh_axis: str) -> bool:
        return mesh_axis in self.axis.split(",")

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def sent_share(kind: str, devices: int) -> float:
    """The bytes that one device sends for each byte of its result, by the usual ring algorithms."""
    if kind == "reduce-scatter":
        return devices - 1
    if kind == "collective-permute":
        return 1
    others = (devices - 1) / devices
    return 2 * others if kind == "all-reduce" else others


def collectives_of(compiled: jax.stages.Compiled, mesh: Mesh, unknown_trips: int = 1) -> list[Collective]:
    """The program's collectives, the costliest first. Equal ones are counted together.

    A loop whose length depends on the data is taken to run `unknown_trips` times, unless it names its average.
    """
    program = hlo.parse(compiled.as_text() or "")
    counts: Counter[tuple[str, str, int, hlo.ArrayType]] = Counter()
    for instruction, computation, times in hlo.executed(program, unknown_trips):
        kind = instruction.opcode.removesuffix("-start")
        if kind not in _KINDS:
            continue
        group = _first_group(instruction.attributes, mesh.size)
        if len(group) > 1:
            for result in _results(instruction, computation):
                counts[kind, _crossed_axes(group, mesh), len(group), result] += round(times)

    found = []
    for (kind, axis, devices, result), count in counts.items():
        sent = count * math.prod(result.shape) * result.bits / 8 * sent_share(kind, devices)
        found.append(Collective(kind, axis, devices, result.dtype, result.shape, count, round(sent)))
    return sorted(found, key=lambda collective: -collective.bytes)


def _results(collective: hlo.Instruction, computation: hlo.Computation) -> list[hlo.ArrayType]:
    """The start of an asynchronous collective returns its operands too, so its results are read from its end."""
    if collective.opcode.endswith("-start"):
        done = collective.opcode.replace("-start", "-done")
        for instruction in computation.values():
            if instruction.opcode == done and instruction.operands == [collective.name]:
                return instruction.results
    return collective.results


def _first_group(attributes: str, devices: int) -> list[int]:
    """The devices of a collective's first group. XLA has several ways to write the groups."""
    # replica_groups={{0,4},{1,5}}
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return hlo.integers(listed[1])

    # source_target_pairs={{0,1},{1,0}}
    if permutation := re.search(r"source_target_pairs=\{(\S+)\}", attributes):
        pairs = np.reshape(hlo.integers(permutation[1]), (-1, 2)).tolist()
        return next(([source, target] for source, target in pairs if source != target), [0])

    # replica_groups=[4,2]<=[2,4]T(1,0)
    if ranged := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", attributes):
        groups = _transposed_range(devices, ranged[2], ranged[3]).reshape(hlo.integers(ranged[1]))
        return groups[0].tolist()

    # replica_groups=mesh['axis_0'=4,'axis_1'=2], device_ids=([2,4]T(1,0)) {'axis_1'}
    if meshed := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", attributes):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", meshed[1])}
        grid = _device_order(meshed[2] or "", devices).reshape(list(sizes.values()))
        crossed = re.findall(r"'(\w+)'", meshed[3])
        first = tuple(slice(None) if name in crossed else 0 for name in sizes)
        return grid[first].ravel().tolist()

    return list(range(devices))


def _device_order(device_ids: str, devices: int) -> np.ndarray:
    if transposed := re.fullmatch(r"\[([\d,]+)\]T\(([\d,]+)\)", device_ids):
        return _transposed_range(devices, transposed[1], transposed[2])
    listed = hlo.integers(device_ids)
    return np.array(listed) if len(listed) == devices else np.arange(devices)


def _transposed_range(devices: int, shape: str, permutation: str | None) -> np.ndarray:
    return np.arange(devices).reshape(hlo.integers(shape)).transpose(hlo.integers(permutation) or None)


def _crossed_axes(group: list[int], mesh: Mesh) -> str:
    """The mesh axes along which the group's devices differ."""
    coordinates = dict(zip(mesh.axis_names, np.unravel_index(group, mesh.axis_sizes), strict=True))
    return ",".join(name for name, values in coordinates.items() if len(set(values)) > 1)
