"""Making click options from the fields of a dataclass. `jaxmp.options.flag` shows how to declare them.

A command names each group that it takes, and the argument under which it gets it:

    @click.command(cls=Command)
    @flags("schedule", ScheduleOptions)
    @given_flags("task_options", LMOptions, SpanOptions)
    def train(schedule: ScheduleOptions, task_options: dict[str, object]) -> None: ...
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Union, get_args, get_origin

import click

from jaxmp.options.flag import REQUIRED, Flag, flag_of

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]


def flags(parameter: str, group: type) -> Decorator:
    """Add the flags of the dataclass `group` to a command, which gets an instance as its argument `parameter`."""
    options = [FieldOption(field, with_default=True) for field in _flag_fields([group])]
    return _gathering(parameter, options, lambda values: group(**values))


def given_flags(parameter: str, *groups: type) -> Decorator:
    """Add the flags of the dataclasses to a command, which gets a dict of only those that the user gave.

    This is for values that go on top of others, such as those that a run has stored. The dict's keys are the fields'
    names. Groups may share a field and give it different defaults: its first declaration as a flag counts.
    """
    options = [FieldOption(field, with_default=False) for field in _flag_fields(groups)]
    return _gathering(parameter, options, dict)


def as_keywords(*groups: object) -> dict[str, Any]:
    """The flags of dataclass instances that have a value, by field name: the keywords of a library function."""
    keywords = {}
    for group in groups:
        for field in _flag_fields([type(group)]):
            value = getattr(group, field.name)
            if value not in (None, ()):
                keywords[field.name] = value
    return keywords


def flag_values(group: object) -> dict[str, object]:
    """The values of a dataclass's flags, under their keys in an options file."""
    return {key_of(field.spelling): getattr(group, field.name) for field in _flag_fields([type(group)])}


def key_of(spelling: str) -> str:
    """The flag --top-k is the key top_k in an options file."""
    return spelling.removeprefix("--").replace("-", "_")


def _gathering(parameter: str, options: list["FieldOption"], build: Callable[[dict[str, object]], object]) -> Decorator:
    """A decorator that adds the options, and passes their values on as one argument."""

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def gathered(**arguments: object) -> None:
            values = {}
            for option in options:
                value = arguments.pop(option.field_name)
                if value not in (None, ()):
                    values[option.field_name] = value
            callback(**arguments, **{parameter: build(values)})

        # click's own decorators collect their parameters in this attribute, last first.
        later = getattr(callback, "__click_params__", [])
        vars(gathered)["__click_params__"] = [*later, *reversed(options)]
        return gathered

    return decorate


@dataclass(frozen=True)
class _FlagField:
    name: str
    annotation: object  # without `| None`
    default: object
    flag: Flag

    @property
    def spelling(self) -> str:
        return self.flag.name or "--" + self.name.replace("_", "-")


def _flag_fields(groups: Iterable[type]) -> list[_FlagField]:
    found: dict[str, _FlagField] = {}
    for group in groups:
        for field in dataclasses.fields(group):
            flag = flag_of(field)
            if flag is not None and field.name not in found:
                found[field.name] = _FlagField(field.name, _without_none(field.type), field.default, flag)
    return list(found.values())


def _without_none(annotation: object) -> object:
    if get_origin(annotation) not in (Union, types.UnionType):
        return annotation
    members = [member for member in get_args(annotation) if member is not types.NoneType]
    return members[0] if len(members) == 1 else annotation


class FieldOption(click.Option):
    """The click option of one field. Unless `with_default`, its value is None when it is not given."""

    def __init__(self, field: _FlagField, *, with_default: bool) -> None:
        flag = field.flag
        self.field_name = field.name
        self.section = flag.section

        spelling = field.spelling
        if flag.negatable:
            spelling += "/--no-" + spelling.removeprefix("--")
        # click tells a missing default from a default of None, so only the settings that apply are passed.
        settings = _value_settings(field) | _default_settings(field, with_default)
        super().__init__(
            [spelling, *flag.aliases, field.name],
            help=_help(field, with_default),
            metavar=flag.metavar,
            hidden=flag.hidden,
            callback=_read_free_text if flag.free_text else None,
            **settings,  # type: ignore[arg-type]
        )


def _value_settings(field: _FlagField) -> dict[str, object]:
    """What the option takes: how many values, and of which type."""
    if field.annotation is bool:
        return {"is_flag": True}
    settings: dict[str, object] = {}
    item = field.annotation
    if get_origin(item) is tuple:
        members = get_args(item)
        item = members[0]
        if members[-1] is Ellipsis:
            settings["multiple"] = True
        else:
            settings["nargs"] = len(members)
    if field.flag.bare_value is not None:
        settings["is_flag"] = False
        settings["flag_value"] = field.flag.bare_value
    settings["type"] = _click_type(field, item)
    return settings


def _click_type(field: _FlagField, annotation: object) -> object:
    if field.flag.kind is not None:
        return field.flag.kind
    if field.flag.choices:
        return click.Choice(field.flag.choices)
    if get_origin(annotation) is Literal:
        return click.Choice(get_args(annotation))
    if annotation in (int, float, str):
        return annotation
    raise TypeError(f"The flag {field.spelling} needs a `kind`: {annotation} does not say how to parse its value.")


def _default_settings(field: _FlagField, with_default: bool) -> dict[str, object]:
    default = field.default
    if default is REQUIRED:
        return {"required": True}
    if not with_default or default in (None, ()):
        # A switch that is not given would otherwise be False.
        return {"default": None} if field.annotation is bool else {}
    if field.annotation is float and isinstance(default, int):
        default = float(default)
    return {"default": default, "show_default": field.flag.shown_default is None}


def _help(field: _FlagField, with_default: bool) -> str:
    """The help, with the default wherever click does not add it."""
    shown = field.flag.shown_default
    if shown is None and not with_default and field.annotation is not bool:
        if isinstance(field.default, float):
            shown = f"{field.default:g}"
        elif isinstance(field.default, int | str):
            shown = str(field.default)
    if shown is None:
        return field.flag.help
    return f"{field.flag.help}  [default: {shown}]".strip()


def _read_free_text(_: click.Context, __: click.Parameter, value: str | tuple[str, ...] | None) -> object:
    if value is None:
        return None
    return _unescaped(value) if isinstance(value, str) else tuple(map(_unescaped, value))


def _unescaped(value: str) -> str:
    # In an ASCII locale, Python leaves a UTF-8 argument undecoded.
    decoded = value.encode(errors="surrogateescape").decode(errors="replace")
    return decoded.replace("\\n", "\n")
