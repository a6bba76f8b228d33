"""The links that a collective uses: those within a node, and the network between nodes."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxmp.analysis.collectives import Collective
from jaxmp.gpus import GPU


class Route(NamedTuple):
    axes: str  # the mesh axes that it crosses, written as in `Collective.axis`
    all_to_all: bool = False  # or else each device sends to its neighbour in a ring


@dataclass(frozen=True)
class Communication:
    """What one device sends in a step, or in a call of `generate`."""

    bytes: Mapping[Route, float]
    collectives: float

    @property
    def total(self) -> float:
        return sum(self.bytes.values())

    @classmethod
    def of(cls, collectives: Sequence[Collective]) -> "Communication":
        sent: Counter[Route] = Counter()
        for collective in collectives:
            sent[Route(collective.axis, collective.kind == "all-to-all")] += collective.bytes
        return cls(sent, sum(collective.count for collective in collectives))

    def between_nodes(self, gpu: GPU, mesh_sizes: Mapping[str, int]) -> float:
        """The part of `total` that leaves the node, on average over a group's devices."""
        return sum(count * _leaving(route, gpu, mesh_sizes) for route, count in self.bytes.items())

    def seconds(self, gpu: GPU, mesh_sizes: Mapping[str, int]) -> float:
        """Each collective uses both kinds of link at once, and the slower decides."""
        seconds = 0.0
        for route, count in self.bytes.items():
            leaving = _leaving(route, gpu, mesh_sizes)
            seconds += count * max((1 - leaving) / gpu.link, leaving / gpu.network)
        return seconds


def _leaving(route: Route, gpu: GPU, mesh_sizes: Mapping[str, int]) -> float:
    return _share_between_nodes(route, gpu.per_node, tuple(mesh_sizes.items()))


@functools.cache
def _share_between_nodes(route: Route, per_node: int, mesh: tuple[tuple[str, int], ...]) -> float:
    """For the group that leaves its nodes most. `make_mesh` fills one node after another."""
    sizes = [size for _, size in mesh]
    crossed = [dim for dim, (axis, _) in enumerate(mesh) if axis in route.axes.split(",")]
    nodes = np.arange(np.prod(sizes)).reshape(sizes) // per_node
    members = int(np.prod([sizes[dim] for dim in crossed]))
    if members == 1:
        return 0
    groups = np.moveaxis(nodes, crossed, range(-len(crossed), 0)).reshape(-1, members)
    if route.all_to_all:
        return float((groups[:, :, None] != groups[:, None]).sum((1, 2)).max() / (members * (members - 1)))
    return float((groups != np.roll(groups, 1, axis=1)).mean(1).max())
