"""Reports that print as text, show as HTML in a notebook, and turn into JSON. Rich draws them.

All text reaches Rich as `rich.text.Text`, so that brackets in a path or a note are never read as markup.
"""

import dataclasses
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import rich.box
import rich.table
import rich.text
from rich.console import Console, Group, NewLine, RenderableType
from rich.constrain import Constrain
from rich.jupyter import JUPYTER_HTML_FORMAT

from jaxmp.types import Json

Tone = Literal["good", "bad", "warn"]

# Mid-tones, which are legible on light and dark backgrounds.
_STYLES: dict[Tone | None, str] = {"good": "#2ea043", "bad": "#f85149", "warn": "#bf8700", None: ""}
_PARAGRAPH_WIDTH = 110
_PAGE_WIDTH = 100_000  # wider than any table, so that each row stays whole and on one line


def paragraph(text: str, tone: Tone | None = None) -> RenderableType:
    return Constrain(rich.text.Text(text, _STYLES[tone], overflow="fold"), _PARAGRAPH_WIDTH)


def command_line(text: str) -> RenderableType:
    """Flags to copy. They are not wrapped as a paragraph is."""
    return rich.text.Text(f"  {text}", "bold", overflow="fold")


class Table:
    """A table of plain text. The columns named in `numeric` are aligned to the right."""

    def __init__(self, *columns: str, numeric: Sequence[str] = ()) -> None:
        # This box is ASCII, which any pipe can encode, and pastes into a bug report as Markdown.
        self._table = rich.table.Table(box=rich.box.MARKDOWN, show_edge=False, pad_edge=False)
        for name in columns:
            self._table.add_column(
                rich.text.Text(name), justify="right" if name in numeric else "left", overflow="fold"
            )

    def add_row(self, *cells: str, tone: Tone | None = None) -> None:
        self._table.add_row(*map(rich.text.Text, cells), style=_STYLES[tone])

    def __rich__(self) -> RenderableType:
        return self._table


@dataclass(frozen=True, repr=False)
class Report:
    """The base of the reports. `print`, `rich.print` and a notebook all show its `blocks`."""

    def blocks(self) -> list[RenderableType]:
        """The report's paragraphs and tables, in order."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Json]:
        """What `--json` prints."""
        text = json.dumps(dataclasses.asdict(self))
        return json.loads(text, parse_constant=lambda _: None)  # strict JSON has no Infinity

    def __rich__(self) -> RenderableType:
        first, *others = self.blocks()
        return Group(first, *(Group(NewLine(), block) for block in others))

    def __repr__(self) -> str:
        lines = self._recorded().export_text().splitlines()
        return "\n".join(line.rstrip() for line in lines)

    def _repr_html_(self) -> str:
        return self._recorded().export_html(code_format=JUPYTER_HTML_FORMAT, inline_styles=True)

    def _recorded(self) -> Console:
        console = Console(file=io.StringIO(), record=True, width=_PAGE_WIDTH, force_terminal=False, force_jupyter=False)
        console.print(self)
        return console


def size(count: float) -> str:
    """Bytes, in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
