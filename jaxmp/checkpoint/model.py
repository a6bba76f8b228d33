"""`save` and `restore`, for any NNX module."""

import os
from collections.abc import Callable, Mapping
from functools import partial

from flax import nnx
from jax.typing import DTypeLike

from jaxmp.checkpoint.arrays import tensors_from
from jaxmp.checkpoint.base import as_base, check_spares_base, without_base
from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.format import read_tokenizer, write_checkpoint
from jaxmp.checkpoint.manifest import read_manifest
from jaxmp.checkpoint.quantized import as_quantized_base, fill_quantized, with_floats
from jaxmp.checkpoint.reader import read_tensors
from jaxmp.checkpoint.runs import pick_checkpoint
from jaxmp.checkpoint.shares import shares_of
from jaxmp.checkpoint.weights import fill
from jaxmp.data.tokenizers.reading import as_tokenizer
from jaxmp.errors import JaxmpError
from jaxmp.nn.adapters import Kinds, describe_adapters, with_adapters
from jaxmp.nn.building import blueprint
from jaxmp.nn.provenance import Sources, provenance_of
from jaxmp.nn.quantized import quantization_of
from jaxmp.nn.setup import Setup, placement_of
from jaxmp.quantization import check_kind
from jaxmp.sharding.hosts import Hosts
from jaxmp.stores.mirror import place
from jaxmp.tensor import Tensor
from jaxmp.types import Json, PyTree


def save(
    model: nnx.Module,
    folder: str | os.PathLike[str],
    tokenizer: object = None,
    overwrite: bool = False,
    *,
    adapter_only: bool = False,
) -> None:
    """Write `model` to `folder`, which appears whole or not at all, and opens on any mesh.

    `tokenizer` is one from `load_tokenizer` or transformers, or a path; it defaults to the one that the model
    was loaded with. `overwrite` replaces an earlier checkpoint, and keeps other files in its folder.
    `adapter_only` leaves out the frozen weights of a model with adapters, and notes where they came from. With
    several processes, all of them must call it.
    """
    if not isinstance(model, nnx.Module):
        raise JaxmpError(f"save takes an nnx.Module and then a folder, not {type(model).__name__} first.")
    write = prepare_save(model, folder, tokenizer=tokenizer, overwrite=overwrite, adapter_only=adapter_only)
    write()


def prepare_save(
    model: nnx.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: object = None,
    overwrite: bool = False,
    adapter_only: bool = False,
    optimizer_state: PyTree = None,
    facts: Mapping[str, object] | None = None,
    copy: bool = False,
    wait: bool = True,
) -> Callable[[], None]:
    """A function that writes the checkpoint, with `facts` as further entries of its manifest.

    With `copy`, the arrays are copied to the host now, and any thread may call the function while training goes on.
    Without `wait`, the copies overlap the writing, and no step may run until the function has returned.
    """
    hosts = Hosts(placement_of(model).mesh)
    path = place(folder)
    description = {**describe_model(model), **describe_adapters(model), **(facts or {})}
    if kind := quantization_of(model):
        description["quantize"] = kind
    if generation := provenance_of(model).generation:
        description["generation_config"] = generation
    if adapter_only:
        state, base = without_base(model, hosts)
        if base and overwrite:
            hosts.on_first(lambda: check_spares_base(model, path))
        description.update(base)
    else:
        state = nnx.state(model)

    shares = shares_of(state, hosts, copy=copy, wait=wait)
    if not shares:
        raise JaxmpError(f"{type(model).__name__} has no arrays to save. Keep its weights in nnx.Param.")
    shares.update(shares_of(optimizer_state, hosts, "optimizer", copy=copy, wait=wait))
    if tokenizer is None:
        tokenizer = getattr(model, "tokenizer", None)
    saved_tokenizer = as_tokenizer(tokenizer, description.get("architecture"))
    return partial(write_checkpoint, path, shares, description, saved_tokenizer, overwrite, hosts, only_copy=True)


def describe_model(model: nnx.Module) -> dict[str, Json]:
    """A shipped model's architecture and config. A user's own model has none."""
    return model.describe() if hasattr(model, "describe") else {}


def restore_model[M: nnx.Module](
    build: Callable[[nnx.Rngs], M],
    folder: str | os.PathLike[str] | Mapping[str, object],
    adapter: str | os.PathLike[str] | None,
    setup: Setup,
    param_dtype: DTypeLike,
    kinds: Kinds,
) -> M:
    """The work of `jaxmp.restore`. The checkpoint may hold adapters of the given `kinds`."""
    if isinstance(folder, Mapping):
        if adapter is not None:
            raise JaxmpError("An adapter goes on a checkpoint. Restore the arrays and save them first.")
        empty = blueprint(build, setup, param_dtype)
        return fill(empty, tensors_from(folder, empty), "the dict")

    path = pick_checkpoint(fetched(folder))
    manifest = read_manifest(path)
    tensors = read_tensors(path)
    if "base" in manifest:
        raise JaxmpError(f"{path} holds only an adapter. Call jaxmp.restore(build, base_folder, adapter=...).")
    stored: dict[str, Tensor] = {}
    if "quantize" in manifest:
        tensors, stored = with_floats(tensors, {})
    sources = Sources(base=(path,))
    if adapter is not None:
        adapter_path = pick_checkpoint(fetched(adapter))
        manifest = read_manifest(adapter_path)
        if "base" not in manifest:
            raise JaxmpError(f"{adapter_path} is a whole model, not an adapter. Restore it by itself.")
        check = partial(as_base, manifest, folder=adapter_path, base=path, remedy=None)
        tensors, stored = as_quantized_base(manifest, tensors, partial(blueprint, build, setup), check)
        own = read_tensors(adapter_path)
        if "quantize" in manifest:
            own, stored = with_floats(own, stored)
        tensors |= own
        sources = Sources(base=(path,), others=(adapter_path,))

    empty = blueprint(with_adapters(build, manifest, kinds), setup, param_dtype)
    model = fill_quantized(empty, check_kind(manifest.get("quantize")), tensors, stored, path)
    if hasattr(model, "tokenizer") and model.tokenizer is None:
        model.tokenizer = read_tokenizer(path)
    provenance_of(model).sources = sources
    return model
