"""Options from a TOML file. Its keys are the flags' names, and flags on the command line win."""

import json
import tomllib
from pathlib import Path

import click

from jaxmp.cli.flags import key_of
from jaxmp.errors import JaxmpError, unknown
from jaxmp.paths import check_apart, local_path

_FILE = "jaxmp.settings"  # the key of the file's path in click's context


def _use_as_defaults(context: click.Context, parameter: click.Parameter, name: str | None) -> None:
    if name is None:
        return
    try:
        context.meta[_FILE] = local_path(name)
        context.default_map = {**(context.default_map or {}), **_read(context.meta[_FILE], context)}
    except (JaxmpError, OSError) as error:
        raise click.ClickException(str(error)) from error


settings_argument = click.argument(
    "settings", metavar="[OPTIONS.toml]", required=False, is_eager=True, expose_value=False, callback=_use_as_defaults
)


def check_spares_settings(output: str) -> None:
    """Raise if writing to `output` would replace the options file."""
    path = click.get_current_context().meta.get(_FILE)
    if path is not None:
        check_apart(local_path(output), [path], "the options")


def _read(path: Path, context: click.Context) -> dict[str, str | list[str]]:
    """The file's values, by the names of the command's parameters."""
    from jaxmp.data.files import read_text

    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise JaxmpError(
            f"{path} is not valid TOML: {error}. Text needs quotes, and a Windows path single ones: data = 'C:\\a.txt'."
        ) from None
    options = [option for option in context.command.params if isinstance(option, click.Option)]
    by_key = {key_of(spelling): option for option in options for spelling in option.opts}
    defaults: dict[str, str | list[str]] = {}
    for key, value in values.items():
        option = by_key.get(key.replace("-", "_"))
        if option is None:
            raise unknown(f"option in {path}:", key, [key_of(known.opts[0]) for known in options])
        name = str(option.name)
        if name in defaults:
            raise JaxmpError(f"{path} sets {key_of(option.opts[0])} twice, under two spellings. Remove one.")
        defaults[name] = _as_typed(value, option)
        try:
            option.type_cast_value(context, defaults[name])
        except (click.BadParameter, TypeError) as error:
            raise JaxmpError(f"{key} in {path} is wrong: {error}") from None
    return defaults


def _as_typed(value: object, option: click.Option) -> str | list[str]:
    """The value as it would be typed after the flag, so that it is checked alike: click would cut 2.5 steps to 2."""
    if isinstance(value, dict):  # [mesh] or [config]
        items = [_as_assignment(name, item) for name, item in value.items()]
    elif isinstance(value, list):
        items = [_as_text(item) for item in value]
    else:
        items = [_as_text(value)]
    if option.multiple or (option.nargs > 1 and isinstance(value, list)):
        return items
    return ",".join(items)


def _as_assignment(name: str, value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return f"{name}={text}"


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
