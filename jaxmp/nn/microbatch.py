"""Which examples a block runs on, when a pipeline has cut the batch. Only dropout and the experts need to know."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Microbatch:
    rows: jax.Array  # of the batch that the `Stack` was given, or -1 where the result will not be used
    batch_size: int


_current: ContextVar[Microbatch | None] = ContextVar("microbatch", default=None)


@contextmanager
def running_on(microbatch: Microbatch) -> Iterator[None]:
    token = _current.set(microbatch)
    try:
        yield
    finally:
        _current.reset(token)


def current_microbatch() -> Microbatch | None:
    return _current.get()
