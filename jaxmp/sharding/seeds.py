"""Random keys that give the same bits on every mesh."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.errors import JaxmpError, whole_number
from jaxmp.types import Array


def seed_key(seed: int) -> np.ndarray:
    """The raw key of a seed. As host data it fits any mesh, and no bit of a large seed is dropped."""
    if whole_number("seed", seed, least=0) >= 2**64:
        raise JaxmpError(f"seed must be below 2**64, not {seed}.")
    return np.array(divmod(int(seed), 2**32), np.uint32)


def as_key(raw: Array) -> jax.Array:
    """A typed key. Threefry is named because other generators give other bits on another mesh."""
    if isinstance(raw, jax.Array) and jax.dtypes.issubdtype(raw.dtype, jax.dtypes.prng_key):
        return raw
    return jax.random.wrap_key_data(jnp.asarray(raw), impl="threefry2x32")
