"""Whether code is being traced, where it can neither see values nor raise on them."""

import re
from contextlib import AbstractContextManager

import jax
import numpy as np

from jaxmp.types import Array, PyTree

EXPECTED_TRIPS = re.compile(r"expected_trips_([\d.]+)")


def staging() -> bool:
    """Whether operations are being recorded for compilation. Under a bare `grad` they are not."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def expecting_trips(count: float) -> AbstractContextManager[None]:
    """A scope for a loop whose length depends on the data. It tells `plan` how often the loop runs on average."""
    return jax.named_scope(f"expected_trips_{count:.3f}")


def abstract_array(x: Array, sharding: jax.sharding.Sharding | None = None) -> jax.ShapeDtypeStruct:
    """`x` without its values or its own sharding, in the dtype that `jit` would give it."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding)
