"""Counting the steps that were skipped, without waiting for the newest ones."""

from collections import deque

import jax

from jaxmp.errors import JaxmpError, warn

# On CPU devices, a loop that never waits for a step ends by starving a collective of threads.
MOST_IN_FLIGHT = 2
_MOST_SKIPS_IN_A_ROW = 20


class TooManySkips(JaxmpError):
    """The steps changed nothing, so the weights are those from before them."""


class SkipCounter:
    def __init__(self) -> None:
        self.total = 0  # among the steps that have been waited for
        self._in_a_row = 0
        self._in_flight: deque[tuple[int, jax.Array]] = deque()

    def add(self, step: int, skipped: jax.Array) -> None:
        """Note a step that may still be running."""
        self._in_flight.append((step, skipped))

    def wait(self, leave: int = 0) -> None:
        """Wait for the steps in flight, except the last `leave`."""
        while len(self._in_flight) > leave:
            step, skipped = self._in_flight.popleft()
            if skipped:
                self._count(step)
            else:
                self._in_a_row = 0

    def _count(self, step: int) -> None:
        self.total += 1
        self._in_a_row += 1
        if self._in_a_row == 1:
            warn(f"Step {step} was skipped, because its loss or a gradient was not finite.")
        if self._in_a_row == _MOST_SKIPS_IN_A_ROW:
            self._in_a_row = 0
            raise TooManySkips(
                f"The loss or a gradient was not finite in {_MOST_SKIPS_IN_A_ROW} steps in a row, up to step "
                f"{step}. They were skipped, so the weights are those from before. Look for NaN or ids "
                "outside their table in the data, lower the learning rate, or use bfloat16 in place of float16."
            )
