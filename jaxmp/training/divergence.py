"""Telling from the losses whether a run's weights are still good.

A step is bad if it was skipped or its loss exploded. Its loss is taken before its update, so it is evidence about
the weights that the step before it left.
"""

import math
from collections.abc import Callable

import numpy as np

# Multiples of the run's first loss, or of 1 if that is larger.
_ORDINARY_LOSS = 3  # up to here, a loss shows that the weights are good
_EXPLODED_LOSS = 1000

CONCLUSIVE_SKIPS = 3  # in a row; fewer may be chance
_BAD_STEPS_BEFORE_DIAGNOSIS = 10  # in a row


class LossMonitor:
    """Follows the steps after `start`, whose weights are taken to be good."""

    def __init__(self, start: int, first_loss: float | None, *, optimizer_has_changed: bool) -> None:
        self.latest_step = start
        self.known_good_step = start  # the weights after this many steps are known to be good
        self.bad_in_a_row = 0
        self.skipped_in_a_row = 0
        self._bad_gradients_in_a_row = 0  # steps that were skipped although their loss was finite
        self._last_success: int | None = None  # the latest step that was not bad
        self._first_loss = first_loss
        self._last_loss = math.nan
        # Until one of a changed optimiser's updates is known to be good, a single bad step counts against it.
        self._optimizer_is_untested = optimizer_has_changed

    def note(self, step: int, loss: float, grad_norm: float, skipped: bool) -> None:
        self.latest_step = step
        self._last_loss = loss
        if self._first_loss is None and not skipped:
            self._first_loss = loss
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        has_bad_gradient = skipped and math.isfinite(loss)
        self._bad_gradients_in_a_row = self._bad_gradients_in_a_row + 1 if has_bad_gradient else 0
        if skipped or self._is_exploded(loss):
            self.bad_in_a_row += 1
            return

        self._last_success = step
        self.bad_in_a_row = 0
        # Where activations overflow, norms give zeros: the loss is then an untrained model's, with no gradient.
        is_ordinary = loss <= _ORDINARY_LOSS * self._loss_unit and grad_norm > 0
        if is_ordinary and step - 1 > self.known_good_step:
            self.known_good_step = step - 1
            self._optimizer_is_untested = False

    @property
    def no_step_succeeded(self) -> bool:
        return self._last_success is None and self.bad_in_a_row > 0

    @property
    def is_healthy(self) -> bool:
        """Whether the last step gave no cause for doubt."""
        is_up_to_date = self.known_good_step >= self.latest_step - 1
        return is_up_to_date and not self.skipped_in_a_row and not self._optimizer_is_untested

    @property
    def needs_diagnosis(self) -> bool:
        # Without a good step to compare with, the batches may be at fault, and they get twice as long to pass.
        patience = 2 * _BAD_STEPS_BEFORE_DIAGNOSIS if self.no_step_succeeded else _BAD_STEPS_BEFORE_DIAGNOSIS
        return self.bad_in_a_row >= patience

    def diagnose(self, loss_on_batch_of: Callable[[int], float]) -> str | None:
        """Why the run must stop, or None if its weights are good. Any bad steps are then put down to their batches.

        In case of doubt, it asks for the present weights' loss on the batch of the last step that succeeded.
        """
        if self.no_step_succeeded:
            return f"No step succeeded: {self._symptom()}."
        # Bad data spoils the loss, and seldom the gradient alone.
        has_bad_gradients = self._bad_gradients_in_a_row >= CONCLUSIVE_SKIPS
        if has_bad_gradients or (self._optimizer_is_untested and self.bad_in_a_row):
            return f"Training has diverged: {self._symptom()}."
        is_in_doubt = self.bad_in_a_row or self._optimizer_is_untested
        if self._last_success is None or not is_in_doubt:
            return None

        loss = loss_on_batch_of(self._last_success)
        if self._is_exploded(loss):
            symptom = self._symptom() if self.bad_in_a_row else f"the last step raised its batch's loss to {loss:.4g}"
            return f"Training has diverged: {symptom}."
        self.bad_in_a_row = 0
        return None

    def _symptom(self) -> str:
        last = self.latest_step
        first = last - self.bad_in_a_row + 1
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        if self.skipped_in_a_row >= self.bad_in_a_row:
            return f"the loss or a gradient was not finite in {steps}, which had to be skipped"
        return f"the loss exploded in {steps}, from {self._first_loss:.4g} at the start to {self._last_loss:.4g}"

    def _is_exploded(self, loss: float) -> bool:
        return not math.isfinite(loss) or loss > _EXPLODED_LOSS * self._loss_unit

    @property
    def _loss_unit(self) -> float:
        return max(abs(self._first_loss or 0), 1)


def likely_causes(dtype: np.dtype) -> str:
    """Advice for a run that has failed while computing in `dtype`."""
    advice = "Lower the learning rate, or look for NaN or ids outside their table in the data."
    if dtype.name == "float16":
        return f"Some models, such as Flan-T5, overflow float16: use bfloat16 or float32 (--dtype). {advice}"
    return advice
