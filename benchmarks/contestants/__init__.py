"""Each contestant does a `Job`, in a process of its own, and says how it went."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, SupportsFloat

from benchmarks.harness import pause, peak_memory

_REPEATS, _SECONDS = 5, 15  # the timed calls end at either
_LEAST_SECONDS = 2  # but not before this: five steps on a GPU are over before its clock has settled
_STEPS_PER_LOSS_READ = 5
Result = dict[str, Any]  # seconds a call; and where known: first (its seconds), memory, answer


def timed_once(call: Callable[[], object]) -> Result:
    """For a job that people run once, so that compiling counts."""
    start = time.perf_counter()
    answer = call()
    return {"seconds": time.perf_counter() - start, "memory": peak_memory(), "answer": answer}


def timed(call: Callable[[], Any], agreed: Callable[[bool], bool] = bool) -> Result:
    """`call` returns what contestants must agree on, a loss or ids. `agreed` makes several processes stop together."""
    seconds: list[float] = []
    answers = []

    def wants_more() -> bool:
        spent = sum(seconds[1:])
        return spent < _LEAST_SECONDS or (len(seconds) <= _REPEATS and spent < _SECONDS)

    while agreed(wants_more()):
        start = time.perf_counter()
        answers.append(call())
        seconds.append(time.perf_counter() - start)
    # The second loss has felt the optimiser.
    return {
        "seconds": statistics.median(seconds[1:]),
        "first": seconds[0],
        "memory": peak_memory(),
        "answer": answers[1],
    }


def time_training(create_step: Callable[[], Callable[[], SupportsFloat]]) -> Result:
    """Take the first step, `pause` until the device is idle, and then time a loop that reads every fifth loss.

    `create_step` sets up the optimiser, which counts towards the first step. Its step returns the loss without waiting.
    """
    start = time.perf_counter()
    step = create_step()
    first_loss = float(step())
    first_seconds = time.perf_counter() - start
    float(step())  # PyTorch's first step with optimiser state, and so its peak memory
    pause()

    def take_steps() -> float:
        losses = [step() for _ in range(_STEPS_PER_LOSS_READ)]
        return float(losses[-1])

    result = timed(take_steps)
    if not math.isfinite(loss := result.pop("answer")):
        raise FloatingPointError(f"The loss went from {first_loss} to {loss}.")
    seconds = result["seconds"] / _STEPS_PER_LOSS_READ
    return result | {"seconds": seconds, "first": first_seconds, "losses": [first_loss, loss]}
