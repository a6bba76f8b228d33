"""The table to paste into a bug report."""

from collections import Counter
from dataclasses import dataclass

from rich.console import RenderableType

from jaxmp.analysis.render import Report, Table, paragraph
from jaxmp.selftest.machine import Machine
from jaxmp.selftest.outcome import Outcome

_LONGEST_NOTE = 70  # of those in the table. Longer ones go under it.


@dataclass(frozen=True, kw_only=True)
class Row(Outcome):
    part: str
    check: str
    seconds: float


@dataclass(frozen=True, repr=False)
class SelfTest(Report):
    ok: bool
    machine: Machine
    rows: list[Row]

    def blocks(self) -> list[RenderableType]:
        footnotes = list(dict.fromkeys(row.note for row in self.rows if len(row.note) > _LONGEST_NOTE))
        table = Table("Part", "Check", "Figure", "Limit", "Verdict", "Note", numeric=["Figure", "Limit"])
        for row in self.rows:
            table.add_row(
                row.part,
                row.check,
                _figure(row),
                "" if row.limit is None else f"{row.limit:g}",
                row.verdict.upper() if row.failed else row.verdict,
                f"see ({footnotes.index(row.note) + 1})" if row.note in footnotes else row.note,
                tone="bad" if row.failed else None,
            )
        return [
            paragraph(self.machine.describe()),
            table,
            *(paragraph(f"({number}) {note}") for number, note in enumerate(footnotes, 1)),
            paragraph(self._summary(), "good" if self.ok else "bad"),
        ]

    def _summary(self) -> str:
        verdicts = Counter(row.verdict for row in self.rows)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        seconds = sum(row.seconds for row in self.rows)
        return f"{'PASSED' if self.ok else 'FAILED'} in {seconds:.0f} s: {counts}."


def _figure(row: Row) -> str:
    if row.figure is None:
        return ""
    return f"{row.figure:,.0f} {row.unit}" if row.unit else f"{row.figure:.1e}"
