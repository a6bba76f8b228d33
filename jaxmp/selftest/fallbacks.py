"""Turns the warnings of first-use validation into outcomes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from jaxmp.errors import JaxmpWarning
from jaxmp.kernels import dispatch
from jaxmp.selftest.outcome import Outcome


@contextmanager
def catch_fallbacks() -> Iterator[list[Outcome]]:
    """On exit, the list has an outcome for each kernel that was rejected inside."""
    outcomes: list[Outcome] = []
    dispatch.reset_validation()  # so that each check gives its own warning
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", JaxmpWarning)
        yield outcomes
    for text in (str(warning.message) for warning in caught):
        if dispatch.FALLS_BACK in text:
            outcomes.append(Outcome(verdict="mismatch" if dispatch.MISMATCH in text else "fallback", note=text))
