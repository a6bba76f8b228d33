"""The options of the lm task."""

from dataclasses import dataclass

from jaxmp.tasks.options import CorpusOptions


@dataclass(frozen=True, kw_only=True)
class LMOptions(CorpusOptions):
    """It has none of its own."""
