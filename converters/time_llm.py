"""The trained layers in a checkpoint of Time-LLM's own code."""

import math
import re
from pathlib import Path

from flax import nnx

from jaxmp.checkpoint.weights import fill_tree, slots
from jaxmp.converters.layouts.hub import read_weights
from jaxmp.errors import JaxmpError, some
from jaxmp.nn.setup import placement_of
from jaxmp.sharding.storage import storage_of

# From our modules to theirs.
_MODULES = {
    "patch": "patch_embedding.value_embedding.tokenConv",
    "mapping": "mapping_layer",
    "query": "reprogramming_layer.query_projection",
    "key": "reprogramming_layer.key_projection",
    "value": "reprogramming_layer.value_projection",
    "output": "reprogramming_layer.out_projection",
    "head": "output_projection.linear",
}
_BACKBONE = r"llm_model\.|word_embeddings$"


def import_forecaster(forecaster: nnx.Module, path: Path) -> None:
    """Fill `forecaster` from the file. It stores no settings, so they must have been given as in its training."""
    unused = {name.removeprefix("module."): tensor for name, tensor in read_weights(path).tensors.items()}
    state = nnx.state(forecaster, nnx.Param)
    tensors = {}
    for slot in slots(state):
        _, module, kind = slot.paths[0].split(".")
        name = f"{_MODULES[module]}.{kind}"
        if name not in unused:
            raise JaxmpError(f"{path} lacks {name}, so it is not a Time-LLM checkpoint.")
        found = unused.pop(name)
        shape = slot.stored.shape
        rows = (shape[0], math.prod(shape[:2]))  # their heads and channels are one dimension
        if math.prod(found.shape) != math.prod(shape) or found.shape[0] not in rows:
            raise JaxmpError(
                f"{name} in {path} has the shape {found.shape}, but these options give {shape}. Give the backbone, "
                "--seq-len, --pred-len, --patch-len, --stride, --d-model, --d-ff and --n-heads of its training."
            )
        tensors[slot.paths[0]] = found.reshape(shape)
    if extra := [name for name in unused if not re.match(_BACKBONE, name)]:
        raise JaxmpError(f"{path} holds {some(extra)}, which Time-LLM has no place for.")
    nnx.update(forecaster, fill_tree(state, storage_of(state, placement_of(forecaster)), tensors))
