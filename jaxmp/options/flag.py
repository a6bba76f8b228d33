"""Declaring a dataclass field as a command-line flag. `jaxmp.cli.flags` turns such fields into click options.

    SCHEDULE = Section("Schedule")

    @dataclass(frozen=True, kw_only=True)
    class ScheduleOptions:
        steps: int = SCHEDULE.flag(100, "Optimiser steps in all.", aliases=["--train-iters"])
        decay: Literal["linear", "cosine"] = SCHEDULE.flag("linear")
        callback: Callable[[], None] | None = None  # a plain field has no flag

The field `top_k` becomes `--top-k`. Its annotation, without `| None`, decides what the flag takes:

    int, float, str         one value
    Literal["a", "b"]       one of these words
    bool                    no value
    tuple[float, float]     two values
    tuple[str, ...]         one value, and the flag may be repeated

Any other annotation needs `kind`. A flag's annotation must not be quoted or postponed.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# The `default` of a flag that must be given. It stands in for a value of every type.
REQUIRED: Any = dataclasses.MISSING

_METADATA_KEY = "flag"


@dataclass(frozen=True, kw_only=True)
class Flag:
    """How a field appears on the command line. `Section.flag` describes the attributes."""

    section: str
    help: str
    name: str | None
    aliases: tuple[str, ...]
    metavar: str | None
    shown_default: str | None
    choices: tuple[str, ...]
    kind: Callable[[str], object] | None
    negatable: bool
    bare_value: str | None
    free_text: bool
    hidden: bool


@dataclass(frozen=True)
class Section:
    """A heading of `--help`. Sections with the same title are shown as one."""

    title: str

    def flag[T](
        self,
        default: T,
        help: str = "",
        *,
        name: str | None = None,
        aliases: Sequence[str] = (),
        metavar: str | None = None,
        shown_default: str | None = None,
        choices: Sequence[str] = (),
        kind: Callable[[str], object] | None = None,
        negatable: bool = False,
        bare_value: str | None = None,
        free_text: bool = False,
        hidden: bool = False,
    ) -> T:
        """A dataclass field with this `default`, and a flag under this heading.

        name: the flag, such as "--config", if it is not the field's name.
        aliases: further spellings, such as ["--lr"].
        metavar: what stands for the value in the help, such as "PATH".
        shown_default: the default in words, where its value does not say it, such as "twice the rank".
        choices: the words allowed, for a field that is annotated as `str` and not as a `Literal`.
        kind: the type to parse the value as, in place of the annotation's: `str`, say, or a click type.
        negatable: a bool also gets --no-NAME.
        bare_value: the value of the flag when it is given without one.
        free_text: the value is prose or a template, in which \\n stands for a newline.
        hidden: leave the flag out of the help.
        """
        flag = Flag(
            section=self.title,
            help=help,
            name=name,
            aliases=tuple(aliases),
            metavar=metavar,
            shown_default=shown_default,
            choices=tuple(choices),
            kind=kind,
            negatable=negatable,
            bare_value=bare_value,
            free_text=free_text,
            hidden=hidden,
        )
        return dataclasses.field(default=default, metadata={_METADATA_KEY: flag})


def flag_of[T](field: dataclasses.Field[T]) -> Flag | None:
    return field.metadata.get(_METADATA_KEY)


# The heading of what a command is to do. Most commands have it.
JOB = Section("Job")
