"""A weight whose stored array is not simply the weight: it is padded to divide, or its layers are in stage order."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from jaxmp.types import Array, PyTree

_Form = tuple[tuple[int, ...], tuple[int, ...] | None]  # a `Padded`'s shape and rows


def _as_the_weight(method: str) -> Callable[..., jax.Array]:
    def call(self: "Padded", *arguments: object) -> jax.Array:
        return getattr(jnp.asarray(self.unpadded()), method)(*unpadded(arguments))

    return call


@dataclass(eq=False)
class Padded:
    """A variable's value, where JAX could not store the true array evenly. It reads and computes as the true array.

    data: the one leaf. Each dimension may end in zeros.
    shape: the true one.
    rows: on a mesh with stages, the row of `data` that holds each layer.
    """

    data: jax.Array
    shape: tuple[int, ...]
    rows: tuple[int, ...] | None = None

    def trimmed(self) -> "Padded | jax.Array":
        """Without the padding of each layer's tensor. XLA pads an uneven sharding in the same way, so nothing moves."""
        if self.rows is None:
            return _corner(self.data, self.shape)
        return replace(self, data=_corner(self.data, (self.data.shape[0], *self.shape[1:])))

    def unpadded(self) -> jax.Array:
        trimmed = self.trimmed()
        return trimmed.data[np.array(self.rows)] if isinstance(trimmed, Padded) else trimmed

    def holding(self, weight: Array) -> "Padded":
        """The true array `weight` in this form."""
        if self.rows is not None:
            weight = in_rows(weight, self.rows, self.data.shape[0])
        return replace(self, data=pad_ends(weight, self.data.shape))  # type: ignore[arg-type]  # may be on the host

    # The rest lets a user's code treat it as the array that it stands for.

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sharding(self) -> Sharding:
        """One that the true array can have: that of `data`, but for the padded dimensions."""
        sharding = self.data.sharding
        if not isinstance(sharding, NamedSharding):
            return sharding
        dims = zip(sharding.spec, self.shape, self.data.shape, strict=False)
        return sharding.update(spec=PartitionSpec(*(axes if size == stored else None for axes, size, stored in dims)))

    @property
    def addressable_shards(self) -> list[jax.Shard]:
        return list(self.data.addressable_shards)

    def astype(self, dtype: DTypeLike) -> jax.Array:
        return self.unpadded().astype(dtype)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(name)
        return getattr(self.unpadded(), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self.unpadded())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(jax.device_get(self).unpadded(), dtype)

    def __setitem__(self, index: object, value: Array) -> None:
        data = self.holding(self.unpadded().at[index].set(unpadded(value))).data
        self.data = data if isinstance(data, jax.core.Tracer) else jax.device_put(data, self.data.sharding)

    __getitem__ = _as_the_weight("__getitem__")
    __neg__ = _as_the_weight("__neg__")
    __abs__ = _as_the_weight("__abs__")
    __add__ = _as_the_weight("__add__")
    __radd__ = _as_the_weight("__radd__")
    __sub__ = _as_the_weight("__sub__")
    __rsub__ = _as_the_weight("__rsub__")
    __mul__ = _as_the_weight("__mul__")
    __rmul__ = _as_the_weight("__rmul__")
    __truediv__ = _as_the_weight("__truediv__")
    __rtruediv__ = _as_the_weight("__rtruediv__")
    __pow__ = _as_the_weight("__pow__")
    __matmul__ = _as_the_weight("__matmul__")
    __rmatmul__ = _as_the_weight("__rmatmul__")
    __lt__ = _as_the_weight("__lt__")
    __le__ = _as_the_weight("__le__")
    __gt__ = _as_the_weight("__gt__")
    __ge__ = _as_the_weight("__ge__")
    __eq__ = _as_the_weight("__eq__")  # type: ignore[assignment]
    __ne__ = _as_the_weight("__ne__")  # type: ignore[assignment]


def _flatten(padded: Padded) -> tuple[list[tuple[jax.tree_util.GetAttrKey, nnx.Variable]], _Form]:
    boxed: nnx.Variable = nnx.Variable(None, hijax=False, ref=False, eager_sharding=False)
    boxed.set_raw_value(padded.data)  # the constructor refuses the `jax.Ref` in which gradients are summed
    return [(jax.tree_util.GetAttrKey("data"), boxed)], (padded.shape, padded.rows)


def _unflatten(form: _Form, children: Iterable[nnx.Variable | jax.Array]) -> Padded | jax.Array:
    """The leaf is boxed in a variable, so that `nnx.as_pure`, which takes the box off, gives the true array.

    `nnx.Optimizer` needs that: it cannot update a variable that holds a tree.
    """
    (child,) = children
    if isinstance(child, nnx.Variable):
        return Padded(child.get_raw_value(), *form)
    padded = Padded(child, *form)
    return padded.unpadded() if isinstance(child, jax.Array | np.ndarray) else padded


jax.tree_util.register_pytree_with_keys(Padded, _flatten, _unflatten)  # type: ignore[arg-type]


def is_padded(node: object) -> TypeGuard[Padded]:
    return isinstance(node, Padded)


def weights_in(tree: PyTree) -> list[jax.Array | Padded]:
    """The leaves of `tree`, with each `Padded` as one. All have their true shapes."""
    return jax.tree.leaves(tree, is_leaf=is_padded)


def unpadded(tree: PyTree) -> PyTree:
    """`tree` with true arrays. Putting layers back in their order gathers them from the stages."""
    return jax.tree.map(lambda x: x.unpadded() if isinstance(x, Padded) else x, tree, is_leaf=is_padded)


def true_shapes(tree: PyTree) -> PyTree:
    """`tree` with the true shape and the dtype of each array in its place."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree, is_leaf=is_padded)


def trimmed(tree: PyTree) -> PyTree:
    """`tree` with each layer's tensors in their true shapes, but still on their stages."""
    return jax.tree.map(lambda x: x.trimmed() if isinstance(x, Padded) else x, tree, is_leaf=is_padded)


def in_rows(layers: Array, rows: tuple[int, ...], count: int) -> Array:
    """An array of `count` rows, with each of `layers` in its row and zeros in the others."""
    sources = np.full(count, len(rows))
    sources[list(rows)] = np.arange(len(rows))
    return pad_ends(layers, (min(len(rows) + 1, count), *layers.shape[1:]))[sources]


@overload
def pad_ends(x: jax.Array, shape: tuple[int, ...]) -> jax.Array: ...
@overload
def pad_ends(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray: ...
def pad_ends(x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    padding = [(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)]
    return np.pad(x, padding) if isinstance(x, np.ndarray) else jnp.pad(x, padding)


def even_shape(shape: Sequence[int], sharding: NamedSharding) -> tuple[int, ...]:
    """`shape`, rounded up until `sharding` divides it."""
    even = list(shape)
    for dim, mesh_axes in enumerate(sharding.spec):
        ways = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(mesh_axes))
        even[dim] += -even[dim] % ways
    return tuple(even)


def _corner(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return x if x.shape == shape else x[tuple(slice(size) for size in shape)]
