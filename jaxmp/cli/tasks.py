"""The tasks on the command line. Their flags are made from each task's dataclass of options."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from jaxmp.cli.flags import Callback, Decorator, given_flags
from jaxmp.cli.glm_flags import GLM_TASKS
from jaxmp.errors import JaxmpError
from jaxmp.tasks import CLASS_NAMES, options_class, task_class

if TYPE_CHECKING:
    from jaxmp.tasks.base import Task

TASK_NAMES = tuple(CLASS_NAMES)
# A run has imported these weights, so a model that it trained does not need the file again.
_NOT_INHERITED = ("time_llm_weights",)


class TaskName(click.Choice):
    """One of our tasks, or one of GLM's."""

    def __init__(self) -> None:
        super().__init__(TASK_NAMES)

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return value.lower() if value.lower() in GLM_TASKS else super().convert(value, param, ctx)


def _option_names(task: str) -> list[str]:
    return [field.name for field in dataclasses.fields(options_class(task))]


def _flags_of(*tasks: str) -> Decorator:
    """Add the flags of these tasks to a command, which gets each as an argument: None if it was not given."""
    not_given = {name: None for task in tasks for name in _option_names(task)}

    def decorate(command: Callback) -> Callback:
        @functools.wraps(command)
        def with_each_flag(given: dict[str, object], **arguments: object) -> None:
            command(**arguments, **(not_given | given))

        return given_flags("given", *map(options_class, tasks))(with_each_flag)

    return decorate


task_options = _flags_of(*TASK_NAMES)


def make_task(name: str, given: Mapping[str, object], stored: Mapping[str, object] | None = None) -> "Task":
    """The task with the options `given`, and otherwise those `stored` by the run that trained the model."""
    own = _option_names(name)
    options = {key: value for key, value in (stored or {}).items() if key in own and key not in _NOT_INHERITED}
    for key, value in given.items():
        if value in (None, ()):
            continue
        if key in own:
            options[key] = value
        elif owners := [task for task in TASK_NAMES if key in _option_names(task)]:
            remedy = "Leave it out"
            if key == "seq_length" and "source_length" in own:
                remedy = "Use --source-length and --target-length"
            flag = "--" + key.replace("_", "-")
            raise JaxmpError(f"{flag} is an option of --task {' or '.join(owners)}, not of {name}. {remedy}.")
    return task_class(name)(**options)
