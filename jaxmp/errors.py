"""The error and warning types, and the phrases that messages share."""

import difflib
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class JaxmpError(ValueError):
    """Wrong input. The message names the cause and the remedy."""


class DamagedCheckpoint(JaxmpError):
    """Only for a checkpoint whose bytes are proven wrong or missing."""

    def __init__(self, folder: Path, evidence: str) -> None:
        super().__init__(folder, evidence)
        self.folder = folder
        self.evidence = evidence
        self.remedy: str | None = None

    def __str__(self) -> str:
        remedy = self.remedy or "Copy or convert it again."
        return f"The checkpoint {self.folder} is damaged or incomplete: {self.evidence}. {remedy}"


class JaxmpWarning(UserWarning):
    """Input that works, but may not be what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, JaxmpWarning, stacklevel=3)


def unknown(kind: str, name: object, known: Iterable[object], remedy: str = "") -> JaxmpError:
    """The error for a name that is not one of `known`."""
    names = sorted(map(str, known))
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return JaxmpError(f"Unknown {kind} {name!r}.{hint} Known: {', '.join(names)}. {remedy}".strip())


def some(names: Sequence[str | Path], most: int = 4) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def whole_number(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise JaxmpError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def real_number(name: str, value: object, least: float = 0.0, most: float = math.inf) -> float:
    """`value` as a float, if it is finite and between `least` and `most`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and least <= number <= most:
            return number
    limits = f"of at least {least:g}" if most == math.inf else f"between {least:g} and {most:g}"
    raise JaxmpError(f"{name} must be a number {limits}, not {value!r}.")


def switch(name: str, value: object) -> bool:
    """`value` as a bool, if it equals True or False."""
    if value not in (True, False):
        raise unknown(f"{name} setting", value, (True, False))
    return bool(value)


OUT_OF_MEMORY = (
    "The devices ran out of memory. `jaxmp plan` (in Python, jaxmp.plan) finds a mesh and memory options that fit, "
    "and `jaxmp train --mesh auto` uses them."
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextmanager
def memory_hint() -> Iterator[None]:
    """Adds the remedy to XLA's error, whose type programs may rely on."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and OUT_OF_MEMORY not in getattr(error, "__notes__", ()):
            error.add_note(OUT_OF_MEMORY)
        raise
