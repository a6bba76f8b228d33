"""Moving arrays between the host and a mesh, which may span several processes."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from jaxmp.types import Array, PyTree


def put(tree: PyTree, placements: PyTree) -> PyTree:
    """`jax.device_put`, also between meshes that span several processes. Each process gives the same values."""
    return jax.tree.map(_put_array, tree, placements)


def _put_array(x: Array, sharding: Sharding) -> jax.Array:
    if isinstance(x, jax.Array):
        if x.sharding == sharding:
            return x
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        if is_key and not sharding.is_fully_addressable:
            words = _put_array(jax.random.key_data(x), sharding)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
    within_process = sharding.is_fully_addressable and getattr(x, "is_fully_addressable", True)
    if within_process or (isinstance(x, jax.Array) and x.sharding.device_set == sharding.device_set):
        return jax.device_put(x, sharding)
    whole = to_host(x)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def to_host(x: object) -> np.ndarray:
    """The whole of an array on this host. With several processes, all of them must call it."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
