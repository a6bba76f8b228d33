import io
from dataclasses import dataclass

import pytest
from rich.console import Console

from jaxmp.analysis.render import Report, Table, command_line, paragraph

AWKWARD = "run[1]/[red]a[/red] [/] :smile: c:\\[x]"
LONG = "layers." + "a_long_name." * 40 + "weight"


@dataclass(frozen=True, repr=False)
class Sample(Report):
    text: str

    def blocks(self):
        table = Table(self.text, "Bytes", numeric=["Bytes"])
        table.add_row(self.text, "7", tone="bad")
        return [paragraph(self.text, "good"), command_line(self.text), table]


def printed(report, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(report)
    return console.file.getvalue()


def test_text_is_never_read_as_markup():
    report = Sample(AWKWARD)
    for shown in (str(report), report._repr_html_(), printed(report, 200)):
        assert shown.count(AWKWARD) == 4
    assert "<script>" not in Sample("<script>")._repr_html_()


@pytest.mark.parametrize("columns", ["20", "300"])
def test_piped_output_is_plain_and_whole_whatever_the_terminal(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", columns)
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = str(Sample(LONG))
    wrapped, flags, table = text.split("\n\n")
    assert wrapped.replace("\n", "") == LONG and max(map(len, wrapped.splitlines())) == 110
    assert flags == f"  {LONG}"
    assert table.splitlines()[-1] == f"{LONG} |     7"
    assert text.isascii() and "\x1b" not in text


def test_a_narrow_terminal_folds_cells_and_cuts_nothing_off():
    assert printed(Sample("@" * 200), 40).count("@") == 4 * 200
