"""A model's arrays under their permanent paths, and filling an abstract model from such tensors.

A path is a group ("params", "state", "rngs" or "optimizer") and then attribute names. A `Stack`'s arrays are listed
layer by layer, so a checkpoint does not know whether its layers are scanned.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jaxmp.checkpoint.slabs import own_blocks, upload_at_once, upload_by_device
from jaxmp.errors import JaxmpError, some
from jaxmp.nn.dropout import reseed
from jaxmp.nn.setup import placement_of
from jaxmp.nn.stacking import layer_paths
from jaxmp.sharding.axes import EXPERTS, Axes, axes_of, layer_axes
from jaxmp.sharding.padded import Padded, is_padded
from jaxmp.sharding.seeds import seed_key
from jaxmp.sharding.storage import as_stored, storage_of
from jaxmp.sharding.transfers import put, to_host
from jaxmp.tensor import Tensor, read_in_turn
from jaxmp.types import Array, PyTree

# An array of up to this size moves whole. Compiling a program to move one layer would take far longer.
_MOST_BYTES_AT_ONCE = 2**20

type _Shards = dict[tuple[slice, ...], np.ndarray]  # by their index in the global array


@dataclass(frozen=True)
class Slot:
    """One array of a model, and the checkpoint paths of its tensors: one, or one for each layer if it is stacked."""

    value: Array | jax.ShapeDtypeStruct  # with its padding, if it has any
    axes: Axes  # of each tensor
    paths: list[str]
    stacked: bool
    padded: Padded | None = None  # of which `value` is the array

    @property
    def is_key(self) -> bool:
        return jax.dtypes.issubdtype(self.value.dtype, jax.dtypes.prng_key)

    @property
    def holds_experts(self) -> bool:
        return self.axes[:1] == (EXPERTS,)

    @property
    def data(self) -> Array:
        """The array as it is stored, which for a PRNG key is its integers. An abstract model has none."""
        assert not isinstance(self.value, jax.ShapeDtypeStruct)
        return jax.random.key_data(self.value) if self.is_key else self.value

    @property
    def stored(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of each tensor."""
        data = jax.eval_shape(jax.random.key_data, self.value) if self.is_key else self.value
        return jax.ShapeDtypeStruct(
            self.per_layer(data.shape if self.padded is None else self.padded.shape), data.dtype
        )

    @property
    def rows(self) -> Sequence[int]:
        """For a stacked array, the row that holds each of `paths`."""
        return range(len(self.paths)) if self.padded is None or self.padded.rows is None else self.padded.rows

    def per_layer[T](self, dims: Sequence[T]) -> tuple[T, ...]:
        """A shape, index or partition spec of the array, as that of one of its tensors."""
        return tuple(dims[1:] if self.stacked else dims)

    def is_in(self, tensors: Mapping[str, Tensor]) -> bool:
        return all(path in tensors for path in self.paths)


def slots(source: PyTree, group: str | None = None) -> Iterator[Slot]:
    """The arrays of a model, or of a tree such as an optimiser's state under `group`, in leaf order."""
    tree = nnx.state(source) if isinstance(source, nnx.Module) else source
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Variable | Padded)):
        contents = node.get_value() if isinstance(node, nnx.Variable) else node
        for inner_keys, leaf in jax.tree.leaves_with_path(contents, is_padded):  # a variable may hold a tree of arrays
            weight = leaf if hasattr(leaf, "shape") else np.asarray(leaf)
            value, padded = (weight.data, weight) if isinstance(weight, Padded) else (weight, None)
            names = [jax.tree_util.keystr((key,), simple=True) for key in (*keys, *inner_keys)]
            path = [group or _group_of(node), *names]
            axes = axes_of(node, value.ndim)
            paths = layer_paths(path, node, weight.shape)
            if paths is None:
                yield Slot(value, axes, [".".join(path)], stacked=False, padded=padded)
            else:
                yield Slot(value, layer_axes(axes), paths, stacked=True, padded=padded)


def _group_of(node: object) -> str:
    if isinstance(node, nnx.Param):
        return "params"
    return "rngs" if isinstance(node, nnx.RngState) else "state"


def stored_slots(source: PyTree, group: str | None = None) -> dict[str, Slot]:
    """The slot of each path that a checkpoint of `source` holds. Empty arrays are not stored."""
    return {path: slot for slot in slots(source, group) if slot.value.size for path in slot.paths}


def tensors_of(source: PyTree, group: str | None = None) -> dict[str, Tensor]:
    """Every array of `source`, by checkpoint path. Each is fetched from its devices when read."""
    tensors = {}
    for slot in slots(source, group):
        if not slot.value.size:
            continue
        stored = slot.stored
        for layer, path in enumerate(slot.paths):
            tensors[path] = Tensor(stored.shape, np.dtype(stored.dtype), functools.partial(read_layer, slot, layer))
    return tensors


def read_layer(slot: Slot, layer: int) -> np.ndarray:
    """The tensor at `slot.paths[layer]`, on the host."""
    value = slot.data
    if isinstance(value, jax.Array) and value.sharding.memory_kind != "device":
        value = jax.device_put(value, value.sharding.with_memory_kind("device"))
    if not slot.stacked:
        tensor = to_host(value)
    elif _is_small(value) and getattr(value, "is_fully_addressable", True):
        tensor = np.array(np.asarray(value)[slot.rows[layer]])  # a copy, since a CPU's next step overwrites a view
    else:
        tensor = to_host(_row_of(value, slot.rows[layer]))
    return tensor if slot.padded is None else tensor[tuple(map(slice, slot.stored.shape))]


def _is_small(array: Array | jax.ShapeDtypeStruct) -> bool:
    return array.size * array.dtype.itemsize <= _MOST_BYTES_AT_ONCE


def _row_of(value: Array, row: int) -> jax.Array:
    """XLA would all-gather an array whose rows are sharded, so each shard offers one of its own."""
    rows_a_shard = value.sharding.shard_shape(value.shape)[0] if isinstance(value, jax.Array) else len(value)
    if rows_a_shard == len(value):
        return layer_of(value, row)
    shard, row = divmod(row, rows_a_shard)
    return _row_of_shard(value, row, rows_a_shard, shard)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _row_of_shard(value: jax.Array, row: jax.Array, rows_a_shard: int, shard: int) -> jax.Array:
    return value.reshape(-1, rows_a_shard, *value.shape[1:])[:, row][shard]


def check_tensors(target: PyTree, tensors: Mapping[str, Tensor], source: object, group: str | None = None) -> None:
    """Raise unless `tensors` has exactly the target's arrays. A model's random streams are optional both ways.

    `source` names the tensors in the messages.
    """
    owner = group or "model"
    required = (f"{group}.",) if group else ("params.", "state.")
    wanted = {path: slot.stored.shape for path, slot in stored_slots(target, group).items()}
    remedy = f"Check that the {owner} is built the same way, with the same sizes, as when it was saved."

    missing = [path for path in wanted if path not in tensors and path.startswith(required)]
    if missing:
        raise JaxmpError(f"{source} lacks {some(missing)}, which the {owner} has. {remedy}")
    extra = [path for path in tensors if path not in wanted and path.startswith(required)]
    if extra:
        raise JaxmpError(f"{source} holds {some(extra)}, which the {owner} has no place for. {remedy}")
    for path, shape in wanted.items():
        if path in tensors and tensors[path].shape != shape:
            raise JaxmpError(
                f"{path} has the shape {tensors[path].shape} in {source}, but {shape} in the {owner}. {remedy}"
            )


def fill[M: nnx.Module](blueprint: M, tensors: Mapping[str, Tensor], source: object) -> M:
    """The abstract model `blueprint` made real, with `tensors` streamed one at a time into their shards."""
    check_tensors(blueprint, tensors, source)
    graphdef, state = nnx.split(blueprint)
    streams = [slot for slot in slots(state) if slot.paths[0].startswith("rngs.")]
    if not all(slot.is_in(tensors) for slot in streams):
        state = nnx.merge_state(state, _fresh_streams(graphdef, state))
    state = as_stored(state, placement_of(blueprint))
    shardings = storage_of(state, placement_of(blueprint))
    return nnx.merge(graphdef, fill_tree(state, shardings, tensors))


def fill_tree(tree: PyTree, shardings: PyTree, tensors: Mapping[str, Tensor], group: str | None = None) -> PyTree:
    """`tree` with the checked `tensors` for its arrays. The arrays that `tensors` lacks keep their values."""
    targets = list(zip(slots(tree, group), jax.tree.leaves(shardings), strict=True))
    _compile_layer_programs(targets, tensors)
    arrays = []
    for slot, sharding in targets:
        if not slot.value.size:
            arrays.append(put(np.zeros(slot.value.shape, slot.value.dtype), sharding))
        elif not slot.is_in(tensors):
            arrays.append(put(slot.value, sharding))
        else:
            data = put(_assemble([tensors[path] for path in slot.paths], slot, sharding), sharding)
            if slot.is_key:
                key_dtype: Any = slot.value.dtype  # JAX annotates it as a NumPy dtype, which a key's is not
                data = jax.random.wrap_key_data(data, dtype=key_dtype)
            arrays.append(data)
    return jax.tree.unflatten(jax.tree.structure(tree), arrays)


def check_readable(tree: PyTree, shardings: PyTree, tensors: Mapping[str, Tensor], group: str | None = None) -> None:
    """Read all that `fill_tree` would, and keep none of it."""
    for slot, sharding in zip(slots(tree, group), jax.tree.leaves(shardings), strict=True):
        for path, row in zip(slot.paths, slot.rows, strict=True):
            if path in tensors:
                own_blocks(tensors[path], slot.value.shape, sharding, row if slot.stacked else None)


def released(tree: PyTree, tensors: Mapping[str, Tensor], group: str | None = None) -> PyTree:
    """`tree` with shapes in place of the arrays that `fill_tree` would replace, to make room for the new ones."""
    leaves = [
        jax.ShapeDtypeStruct(slot.value.shape, slot.value.dtype) if slot.is_in(tensors) else slot.value
        for slot in slots(tree, group)
    ]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _assemble(tensors: list[Tensor], slot: Slot, sharding: NamedSharding) -> jax.Array:
    """The slot's array in device memory, from its tensors."""
    dtype = slot.stored.dtype
    sharding = sharding.with_memory_kind("device")
    in_slabs = slot.holds_experts and all(tensor.moves_in_slabs for tensor in tensors)
    is_on_stages = slot.stacked and sharding.shard_shape(slot.value.shape)[0] < slot.value.shape[0]
    target = jax.ShapeDtypeStruct(slot.value.shape, dtype, sharding=sharding)
    rows = slot.rows if slot.stacked else None
    if _is_small(target) and not (slot.is_key or in_slabs):
        return upload_at_once(tensors, target, rows)
    if in_slabs or is_on_stages or slot.padded is not None:
        return upload_by_device(tensors, target, rows, in_slabs=in_slabs)
    if not slot.stacked:
        # Always a new buffer: on CPU the upload may alias host memory, which a training step could not reuse.
        uploaded = _upload(_read_shards(tensors[0], sharding), tensors[0].shape, sharding)
        return jnp.array(uploaded, dtype, copy=True).block_until_ready()
    # Written in place, layer by layer, so a device holds only one layer extra.
    whole = _compiled_zeros((len(tensors), *slot.stored.shape), dtype, sharding)()
    set_layer = _compiled_set_layer(sharding)
    layer_sharding = _layer_sharding(slot, sharding)
    shards = read_in_turn(tensors, functools.partial(_read_shards, sharding=layer_sharding))
    for index, tensor in enumerate(tensors):
        layer = _upload(next(shards), tensor.shape, layer_sharding)
        whole = set_layer(whole.block_until_ready(), layer, index)
    return whole.block_until_ready()


def _compile_layer_programs(targets: Sequence[tuple[Slot, NamedSharding]], tensors: Mapping[str, Tensor]) -> None:
    """Compile concurrently the two programs for each shape that `_assemble` fills layer by layer. JAX caches them."""
    if jax.process_count() > 1:  # processes must compile in the same order
        return
    lowered: dict[object, jax.stages.Lowered] = {}
    for slot, stored_sharding in targets:
        shape = slot.value.shape
        sharding = stored_sharding.with_memory_kind("device")
        is_plain = slot.stacked and slot.padded is None and not (slot.holds_experts or slot.is_key)
        if not is_plain or _is_small(slot.value) or not slot.is_in(tensors):
            continue
        if sharding.shard_shape(shape)[0] < shape[0]:  # it is on stages
            continue
        whole = jax.ShapeDtypeStruct(shape, slot.stored.dtype, sharding=sharding)
        layer_dtype = jax.dtypes.canonicalize_dtype(tensors[slot.paths[0]].dtype)
        layer = jax.ShapeDtypeStruct(shape[1:], layer_dtype, sharding=_layer_sharding(slot, sharding))
        lowered[whole] = _compiled_zeros(shape, whole.dtype, sharding).lower()
        lowered[whole, layer] = _compiled_set_layer(sharding).lower(whole, layer, 0)
    with ThreadPoolExecutor(thread_name_prefix="jaxmp-compile") as threads:
        list(threads.map(jax.stages.Lowered.compile, lowered.values()))


def _upload(shards: _Shards, shape: tuple[int, ...], sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(shape, sharding, lambda index: shards[index or ()])


def _read_shards(tensor: Tensor, sharding: NamedSharding) -> _Shards:
    """The shards that this process's devices hold."""
    indices = [index or () for index in sharding.addressable_devices_indices_map(tensor.shape).values()]
    return dict(zip(indices, tensor.blocks(indices), strict=True))


def _layer_sharding(slot: Slot, sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=jax.P(*slot.per_layer(tuple(sharding.spec))))


@functools.cache
def _compiled_zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)


@functools.cache
def _compiled_set_layer(sharding: NamedSharding) -> jax.stages.Wrapped:
    def set_layer(whole: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(whole, layer.astype(whole.dtype), index, 0)

    return jax.jit(set_layer, donate_argnums=0, out_shardings=sharding)


@jax.jit
def layer_of(value: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(value, index, keepdims=False)


def _fresh_streams[M: nnx.Module](graphdef: nnx.GraphDef[M], shapes: nnx.State) -> nnx.State:
    """The model's random streams, as seed 0 gives them."""

    def make() -> nnx.State:
        model = nnx.merge(graphdef, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))
        reseed(model, jnp.asarray(seed_key(0)), jnp.uint32(0))
        return nnx.state(model, nnx.RngState)

    return jax.jit(make)()
