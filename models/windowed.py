"""What the LLaMA-like families with sliding windows share."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxmp.errors import JaxmpError
from jaxmp.models.llama import LlamaConfig


@dataclass(frozen=True, kw_only=True)
class WindowedConfig(LlamaConfig):
    """A decoder in which all layers, some or none have a sliding window."""

    sliding_window: int | None = None  # how many tokens a query sees, its own included
    sliding_layers: tuple[bool, ...] = (True,)  # which layers have it: a pattern that repeats

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pattern("sliding_layers", self.sliding_layers)

    def window_of(self, number: int) -> int | None:
        return self.sliding_window if in_pattern(self.sliding_layers, number) else None


def check_pattern(name: str, pattern: Sequence[bool]) -> None:
    if not pattern:
        raise JaxmpError(f"{name} is empty. Give true or false for each layer, or for a few that then repeat.")


def in_pattern(pattern: Sequence[bool], number: int) -> bool:
    """The flag of the layer `number`, if `pattern` repeats."""
    return pattern[number % len(pattern)]


def shortest_pattern(flags: Sequence[bool]) -> tuple[bool, ...]:
    """The fewest flags that give those of all the layers when they repeat."""
    period = next(period for period in range(1, len(flags) + 1) if flags[period:] == flags[:-period])
    return tuple(flags[:period])
