"""`load`, `restore` and `load_tokenizer`: where a source becomes a concrete model."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxmp.checkpoint.format import verify_tokenizer
from jaxmp.checkpoint.manifest import is_checkpoint
from jaxmp.checkpoint.model import restore_model
from jaxmp.checkpoint.quantized import fill_quantized, forms_of, quantized
from jaxmp.checkpoint.runs import naming_a_whole_checkpoint
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.layouts import tokenizer_home
from jaxmp.converters.resolving import resolve_source
from jaxmp.converters.source import open_resolved
from jaxmp.data.hub import Source
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.reading import open_tokenizer, with_chat_template
from jaxmp.dtypes import float_dtype
from jaxmp.models.adapters import ADAPTER_KINDS
from jaxmp.nn.provenance import provenance_of
from jaxmp.nn.setup import Setup, make_setup
from jaxmp.quantization import NOT_QUANTIZED, check_kind
from jaxmp.sharding.compilation_cache import enable_compilation_cache
from jaxmp.sharding.rules import RuleChanges


@naming_a_whole_checkpoint()
def load(
    source: Source,
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike = "float32",
    fsdp: bool = False,
    remat: bool | str = False,
    sequence_parallel: bool = False,
    attention: str = "auto",
    rules: RuleChanges = None,
    config: Mapping[str, object] | None = None,
    tokenizer: object = None,
    tag: str | None = None,
    adapter: Source | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    quantize: str | None = None,
) -> Any:
    """The model in a jaxmp checkpoint, a PyTorch checkpoint or a Hub repository, on `mesh`, in eval mode.

    `config` supplies or overrides fields, as in `{"num_heads": 8}`. `tokenizer`, an object or a path, replaces
    the checkpoint's own as `model.tokenizer`. `tag` chooses among the saves of a run. `adapter`, ours or
    PEFT's, goes on top; as the source, an adapter finds its own base. `revision` is a branch, tag or commit of a Hub
    repository, and `subfolder` a folder inside the source. `quantize`, "int8" or "nf4", stores the blocks' matrices in
    that form. What was saved from a quantised model is quantised again, unless it is "none". The other options are
    `init`'s.
    """
    enable_compilation_cache()
    setup = make_setup(
        mesh, dtype=dtype, fsdp=fsdp, remat=remat, sequence_parallel=sequence_parallel, attention=attention, rules=rules
    )
    stored = float_dtype(param_dtype, "param_dtype")
    check_kind(quantize)
    resolved = resolve_source(
        source, config=config, tokenizer=tokenizer, tag=tag, adapter=adapter, revision=revision, subfolder=subfolder
    )
    return build_model(open_resolved(resolved), setup, stored, quantize)


def build_model(found: Checkpoint, setup: Setup, stored: np.dtype, quantize: str | None = None) -> Any:
    """The model of an opened checkpoint, with its weights streamed into their shards as `stored`."""
    for notice in found.notices:
        logging.getLogger("jaxmp").warning(notice)
    # Only float16 can overflow, which the cast on the host detects.
    tensors = found.astype(stored).tensors if stored.name == "float16" else found.tensors
    kind = None if quantize == NOT_QUANTIZED else quantize or found.quantize
    blueprint = found.blueprint(setup, stored)
    forms = {} if kind is None else forms_of(blueprint, kind)
    ready = quantized(found.tensors, forms) | (found.quantized if kind == found.quantize else {})
    model: Any = fill_quantized(blueprint, kind, tensors, ready, found.folder)
    model.tokenizer = found.tokenizer
    provenance = provenance_of(model)
    provenance.sources = found.sources
    provenance.origin = found.origin
    provenance.generation = found.generation
    provenance.base_tensors = found.base_tensors | quantized(found.base_tensors, forms)
    return model


@naming_a_whole_checkpoint()
def restore[M: nnx.Module](
    build: Callable[[nnx.Rngs], M],
    folder: str | os.PathLike[str] | Mapping[str, object],
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    param_dtype: DTypeLike = "float32",
    fsdp: bool = False,
    remat: bool | str = False,
    sequence_parallel: bool = False,
    attention: str = "auto",
    rules: RuleChanges = None,
    adapter: str | os.PathLike[str] | None = None,
) -> M:
    """The model `build(rngs)`, with the arrays that `save` wrote to `folder`, or a `Trainer` to its run.

    In place of a folder, it takes a dict of arrays by their paths in the model, such as "layers.0.mlp.up.weight".
    `adapter` is an adapter-only checkpoint to put on top. The other options are `init`'s.
    """
    enable_compilation_cache()
    setup = make_setup(
        mesh, dtype=dtype, fsdp=fsdp, remat=remat, sequence_parallel=sequence_parallel, attention=attention, rules=rules
    )
    return restore_model(build, folder, adapter, setup, param_dtype, ADAPTER_KINDS)


@naming_a_whole_checkpoint()
def load_tokenizer(
    source: Source,
    *,
    family: str | None = None,
    task_mask: bool | None = None,
    fix_command_token: bool | None = None,
    chat_template: Source | None = None,
) -> Tokenizer:
    """The tokenizer of a checkpoint or a Hub repository, or the one in a vocabulary file.

    `family` decides the special tokens where the files do not show it, as "glm" for GPT-2's files under a GLM,
    or "chatglm3". `task_mask` and `fix_command_token` are GLM's flags of those names. `chat_template` is a file of
    Jinja text, to use in place of the tokenizer's own template.
    """
    home, architecture = tokenizer_home(source)
    if isinstance(home, Path) and is_checkpoint(home):
        verify_tokenizer(home)
    opened = open_tokenizer(home, architecture, family=family, task_mask=task_mask, fix_command_token=fix_command_token)
    return opened if chat_template is None else with_chat_template(opened, chat_template)
