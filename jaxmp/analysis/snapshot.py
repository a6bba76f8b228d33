"""What `check` keeps of an array on the host, in order to compare it with another run's."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

SKETCH_SIZE = 65521  # a prime, so that no row length divides it
_MASKED = 1e30  # larger values are a mask's stand-ins for infinity


@dataclass(frozen=True)
class Snapshot:
    """An array's exact norm, and either its values or a count sketch of them.

    A sketch gives each value a random sign and adds it to one of `SKETCH_SIZE` sums. That is linear, so the
    difference of two sketches is the sketch of the difference. Its norm has a standard error of 0.3%.
    """

    size: int
    norm: float
    values: np.ndarray
    # Infinities, NaNs and masked values say nothing of the scale, so they count as 0. Two arrays agree only if they
    # have the same ones in the same places, which this digest records.
    unusual: bytes = b""

    def minus(self, other: "Snapshot") -> "Snapshot":
        """The difference of the two arrays. Its norm is exact unless they are sketched."""
        values = self.values - other.values
        return Snapshot(self.size, _norm(values), values)

    def distance(self, other: "Snapshot") -> float:
        """The norm of the difference, or infinity if the arrays cannot be compared."""
        if self.size != other.size or self.unusual != other.unusual:
            return math.inf
        return self.minus(other).norm


def snapshot(array: np.ndarray | float, *, whole: bool = True) -> Snapshot:
    """Unless `whole`, an array of over `SKETCH_SIZE` values is sketched."""
    flat = np.reshape(array, -1)
    sketched = not whole and flat.size > SKETCH_SIZE
    values = np.zeros(SKETCH_SIZE) if sketched else np.empty(flat.size, np.result_type(flat.dtype, np.float32))
    rng = np.random.default_rng(0)  # every array gets the same signs
    squares = 0.0
    unusual = hashlib.sha256()

    for start in range(0, flat.size, SKETCH_SIZE):
        part = flat[start : start + SKETCH_SIZE].astype(np.float64)
        places = np.flatnonzero(np.isnan(part) | (np.abs(part) >= _MASKED))
        unusual.update((start + places).tobytes())
        unusual.update(np.nan_to_num(part[places]).tobytes())  # NaNs differ in their bits
        part[places] = 0
        squares += float(np.square(part).sum())
        if sketched:
            # Each value needs a sign of its own. With one for the whole part, an array's mean would add up or cancel.
            values[: part.size] += part * (2 * rng.integers(0, 2, part.size, np.int8) - 1)
        else:
            values[start : start + part.size] = part
    return Snapshot(flat.size, math.sqrt(squares), values, unusual.digest())


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))
