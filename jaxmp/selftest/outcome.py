"""What a check finds."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

Verdict = Literal["ok", "measured", "skipped", "fallback", "mismatch", "error"]
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A `figure` with a `limit` is a difference, and one with a `unit` is a speed."""

    verdict: Verdict
    figure: float | None = None
    limit: float | None = None
    unit: str = ""
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict in ("mismatch", "error")


# Each check has a name, and does nothing until it is called.
Checks = Iterator[tuple[str, Callable[[], Outcome]]]


def compare(found: Arrays, wanted: Arrays, limit: float) -> Outcome:
    """The figure is the largest relative error of any array: the norm of the difference over the wanted norm."""
    unmatched = found.keys() ^ wanted.keys()
    if unmatched:
        return Outcome(verdict="mismatch", note=f"only one side has {min(unmatched)}")
    gaps = {name: _gap(found[name], wanted[name]) for name in wanted}
    worst = max(gaps, key=lambda name: gaps[name])
    if gaps[worst] > limit:
        return Outcome(verdict="mismatch", figure=gaps[worst], limit=limit, note=f"the largest is in {worst}")
    return Outcome(verdict="ok", figure=gaps[worst], limit=limit)


def _gap(found: np.ndarray, wanted: np.ndarray) -> float:
    if found.shape != wanted.shape:
        return math.inf
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    gap = float(np.linalg.norm(found - wanted)) / (float(np.linalg.norm(wanted)) + 1e-30)
    return gap if math.isfinite(gap) else math.inf  # NaN would pass any limit
