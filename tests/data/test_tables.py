import pytest

from jaxmp import JaxmpError
from jaxmp.data import records
from jaxmp.data.tables import read_table


@pytest.fixture
def table_of(tmp_path):
    def table_of(text):
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "a.csv")

    return table_of


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ("a,b\n1,2", [["1", "2"]]),
        ("a | b\n1 | 2", [["1", "2"]]),
        ("a;b\n1,5;2,5", [["1,5", "2,5"]]),
        ("sep=:\na:b\n1,5:2", [["1,5", "2"]]),
        ("a,b\nx; y,1\nz; w,2", [["x; y", "1"], ["z; w", "2"]]),
        ('a, b\n1, "x, ""y"""', [["1", 'x, "y"']]),
        ("Sales, 2024\n\na;b\n1;2\n3;4", [["1", "2"], ["3", "4"]]),
        ("a,b,,\n1,2,,\n,,,\n3", [["1", "2"], ["3", ""]]),
        ("a,b\n1,2\na,b\n3,4", [["1", "2"], ["3", "4"]]),
        ('a\tb\n"x, y"\t1\n"z ""w"""\t2', [["x, y", "1"], ['z "w"', "2"]]),
        ('a\tb\n"x , "y", z\t1\n"w"\t2', [['"x , "y", z', "1"], ['"w"', "2"]]),  # as in GLUE
    ],
)
def test_forms_of_a_table(text, cells, table_of):
    table = table_of(text)
    assert table.header == ["a", "b"]
    assert [found for _, found in table.rows] == cells


def test_a_tie_goes_against_the_comma(table_of):
    assert table_of("rain, mm;wind, m/s\n1,5;2,5").header == ["rain, mm", "wind, m/s"]


@pytest.mark.parametrize("title", ["", "Report\n", "# Source: a gauge\n# Exported: 2024-02-01\n"])
@pytest.mark.parametrize("delimiter", [";", "\t", "|"])
def test_commas_in_every_row_are_not_the_delimiter(title, delimiter, table_of):
    rows = [[f"Jan {day}, 2024", f"{day},5"] for day in range(1, 13)]
    table = table_of(title + "\n".join(delimiter.join(row) for row in [["date", "rain"], *rows]))
    assert (table.header, [cells for _, cells in table.rows]) == (["date", "rain"], rows)


def test_rows_know_their_lines(table_of):
    table = table_of('Title\na,b\n"two\nlines",1\n\nx,2')
    assert table.rows == [(3, ["two\nlines", "1"]), (6, ["x", "2"])]


def test_a_column_is_found_by_its_exact_name_first(table_of):
    table = table_of("id,ID,Text\n1,2,3")
    assert [table.find(name) for name in ("ID", "text", "label")] == [1, 2, None]
    with pytest.raises(JaxmpError, match="2 columns named 'Id'"):
        table.find("Id")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header and at least one row"),
        ("a,b\n", "needs a header and at least one row"),
        ("a,b\n1,2\n1,2,3\n1,2", "line 3, has 3 cells, but the header has 2. Quote"),
        ("a\tb\n1\t2\n1\t2\t3\n1\t2", "line 3, has 3 cells, but the header has 2. Remove the tab"),
        ('a,b\n1,2\n"1,2\n1,2', "line 3, is not valid CSV"),
    ],
)
def test_bad_tables(text, message, table_of):
    with pytest.raises(JaxmpError, match=message):
        table_of(text)


def test_only_the_limit_on_a_line_bounds_a_cell(table_of, monkeypatch):
    text = "a,b\n1," + "x" * 200_000  # the csv module's own limit is 131,072
    assert table_of(text).rows == [(2, ["1", "x" * 200_000])]
    monkeypatch.setattr(records, "LONGEST_LINE", 200_001)
    with pytest.raises(JaxmpError, match="line 2, is longer than the limit"):
        table_of(text)
