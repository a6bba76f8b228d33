"""The jobs of `jaxmp train` and `jaxmp eval`. Each has `train(model, data, ...)` and `evaluate(model, data, ...)`.

A task is a package here, and a line in `CLASS_NAMES`. For a task Name, its `options.py` holds the dataclass
NameOptions, whose fields are its flags, and its `task.py` holds the class Name. The classes are imported on first use,
so that the command line can read the options without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxmp.tasks.base import Task as Task
    from jaxmp.tasks.classify.task import Classify
    from jaxmp.tasks.dpo.task import DPO
    from jaxmp.tasks.forecast.task import Forecast
    from jaxmp.tasks.infill.task import Infill
    from jaxmp.tasks.lm.task import LM
    from jaxmp.tasks.seq2seq.task import Seq2Seq
    from jaxmp.tasks.span.task import Span

    TASKS: dict[str, type[Task]]

__all__ = ["DPO", "LM", "Classify", "Forecast", "Infill", "Seq2Seq", "Span"]

# The package of each task, which is also its name after --task, and the name of its class.
CLASS_NAMES = {
    "lm": "LM",
    "seq2seq": "Seq2Seq",
    "classify": "Classify",
    "infill": "Infill",
    "span": "Span",
    "forecast": "Forecast",
    "dpo": "DPO",
}


def task_class(name: str) -> "type[Task]":
    return getattr(import_module(f"jaxmp.tasks.{name}.task"), CLASS_NAMES[name])


def options_class(name: str) -> type:
    return getattr(import_module(f"jaxmp.tasks.{name}.options"), f"{CLASS_NAMES[name]}Options")


def __getattr__(attribute: str) -> object:
    if attribute == "Task":
        return import_module("jaxmp.tasks.base").Task
    if attribute == "TASKS":
        return {name: task_class(name) for name in CLASS_NAMES}
    for name, class_name in CLASS_NAMES.items():
        if attribute == class_name:
            return task_class(name)
    raise AttributeError(f"module 'jaxmp.tasks' has no attribute {attribute!r}")


def __dir__() -> list[str]:
    return list(__all__)
