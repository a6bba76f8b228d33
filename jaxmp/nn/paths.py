"""Paths in a model. They name attributes, with * for the layers of a `Stack`: "layers.*.attention.query.lora"."""

import re
from collections.abc import Iterator

from flax import nnx

from jaxmp.nn.stack import Stack

_EVERY_LAYER = "*"


def places(model: object) -> Iterator[tuple[str, nnx.Module | nnx.Variable]]:
    """Each module and variable of `model`, with its path.

    A path comes once for each group of a mixed `Stack` that has it, so a dict of the pairs would lose some.
    """
    nodes = dict(nnx.iter_graph(model))
    for keys, node in nodes.items():
        if not isinstance(node, nnx.Module | nnx.Variable):
            continue
        names = []
        for depth, key in enumerate(keys):
            parent = nodes.get(keys[:depth])
            names.append(_EVERY_LAYER if isinstance(parent, Stack) else str(key))
        yield ".".join(names), node


def is_in_stack(path: str) -> bool:
    return _EVERY_LAYER in path.split(".")


def general_path(path: str) -> str:
    """The path in the model of a checkpoint's tensor: "params.layers.3.mlp" is "layers.*.mlp"."""
    return re.sub(r"(?<=\.)\d+(?=\.)", _EVERY_LAYER, path).partition(".")[2]
