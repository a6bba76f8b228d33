"""Dequantization on the devices. `jaxmp.quantization` describes the formats."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmp.quantization import CODES, LARGEST_INT8, NF4


def dequantize(codes: jax.Array, scales: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Element by element, so that XLA can do it inside the kernel that uses the weight."""
    if codes.dtype == CODES["int8"]:
        return (codes.astype(jnp.float32) * (scales / LARGEST_INT8)).astype(dtype)
    indices = (codes[..., None] >> np.array([4, 0], np.uint8)) & 15
    values = jnp.asarray(NF4).at[indices].get(mode="promise_in_bounds").reshape(*codes.shape[:-1], -1)
    return (values * jnp.repeat(scales, values.shape[-1] // scales.shape[-1], -1)).astype(dtype)
