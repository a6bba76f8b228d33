"""Tracing a few steps of a run, for TensorBoard or Perfetto."""

from contextlib import ExitStack
from pathlib import Path

import jax

from jaxmp.types import PyTree

_WARM_UP_STEPS = 2  # which compile
_TRACED_STEPS = 3


class Profiler:
    """For a call of `fit` that takes the given `steps`, counted from 0. Without a `folder`, it does nothing."""

    def __init__(self, folder: Path | None, steps: range) -> None:
        self._folder = folder
        self._first = min(steps.start + _WARM_UP_STEPS, steps.stop - 1)  # a short run has its last step traced
        self._last = steps.start + _WARM_UP_STEPS + _TRACED_STEPS - 1
        self._trace = ExitStack()

    def before_step(self, number: int) -> None:
        if self._folder is not None and number == self._first:
            self._trace.enter_context(jax.profiler.trace(str(self._folder), create_perfetto_trace=True))

    def after_step(self, number: int, results: PyTree) -> None:
        if self._folder is not None and number == self._last:
            jax.block_until_ready(results)
            self.close()

    def close(self) -> None:
        self._trace.close()
