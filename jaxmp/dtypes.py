"""The floating-point types that weights and computations can have."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jaxmp.errors import unknown

AUTO = "auto"
FLOATS: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}


def float_dtype(value: DTypeLike | None, option: str = "dtype") -> np.dtype:
    """`value`, a name or a NumPy or JAX type, as one of the three supported types."""
    try:
        name = value if isinstance(value, str) else np.dtype(value).name
    except TypeError:
        name = str(value)
    if name not in FLOATS:
        raise unknown(option, name, FLOATS)
    return FLOATS[name]


def is_auto(dtype: object) -> bool:
    return isinstance(dtype, str) and dtype == AUTO  # a NumPy dtype would try to parse "auto"


def resolve_dtype(dtype: DTypeLike, devices: Iterable[object]) -> np.dtype:
    """Return the compute dtype. "auto" is bfloat16 if all `devices` are GPUs that support it, and otherwise float32."""
    if is_auto(dtype):
        return get_auto_dtype(all(map(supports_bfloat16, devices)))
    if isinstance(dtype, str) and dtype not in FLOATS:
        raise unknown("dtype", dtype, [AUTO, *FLOATS])
    return float_dtype(dtype)


def supports_bfloat16(device: object) -> bool:
    """Whether a JAX device is an NVIDIA GPU with compute capability 8.0 (Ampere) or later."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8


def get_auto_dtype(has_bfloat16: bool) -> np.dtype:
    """Return the dtype that "auto" selects. It is never float16, in which some models' activations overflow."""
    return FLOATS["bfloat16" if has_bfloat16 else "float32"]


def stored_dtype(param_dtype: DTypeLike | None, dtype: DTypeLike, *, frozen: bool) -> np.dtype:
    """Unless `param_dtype` says: float32 for weights that are trained, and the compute `dtype` for frozen ones."""
    default = dtype if frozen else "float32"
    return float_dtype(param_dtype or default, "param_dtype")


def is_float(dtype: object) -> bool:
    """Whether `dtype` is one of the three. It may be the type of a random key, which NumPy does not know."""
    return any(dtype == known for known in FLOATS.values())
