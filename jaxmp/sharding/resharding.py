"""Changing an array's sharding in steps that XLA's partitioner implements.

A step adds a mesh axis to a dimension (a slice), removes one (an all-gather), or moves one to another dimension (an
all-to-all), always as the dimension's innermost axis. Given other changes in one constraint, XLA may replicate the
whole array, which it logs as an involuntary full rematerialization, or abort.
"""

import math
from collections.abc import Iterator

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmp.sharding.padded import pad_ends
from jaxmp.sharding.splits import Spec


def reshard(x: jax.Array, source: NamedSharding, target: NamedSharding) -> jax.Array:
    """Inside `jit`: `x`, which has the sharding `source`, in the sharding `target`. Either may be uneven."""

    def constrain(x: jax.Array, spec: Spec) -> jax.Array:
        partitions = PartitionSpec(*(tuple(mesh_axes) or None for mesh_axes in spec))
        return jax.lax.with_sharding_constraint(x, source.update(spec=partitions))

    def get_padded_size(size: int, before: list[str], after: list[str]) -> int:
        """An all-to-all of an inner axis needs shards that it divides, so such a dimension is padded meanwhile."""
        if before == after or max(len(before), len(after)) < 2:
            return size
        shard_counts = (math.prod(source.mesh.shape[axis] for axis in mesh_axes) for mesh_axes in (before, after))
        return size + -size % math.lcm(*shard_counts)

    shape = x.shape
    source_spec, target_spec = _get_spec(source, x.ndim), _get_spec(target, x.ndim)
    padded_shape = tuple(map(get_padded_size, shape, source_spec, target_spec))
    x = constrain(x, source_spec)
    if padded_shape != shape:
        x = constrain(pad_ends(x, padded_shape), source_spec)
    for spec in plan_steps(source_spec, target_spec):
        x = constrain(x, spec)
    return x if padded_shape == shape else constrain(jax.lax.slice(x, (0,) * x.ndim, shape), target_spec)


def plan_steps(source: Spec, target: Spec) -> Iterator[Spec]:
    """The spec after each step from `source` to `target`. An all-gather comes only when no other step can."""
    spec = [list(mesh_axes) for mesh_axes in source]
    while spec != target:
        # A dimension is blocked until its axes are a prefix of its target's. The others can take their next axes.
        blocked = [dim for dim, mesh_axes in enumerate(spec) if mesh_axes != target[dim][: len(mesh_axes)]]
        incomplete = [dim for dim in range(len(spec)) if dim not in blocked and spec[dim] != target[dim]]
        if not any(_extend_dimension(spec, dim, target[dim], blocked) for dim in incomplete):
            # Prefer a dimension for which an axis is waiting, since that axis then needs no all-gather itself.
            spec[max(blocked, key=lambda dim: bool(target[dim]))].pop()
        yield [list(mesh_axes) for mesh_axes in spec]


def _extend_dimension(spec: Spec, dim: int, target_axes: list[str], blocked: list[int]) -> bool:
    """Give `spec[dim]` the next of its `target_axes` by a slice or an all-to-all. Returns whether that was possible."""
    next_axis = target_axes[len(spec[dim])]
    if not any(next_axis in mesh_axes for mesh_axes in spec):
        spec[dim].append(next_axis)
        return True
    for other in blocked:
        if spec[other][-1] == next_axis:
            spec[dim].append(spec[other].pop())
            return True
        if not spec[dim] and spec[other] == target_axes[: len(spec[other])]:  # all its axes, in one all-to-all
            spec[dim], spec[other] = spec[other], []
            return True
    return False


def _get_spec(sharding: NamedSharding, ndim: int) -> Spec:
    spec = [jax.tree.leaves(mesh_axes) for mesh_axes in sharding.spec]
    return spec + [[] for _ in range(ndim - len(spec))]
