"""What the commands print."""

import json
import sys
from collections.abc import Mapping
from typing import Protocol

import click


class Report(Protocol):
    """What `check`, `plan`, `explain` and `selftest` return. `str` gives its text."""

    def to_dict(self) -> Mapping[str, object]: ...


def is_first_process() -> bool:
    import jax

    return jax.process_index() == 0


def tell(text: str) -> None:
    """Print a remark on standard error, once for all processes."""
    if is_first_process():
        click.echo(text, err=True)


def status(text: str) -> None:
    """Tell someone who is watching why nothing seems to happen."""
    if sys.stderr.isatty():
        tell(text)


def report(result: Mapping[str, object], as_json: bool) -> None:
    """Print a job's result, once for all processes."""
    from jaxmp.training.logs import finite

    if not is_first_process():
        return
    if as_json:
        print_json(finite(dict(result)))
        return
    width = max(len(name) for name in result) + 2
    for name, value in result.items():
        if value is not None:
            text = f"{value:.6g}" if isinstance(value, float) else str(value)
            click.echo(f"{name}:".ljust(width) + text)


def show(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report.to_dict())
    else:
        click.echo(report)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, ensure_ascii=False))
