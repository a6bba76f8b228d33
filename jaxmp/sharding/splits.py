"""Choosing the dimension of a stored array that each mesh axis splits."""

import math
from collections.abc import Mapping, Sequence

from jaxmp.sharding.axes import LAYERS, Axes, layer_axes
from jaxmp.sharding.mesh import STAGE

# The mesh axes over which FSDP shards weights, and ZeRO optimiser state, unless a rule has given them a dimension.
FSDP_AXES = ("data", "expert", "context")

Spec = list[list[str]]  # for each dimension, the mesh axes that shard it

# How much padding may enlarge the dimension that is the best one to split. Beyond that, another is padded.
_MOST_GROWTH = 1.125
_MOST_FSDP_GROWTH = 1.02


def is_matrix(axes: Axes) -> bool:
    """Whether a weight is worth padding. A vector is small, and a stock layer, which names no axes, reads its own."""
    dims = [name for name in layer_axes(axes) if name != "head_dim"]
    return len(dims) > 1 and any(dims)


def storage_spec(
    shape: Sequence[int],
    axes: Axes,
    sizes: Mapping[str, int],
    requests: Mapping[str, int],
    *,
    over_data: bool,
    may_pad: bool,
) -> Spec:
    """Each mesh axis splits the dimension in `requests`, or else another that divides, or else one that is padded.

    The axes that request one dimension stay together, with padding if `may_pad` allows. From different dimensions, XLA
    would bring them back to an uneven one by replicating the array.

    With `over_data`, the FSDP axes split the array too. Without `may_pad`, an axis that divides nothing is left out.
    """
    splits = _Splits(shape, axes, sizes)
    requested = {dim: [axis for axis in requests if requests[axis] == dim] for dim in requests.values()}
    unassigned = {}
    for dim, mesh_axes in requested.items():
        # On another dimension, `stage` would send the weight over the slowest links at every step.
        must_stay = may_pad and mesh_axes[0] == STAGE
        if must_stay or splits.divides(mesh_axes, dim):
            splits.assign(mesh_axes, dim)
        else:
            unassigned[dim] = mesh_axes
    for dim, mesh_axes in unassigned.items():
        if splits.assign_evenly(mesh_axes):
            continue
        if may_pad:
            splits.assign_padded(mesh_axes, dim, _MOST_GROWTH)
        else:
            splits.assign_separately(mesh_axes, dim)

    fsdp_axes = [axis for axis in FSDP_AXES if sizes.get(axis, 1) > 1 and axis not in requests]
    # Together if they can be: on two dimensions, XLA all-reduces the gradient where a reduce-scatter would do.
    if over_data and fsdp_axes and not splits.assign_evenly(fsdp_axes):
        for mesh_axis in fsdp_axes:
            if not splits.assign_evenly([mesh_axis]) and may_pad:
                splits.assign_padded([mesh_axis], splits.whole_dims()[0], _MOST_FSDP_GROWTH)
    return splits.spec


class _Splits:
    def __init__(self, shape: Sequence[int], axes: Axes, sizes: Mapping[str, int]) -> None:
        self.shape = shape
        self.axes = axes
        self.sizes = sizes
        self.spec: Spec = [[] for _ in shape]
        # A scan reads one layer at a time, so sharding the layers would all-gather all of them.
        self.dims = [dim for dim in range(len(shape)) if axes[dim] != LAYERS]

    def whole_dims(self) -> list[int]:
        """Those that nothing splits yet; or all, if there is none."""
        return [dim for dim in self.dims if not self.spec[dim]] or self.dims

    def divides(self, mesh_axes: Sequence[str], dim: int) -> bool:
        return self.shape[dim] % self._ways([*self.spec[dim], *mesh_axes]) == 0

    def assign(self, mesh_axes: Sequence[str], dim: int) -> None:
        self.spec[dim].extend(mesh_axes)

    def assign_evenly(self, mesh_axes: Sequence[str]) -> bool:
        """Give them one dimension together, if any divides."""
        candidates = [dim for dim in self.dims if self.divides(mesh_axes, dim)]
        if not candidates:
            return False
        if mesh_axes[0] in FSDP_AXES and "vocab" not in self.axes:
            # A GPU all-gathers along the outermost dimension. For any other, XLA transposes all the layers.
            self.assign(mesh_axes, candidates[0])
        else:
            # The largest dimension that is still whole, or else the largest.
            self.assign(mesh_axes, max(candidates, key=lambda dim: (not self.spec[dim], self._shard_size(dim))))
        return True

    def assign_separately(self, mesh_axes: Sequence[str], dim: int) -> None:
        """Give `dim` the outermost `mesh_axes` that divide it. In a matrix, the rest take any dimension they divide."""
        remaining = list(mesh_axes)
        while remaining and self.divides(remaining[:1], dim):
            self.assign([remaining.pop(0)], dim)
        if is_matrix(self.axes):
            for mesh_axis in remaining:
                self.assign_evenly([mesh_axis])

    def assign_padded(self, mesh_axes: Sequence[str], preferred: int, most_growth: float) -> None:
        def growth(dim: int) -> float:
            ways = self._ways([*self.spec[dim], *mesh_axes])
            return math.ceil(self.shape[dim] / ways) * ways / self.shape[dim]

        self.assign(mesh_axes, preferred if growth(preferred) <= most_growth else min(self.whole_dims(), key=growth))

    def _shard_size(self, dim: int) -> int:
        return self.shape[dim] // self._ways(self.spec[dim])

    def _ways(self, mesh_axes: Sequence[str]) -> int:
        return math.prod(self.sizes[axis] for axis in mesh_axes)
