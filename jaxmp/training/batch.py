"""Checking a training batch on the host, and putting it on the mesh.

A batch is any pytree of arrays, since a user's own loss function decides what it holds.
"""

from collections.abc import Hashable, Mapping

import jax
import numpy as np
from flax import nnx
from jax.tree_util import KeyPath

from jaxmp.errors import JaxmpError
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.ids import as_array, check_ids
from jaxmp.sharding.placement import Placement
from jaxmp.sharding.transfers import put
from jaxmp.tensor import Index
from jaxmp.training.loss import FusedLossModel, has_fused_loss, lm_loss, prepare_batch, without_partial
from jaxmp.training.result import LossFn
from jaxmp.types import Array, PyTree

_INT32 = np.iinfo(np.int32)


def to_arrays(batch: PyTree) -> PyTree:
    """`batch` with arrays for leaves. A nested list of numbers is one array."""

    def is_numbers(node: object) -> bool:
        while isinstance(node, list) and node:
            node = node[0]
        return np.isscalar(node)

    def convert(path: KeyPath, leaf: object) -> Array:
        # Floats on a device stay there: only ids need looking at.
        if isinstance(leaf, jax.Array) and not np.issubdtype(leaf.dtype, np.integer):
            return leaf
        array = as_array(leaf, _name(path))
        if array.dtype.kind in "OUS":
            raise JaxmpError(f"{_name(path)} holds {array.dtype} values. A batch may hold only numbers.")
        return array

    if isinstance(batch, Mapping):  # such as a tokenizer's output, which is not a pytree
        batch = dict(batch)
    return jax.tree.map_with_path(convert, batch, is_leaf=is_numbers)


def check_batch(model: nnx.Module, loss_fn: LossFn, batch: PyTree) -> bool:
    """Raise on the bad ids that can be seen from outside `loss_fn`. Returns whether there may be others.

    Only a user's own loss knows which of its integers are ids. Any that is outside one of the tables may be a bad one.
    """
    if has_fused_loss(model) and without_partial(loss_fn) is lm_loss:
        prepare_batch(model, batch)
        _check_int32(batch)
        return False

    checked = _check_usual_ids(model, batch) if has_fused_loss(model) and isinstance(batch, Mapping) else set()
    _check_int32(batch)
    tables = [module.rows for _, module in nnx.iter_modules(model) if isinstance(module, Embedding)]
    if not tables:
        return False
    unchecked = [array for name, array in _integer_arrays(batch).items() if name not in checked]
    return any(int(array.min()) < 0 or int(array.max()) >= min(tables) for array in unchecked)


def _check_usual_ids(model: FusedLossModel, batch: Mapping[str, object]) -> set[str]:
    """Check the entries that have the usual names. Returns those that are known to be good, as `_name` gives them."""
    checked = set()
    for key in ("input_ids", "decoder_input_ids"):
        if key in batch:
            check_ids(batch[key], model.embedding.rows, key, model.tokenizer)
            checked.add(f"batch[{key!r}]")
    labels = batch.get("labels")
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "iu" and labels.max(initial=0) < model.embedding.rows:
        checked.add("batch['labels']")  # negative labels are meant to be ignored
    return checked


def _check_int32(batch: PyTree) -> None:
    for name, array in _integer_arrays(batch).items():
        if array.dtype.itemsize <= 4:
            continue
        for value in (int(array.min()), int(array.max())):
            if not _INT32.min <= value <= _INT32.max:
                raise JaxmpError(
                    f"{name} holds {value}, which JAX would wrap around: "
                    f"the limit of its integers is {_INT32.max}. Correct the value."
                )


def _integer_arrays(batch: PyTree) -> dict[str, np.ndarray]:
    return {
        _name(path): leaf
        for path, leaf in jax.tree.leaves_with_path(batch)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size
    }


def shapes_of(batch: PyTree) -> Hashable:
    """Equal for batches that differ only in their values."""
    arrays, structure = jax.tree.flatten(batch)
    return structure, tuple(x.shape for x in arrays)


def batch_placements(batch: PyTree, placement: Placement) -> PyTree:
    """The shardings of a batch: each array's rows are sharded over `data`, if they divide."""

    def sharding(x: Array) -> jax.sharding.Sharding:
        return placement.storage(x.shape[:1], ("batch",) if x.ndim else ())

    return jax.tree.map(sharding, batch)


def place_batch(batch: PyTree, placement: Placement) -> PyTree:
    return put(batch, batch_placements(batch, placement))


def own_rows(size: int, placement: Placement) -> np.ndarray:
    """The rows of a global batch of `size` that this process's devices hold."""
    indices = placement.storage((size,), ("batch",)).addressable_devices_indices_map((size,))
    return np.unique(np.concatenate([np.arange(size)[index] for index in indices.values()]))


def place_rows(rows: PyTree, size: int, placement: Placement) -> PyTree:
    """The global batch of `size`, from this process's `own_rows` of it."""
    sharding = placement.storage((size,), ("batch",))
    own = own_rows(size, placement)

    def place(x: np.ndarray) -> jax.Array:
        def shard(index: Index | None) -> np.ndarray:
            assert index is not None
            global_rows = np.arange(size)[index[0]]
            return x[np.searchsorted(own, global_rows)]

        return jax.make_array_from_callback((size, *x.shape[1:]), sharding, shard)

    return jax.tree.map(place, rows)


def check_microbatches(batch: PyTree, microbatches: int) -> None:
    sizes = {_name(path): len(leaf) for path, leaf in jax.tree.leaves_with_path(batch) if leaf.ndim}
    if len(set(sizes.values())) != 1:
        raise JaxmpError(f"With microbatches, every array needs one row per example, but the rows are {sizes}.")
    check_microbatch_count(max(sizes.values()), microbatches)


def check_microbatch_count(size: int, microbatches: int) -> None:
    if size % microbatches:
        fits = [n for n in range(1, size + 1) if size % n == 0]
        raise JaxmpError(f"A batch of {size} cannot be cut into {microbatches} microbatches. Use one of {fits}.")


def microbatches_of(batch: PyTree, count: int) -> list[PyTree]:
    """The same microbatches that the compiled step takes."""

    def microbatch(index: int) -> PyTree:
        return jax.tree.map(lambda x: x[index::count] if x.ndim else x, batch)

    return [microbatch(index) for index in range(count)]


def _name(path: KeyPath) -> str:
    return f"batch{jax.tree_util.keystr(path)}"
