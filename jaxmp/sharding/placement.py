"""Where arrays live: how a tensor's logical axes become its shardings on a mesh.

A tensor has two shardings. *Compute* is what its axes ask for, and may be uneven, as with 12 heads on 8 devices.
*Storage* is even, because JAX allows uneven shardings only inside `jit`. Where nothing divides, a weight is padded.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmp.errors import JaxmpError
from jaxmp.sharding.axes import LAYERS, Axes
from jaxmp.sharding.mesh import AXES, CONTEXT, STAGE
from jaxmp.sharding.resharding import reshard
from jaxmp.sharding.rules import RuleChanges, Rules
from jaxmp.sharding.splits import FSDP_AXES, Spec, is_matrix, storage_spec
from jaxmp.sharding.tracing import staging
from jaxmp.types import Device, PyTree


@dataclass(frozen=True)
class Placement:
    """A mesh with any axes, and the rules for it. Without a mesh, nothing is constrained.

    A mesh axis that a rule names and the mesh lacks counts as having size 1, so a model can move to a smaller mesh.
    """

    mesh: Mesh | None = None
    rules: Rules = field(default_factory=Rules)
    fsdp: bool = False
    # ZeRO 2: gradients are sharded over the FSDP axes, although the weights are not. A training step sets it.
    scatters_gradients: bool = False
    # A vocabulary that does not divide is padded, and no other dimension takes its mesh axes. Generation sets it.
    pads_vocabulary: bool = False
    # Inside a pipeline's `shard_map`, the mesh axes that it has taken. There they count as having size 1.
    manual: tuple[str, ...] = ()

    @property
    def device(self) -> Device | None:
        """One of the mesh's devices, if it has any; where possible, one of this process's."""
        if self.mesh is None or isinstance(self.mesh, AbstractMesh):
            return None
        return next(iter(self.mesh.local_devices), self.mesh.devices.flat[0])

    @property
    def platform(self) -> str:
        return jax.default_backend() if self.device is None else self.device.platform

    @property
    def single_device(self) -> bool:
        return math.prod(self._sizes.values()) == 1

    @property
    def stages(self) -> int:
        return self._size(STAGE) if STAGE in self.rules[LAYERS] else 1

    @property
    def sequence_shards(self) -> int:
        """How many parts of the sequence go through a whole block on different devices."""
        return self._size(CONTEXT) if CONTEXT in self.rules["seq"] else 1

    @property
    def replicas(self) -> int:
        """How many devices use each weight on different tokens, and so must add up its gradient."""
        return self.ways("batch") * self.sequence_shards

    @property
    def shards_gradients(self) -> bool:
        """Whether each data shard ends with only its part of a gradient."""
        return self.fsdp or self.scatters_gradients

    @property
    def is_on_cpu(self) -> bool:
        """False for a trace without devices, which must not get a CPU's special forms."""
        return self.device is not None and self.platform == "cpu"

    def mesh_axes(self, name: str | None) -> tuple[str, ...]:
        """The mesh axes that shard the logical axis `name`. Those of size 1 are left out."""
        return tuple(axis for axis in self.rules[name] if self._size(axis) > 1)

    def ways(self, name: str | None) -> int:
        """How many shards the logical axis `name` is cut into."""
        return math.prod(map(self._size, self.rules[name]))

    def with_rules(self, changes: RuleChanges) -> "Placement":
        """A copy with these rules added or replaced, once they are checked against the mesh."""
        axis_names = AXES if self.mesh is None else self.mesh.axis_names
        return replace(self, rules=self.rules.updated(changes, axis_names))

    def apart_from_batch(self, name: str) -> "Placement":
        """A copy in which `name` gives up the mesh axes that shard the batch, as it must in an activation."""
        remaining = [axis for axis in self.mesh_axes(name) if axis not in self.mesh_axes("batch")]
        return self.with_rules({name: remaining})

    def without_stages(self) -> "Placement":
        """A copy in which `stage` splits each layer's width, as `model` does, and not the layers."""
        if self.stages == 1:
            return self
        # As the inner axis, so that the change is one all-to-all. As the outer one, it needs an all-gather too.
        wider = {name: (*self.rules[name], STAGE) for name in ("heads", "kv_heads", "mlp")}
        return self.with_rules({LAYERS: None} | {name: list(dict.fromkeys(axes)) for name, axes in wider.items()})

    def for_generation(self) -> "Placement":
        """A copy without stages, in which no device needs another's part of the logits, except under FSDP."""
        return replace(self.without_stages(), pads_vocabulary=not self.fsdp)

    def within(self, manual: Sequence[str]) -> "Placement":
        """The placement inside a `shard_map` over these mesh axes, which is given whole weights along the FSDP axes."""
        unused = [axis for axis, size in self._sizes.items() if size == 1]
        return Placement(self.mesh, self.rules, manual=tuple(dict.fromkeys((*manual, *unused))))

    def shard_map(self, function: Callable[..., PyTree], in_specs: PyTree, out_specs: PyTree) -> Callable[..., PyTree]:
        """`jax.shard_map` over all the mesh axes that are not `manual` already."""
        mesh = self.mesh_in_scope
        assert mesh is not None
        left = set(mesh.axis_names) - set(self.manual)
        return jax.shard_map(
            function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=left, check_vma=False
        )

    @property
    def mesh_in_scope(self) -> Mesh | AbstractMesh | None:
        """The mesh as JAX sees it here. Inside a `shard_map` it is abstract, and has manual axes."""
        if self.mesh is None or not self.manual:
            return self.mesh
        return self.mesh.abstract_mesh.update_axis_types(dict.fromkeys(self.manual, AxisType.Manual))

    def compute(self, shape: Sequence[int], axes: Axes) -> NamedSharding:
        """The sharding that the axes ask for. It may be uneven, so it is valid only inside `jit`."""
        spec: Spec = [[] for _ in shape]
        for mesh_axis, dim in self._requests(shape, axes).items():
            # Attention repeats key/value heads that do not divide, so each device needs them all.
            if axes[dim] != "kv_heads" or shape[dim] % self.ways("kv_heads") == 0:
                spec[dim].append(mesh_axis)
        return self._sharding(spec)

    def storage(self, shape: Sequence[int], axes: Axes, *, over_data: bool = False) -> NamedSharding:
        """An even sharding. A mesh axis that does not divide its dimension goes to another dimension.

        With `over_data`, the FSDP axes shard the array too.
        """
        return self._storage(shape, axes, over_data=over_data, may_pad=False)

    def weight_storage(self, shape: Sequence[int], axes: Axes, *, over_data: bool = False) -> NamedSharding:
        """As `storage`, but uneven for a matrix of which no dimension divides. That one is stored as a `Padded`."""
        if self.pads_vocabulary and is_matrix(axes) and "vocab" in axes:
            return self.compute(shape, axes)
        return self._storage(shape, axes, over_data=over_data, may_pad=is_matrix(axes))

    def constrain(self, x: jax.Array, axes: Axes) -> jax.Array:
        """`x` in its compute sharding. Outside `jit`, where JAX refuses uneven ones, in its storage sharding."""
        if self.mesh is None:
            return x
        return self._pin(x, self.compute(x.shape, axes) if staging() else self.storage(x.shape, axes))

    def settle(self, x: jax.Array, axes: Axes, *, over_data: bool = False) -> jax.Array:
        """`x` in its storage sharding. Every value that leaves `jit` needs this."""
        if self.mesh is None:
            return x
        compute, storage = self.compute(x.shape, axes), self.storage(x.shape, axes, over_data=over_data)
        has_nested_axes = any(len(jax.tree.leaves(mesh_axes)) > 1 for mesh_axes in (*compute.spec, *storage.spec))
        if has_nested_axes and compute != storage and staging():
            return reshard(x, compute, storage)
        return self._pin(x, storage)

    def settle_weight(self, weight: jax.Array, axes: Axes, *, over_data: bool = False) -> jax.Array:
        """A weight or its gradient, in its true shape, where its padded form lies. Only `jit` can hold it so."""
        if self.mesh is None or not staging():
            return self.settle(weight, axes, over_data=over_data)
        return self._pin(weight, self.weight_storage(weight.shape, axes, over_data=over_data))

    def stored(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """A weight pinned to its storage sharding, and its gradient to the optimiser's."""
        if self.scatters_gradients:
            return _with_scattered_gradient(self, axes, weight)
        return self.settle_weight(weight, axes, over_data=self.fsdp)

    def gathered(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """Undo FSDP's split only. XLA gathers the whole array if both splits change in one step."""
        requests = self._requests(weight.shape, axes)
        fsdp_ways = math.prod(self._size(axis) for axis in FSDP_AXES if axis not in requests)
        has_both_splits = 1 < fsdp_ways < math.prod(self._sizes.values())
        if self.shards_gradients and has_both_splits:
            return self.settle_weight(weight, axes)
        return weight

    @cached_property
    def _sizes(self) -> dict[str, int]:
        shape = {} if self.mesh is None else self.mesh.shape
        return {axis: 1 if axis in self.manual else size for axis, size in shape.items()}

    def _size(self, mesh_axis: str) -> int:
        return self._sizes.get(mesh_axis, 1)

    def _storage(self, shape: Sequence[int], axes: Axes, *, over_data: bool, may_pad: bool) -> NamedSharding:
        requests = self._requests(shape, axes)
        return self._sharding(storage_spec(shape, axes, self._sizes, requests, over_data=over_data, may_pad=may_pad))

    def _requests(self, shape: Sequence[int], axes: Axes) -> dict[str, int]:
        """The dimension that each mesh axis should shard. The first to ask gets it, and `seq` asks last."""
        if len(axes) != len(shape):
            raise JaxmpError(
                f"The axes {axes} do not fit the shape {tuple(shape)}. Give one name, or None, per dimension."
            )
        requests: dict[str, int] = {}
        for dim in sorted(range(len(axes)), key=lambda dim: axes[dim] == "seq"):
            for mesh_axis in self.mesh_axes(axes[dim]):
                requests.setdefault(mesh_axis, dim)
        return requests

    def _sharding(self, spec: Spec) -> NamedSharding:
        mesh = self.mesh_in_scope
        assert mesh is not None
        while spec and not spec[-1]:
            spec.pop()
        return NamedSharding(mesh, PartitionSpec(*(tuple(names) or None for names in spec)))

    def _pin(self, x: jax.Array, sharding: NamedSharding) -> jax.Array:
        return x if self.single_device else jax.lax.with_sharding_constraint(x, sharding)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_scattered_gradient(placement: Placement, axes: Axes, weight: jax.Array) -> jax.Array:
    """A plain constraint would hold for the gradient too, which XLA would then all-reduce, not reduce-scatter."""
    return placement.settle_weight(weight, axes)


def _forward(placement: Placement, axes: Axes, weight: jax.Array) -> tuple[jax.Array, None]:
    return placement.settle_weight(weight, axes), None


def _backward(placement: Placement, axes: Axes, _: None, gradient: jax.Array) -> tuple[jax.Array]:
    return (placement.settle_weight(gradient, axes, over_data=True),)


_with_scattered_gradient.defvjp(_forward, _backward)
