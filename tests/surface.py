"""What users' programs may rely on, a line a thing. After adding to it: `python -m tests.surface`."""

import dataclasses
import inspect
from pathlib import Path

import click

import jaxmp
from jaxmp.analysis.check import Checked
from jaxmp.analysis.collectives import Collective
from jaxmp.analysis.compare import Stage
from jaxmp.analysis.explain import Explanation, Placed
from jaxmp.analysis.options import Options
from jaxmp.analysis.plan_report import Choice, Plan, Remedy
from jaxmp.cli.convert import main as convert_command
from jaxmp.cli.main import main
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.decoding.generate import Generated
from jaxmp.models.base import Model
from jaxmp.models.config import Config
from jaxmp.tasks.base import Task
from jaxmp.tasks.forecast.output import Prediction
from jaxmp.training.step import TrainStep

PINNED = Path(__file__).with_name("surface.txt")
MODULES = jaxmp, jaxmp.nn, jaxmp.models, jaxmp.tasks
# Users get these from functions, and never build them.
RESULTS = Checked, Stage, Explanation, Placed, Plan, Choice, Remedy, Collective, Generated, Prediction
# Beside the constructor and the call. Other methods are the package's own.
METHODS = {
    jaxmp.AdamW: "build rate",
    jaxmp.Trainer: "fit evaluate",
    jaxmp.nn.Embedding: "attend",
    jaxmp.nn.Stack: "mixed",
    jaxmp.tasks.DPO: "loss",
    jaxmp.tasks.Forecast: "predict",
    Checked: "to_dict",
    Config: "build replace",
    Explanation: "to_dict",
    Model: "__call__",
    Plan: "to_dict",
    Prediction: "rows to_csv plot",
    Task: "train evaluate batches",
    Tokenizer: "encode decode encode_chat with_tokens token_to_id id_to_token __len__",
    TrainStep: "__call__ save restore lower",
}


def exported():
    return {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def signature(function):
    """Without annotations, whose spelling depends on the libraries' versions."""

    def plain(parameter):
        default = parameter.default
        shown = "..." if callable(default) and default is not parameter.empty else default
        return parameter.replace(annotation=parameter.empty, default=shown)

    parameters = [plain(p) for name, p in inspect.signature(function).parameters.items() if name != "self"]
    return str(inspect.Signature(parameters))


def python_lines():
    for name, value in exported().items():
        if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
            yield " ".join([name, *(base.__name__ for base in getattr(value, "__bases__", ()))])
        elif not inspect.isclass(value):
            yield name + signature(value)
        else:
            yield name + signature(value.__init__)
            if issubclass(value, Model):
                yield f"{name} takes {', '.join(value.keywords)}"
            elif "__call__" in vars(value):
                yield f"{name}.__call__{signature(value.__call__)}"
    for owner, names in METHODS.items():
        yield from (f"{owner.__name__}.{name}{signature(getattr(owner, name))}" for name in names.split())
    for result in (*RESULTS, Options):
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result) if field.name[0] != "_")
    yield from (f"{task.__name__} scores {', '.join(task.metrics)}" for task in jaxmp.tasks.TASKS.values())
    yield from (f"preset {name}" for name in jaxmp.models.PRESETS)


def command_lines():
    commands = {f"jaxmp {name}": command for name, command in main.commands.items()}
    for name, command in {**commands, "convert_torch_ckpt": convert_command}.items():
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            kind = parameter.type
            words = ["|".join(kind.choices) if isinstance(kind, click.Choice) else kind.name]
            words += ["required"] * parameter.required + ["repeated"] * parameter.multiple
            if isinstance(parameter.default, str | int | float | tuple) and parameter.default is not False:
                words.append(f"= {parameter.default}")
            yield " ".join([name, *spellings, *words])


def surface():
    return sorted({*python_lines(), *command_lines()})


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
