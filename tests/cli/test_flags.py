"""Dataclass fields as flags."""

from dataclasses import dataclass
from typing import Literal

import click
import pytest

from jaxmp.cli.common import Command
from jaxmp.cli.flags import as_keywords, flag_values, flags, given_flags
from jaxmp.cli.settings import settings_argument
from jaxmp.options.flag import REQUIRED, Section
from tests.helpers import run

SHAPE = Section("Shape")
TEXT = Section("Text")


@dataclass(frozen=True, kw_only=True)
class Shape:
    width: int = SHAPE.flag(8, "In pixels.", aliases=["--wide"])
    scale: float = SHAPE.flag(1)
    corner: tuple[float, float] = SHAPE.flag((0.0, 1.0))
    kind: Literal["round", "square"] | None = SHAPE.flag(None, shown_default="by width")
    filled: bool | None = SHAPE.flag(None, negatable=True)
    bold: bool = SHAPE.flag(False)
    shadow: str | None = SHAPE.flag(None, bare_value="soft")
    tags: tuple[str, ...] = TEXT.flag((), name="--tag")
    title: str | None = TEXT.flag(None, free_text=True)
    secret: int = TEXT.flag(0, hidden=True)
    cache: object = None


@dataclass(frozen=True, kw_only=True)
class Banner:
    width: int = SHAPE.flag(80)
    rows: int = SHAPE.flag(2)


def command_with(decorator, received):
    return click.command("draw", cls=Command)(settings_argument(decorator(lambda value: received.append(value))))


def parse(decorator, *arguments):
    received = []
    run(command_with(decorator, received), *arguments)
    return received[0]


def test_a_command_gets_an_instance():
    assert parse(flags("value", Shape)) == Shape()
    words = ["--wide", 3, "--corner", 2, 4, "--kind", "round", "--no-filled", "--bold", "--tag", "a", "--tag", "b"]
    shape = parse(flags("value", Shape), *words, "--title", r"one\ntwo", "--shadow")
    assert shape == Shape(
        width=3, corner=(2, 4), kind="round", filled=False, bold=True, tags=("a", "b"), title="one\ntwo", shadow="soft"
    )


def test_given_flags_holds_only_what_was_given_even_if_it_is_the_default_or_false():
    merged = given_flags("value", Shape, Banner)
    assert parse(merged) == {}
    given = parse(merged, "--width", 8, "--rows", 0, "--no-filled", "--title", "")
    assert given == {"width": 8, "rows": 0, "filled": False, "title": ""}


def test_an_options_file_counts_as_given_and_the_command_line_wins(tmp_path):
    (tmp_path / "a.toml").write_text('wide = 3\nrows = 4\ncorner = [2, 4]\ntag = "a"\nfilled = false\n')
    given = parse(given_flags("value", Shape, Banner), tmp_path / "a.toml", "--rows", 5)
    assert given == {"width": 3, "rows": 5, "corner": (2, 4), "tags": ("a",), "filled": False}


def test_the_help_shows_headings_and_defaults():
    for decorator in (flags("value", Shape), given_flags("value", Shape, Banner)):
        text = " ".join(run(command_with(decorator, []), "--help").stdout.split())
        assert "Shape: --width, --wide INTEGER In pixels. [default: 8]" in text
        assert "--kind [round|square] [default: by width]" in text
        assert "Text: --tag TEXT" in text
        assert "--secret" not in text and "--cache" not in text


def test_a_required_flag():
    @dataclass(frozen=True)
    class Named:
        name: str = TEXT.flag(REQUIRED)

    assert parse(flags("value", Named), "--name", "a") == Named("a")
    assert "Missing option '--name'" in run(command_with(flags("value", Named), []), code=2).stderr


def test_an_annotation_that_does_not_say_how_to_parse_is_refused():
    @dataclass(frozen=True)
    class Odd:
        size: int | str = SHAPE.flag(1)

    with pytest.raises(TypeError, match="--size needs a `kind`"):
        flags("value", Odd)


def test_values_by_keyword_and_by_key_in_an_options_file():
    shape = Shape(tags=("a",), cache="not a flag")
    assert as_keywords(shape) == {
        "width": 8,
        "scale": 1,
        "corner": (0, 1),
        "bold": False,
        "tags": ("a",),
        "secret": 0,
    }
    assert flag_values(shape)["tag"] == ("a",) and "cache" not in flag_values(shape)
