"""The types that the whole package shares."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# Nested containers of arrays. JAX has no static type for them. Where the structure is known, name it instead.
type PyTree = Any
# A value parsed from JSON, TOML or a pickle, before a reader has checked it.
type Json = Any

# JAX has no static type for its devices either.
type Device = Any

# On the host or on devices.
type Array = np.ndarray | jax.Array
# Named arrays with one row an example. A user's own loss function may take any `PyTree` as its batch.
type Batch = Mapping[str, Array]
