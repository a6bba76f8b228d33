"""What every command shares: mistakes reported without a traceback, and help under headings."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

import click

from jaxmp.cli.startup import set_up_jax
from jaxmp.endings import ending_signals
from jaxmp.errors import OUT_OF_MEMORY, DamagedCheckpoint, JaxmpError, JaxmpWarning, is_out_of_memory
from jaxmp.options.flag import Section

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 120}

# The last heading of the help, and that of plain click options.
GENERAL = Section("Options")
_FIRST_HEADINGS = ("Job", "Model", "Devices and precision", "Memory")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Command(click.Command):
    """A user's mistake is one message and exit status 1. JAXMP_DEBUG=1 shows the traceback."""

    def __init__(self, name: str | None, **settings: Any) -> None:
        super().__init__(name, context_settings=dict(CONTEXT), **settings)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _FIRST_HEADINGS}
        for option in sorted(options, key=lambda option: not option.required):
            record = option.get_help_record(ctx)
            if record is not None:
                title = getattr(option, "section", GENERAL.title)
                sections.setdefault(title, []).append(record)
        sections[GENERAL.title] = sections.pop(GENERAL.title)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def invoke(self, ctx: click.Context) -> object:
        set_up_jax(keep_gpu_compiler=self.name == "plan")
        with _exiting_on_signals(), _reporting_mistakes(), _short_warnings():
            try:
                return super().invoke(ctx)
            except KeyboardInterrupt:
                ctx.exit(128 + signal.SIGINT)  # click's own status, 1, would look like a mistake


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn signals that end the process into SystemExit, so that half-written output is removed on the way out."""

    def exit_with_status(number: int, frame: object) -> NoReturn:
        sys.exit(128 + number)

    previous = {number: signal.signal(number, exit_with_status) for number in ending_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def _reporting_mistakes() -> Iterator[None]:
    """Turn the errors that a user can remedy into click's one-line messages. Others keep their traceback."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DamagedCheckpoint):
            from jaxmp.checkpoint.runs import name_a_whole_checkpoint

            name_a_whole_checkpoint(error)
        if os.environ.get("JAXMP_DEBUG") or isinstance(error, BrokenPipeError):
            raise
        if is_out_of_memory(error):
            lines = str(error).splitlines() or ["MemoryError"]
            raise click.ClickException(f"{OUT_OF_MEMORY} ({lines[0]})") from error
        if isinstance(error, JaxmpError | OSError):
            raise click.ClickException(str(error)) from error
        raise


@contextmanager
def _short_warnings() -> Iterator[None]:
    """Show our own warnings without the file and line that raised them."""
    show_as_usual = warnings.showwarning

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if issubclass(category, JaxmpWarning):
            with suppress(OSError):  # as Python's own does, when the terminal has gone
                click.echo(f"Warning: {message}", err=True)
        else:
            show_as_usual(message, category, filename, lineno, file, line)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
