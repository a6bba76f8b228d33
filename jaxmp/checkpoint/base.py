"""The base of an adapter-only checkpoint: which weights may be left out, and how to recognise them on loading."""

import weakref
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jaxmp.checkpoint.checksums import RunningChecksum
from jaxmp.checkpoint.contents import holds_whole_model
from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.identity import Identity, identity_of, is_same, watched
from jaxmp.checkpoint.inputs import check_apart_from_model
from jaxmp.checkpoint.runs import pin
from jaxmp.checkpoint.signature import Signature, first_difference, signature_of
from jaxmp.checkpoint.weights import Slot, read_layer, slots, tensors_of
from jaxmp.errors import JaxmpError, warn
from jaxmp.nn.params import is_frozen
from jaxmp.nn.paths import general_path, places
from jaxmp.nn.provenance import provenance_of, sources_of
from jaxmp.nn.quantized import quantization_of
from jaxmp.sharding.hosts import Hosts
from jaxmp.stores.mirror import is_mirror, is_store_url
from jaxmp.tensor import Tensor
from jaxmp.types import Json

_Checksums = dict[str, str]  # of one tensor, by dtype


def without_base(model: nnx.Module, hosts: Hosts) -> tuple[nnx.State, dict[str, Json]]:
    """The state to save, and the manifest's "base" entry, which describes the frozen weights that are left out.

    A frozen weight that the model's source lacks, or holds with other values, is saved too.
    """
    frozen = {path for path, _ in _frozen_weights(model)}
    if not frozen:
        raise JaxmpError("adapter_only needs a model with adapters. Call jaxmp.add_lora, or save the whole model.")
    tensors = {path: tensor for path, tensor in tensors_of(model).items() if general_path(path) in frozen}
    signature = signature_of(tensors)
    identities = _identities(model, tensors)
    origin = provenance_of(model).origin

    saved = set()  # by general path, since a stacked weight is saved for all of its layers or for none
    checksums: dict[str, _Checksums]
    if origin:
        checksums = hosts.on_first(lambda: _checksums_in_source(model, tensors, signature))
        for path in tensors:
            is_unchanged = identities[path]["checksums"].items() <= checksums.get(path, {}).items()
            if not is_unchanged:
                saved.add(general_path(path))
    elif sources_of(model):
        checksums = {path: identities[path]["checksums"] for path in tensors}
    else:
        # Weights that came from no file were drawn at random, and another machine may round them differently.
        checksums = {path: {} for path in tensors}

    state = state_with(model, saved)
    if saved == frozen:
        return state, {}
    left_out = [path for path in tensors if general_path(path) not in saved]
    base = {
        **origin,
        "signature": {path: sample for path, sample in signature.items() if general_path(path) not in saved},
        "tensors": {path: {**identities[path], "checksums": checksums[path]} for path in left_out},
    }
    return state, {"base": base}


def _checksums_in_source(
    model: nnx.Module, tensors: Mapping[str, Tensor], signature: Signature
) -> dict[str, _Checksums]:
    """For those of the model's `tensors` that its source still holds. The source is then pinned, if it is a run's."""
    provenance = provenance_of(model)
    source = provenance.base_tensors
    present = [path for path, tensor in tensors.items() if path in source and source[path].shape == tensor.shape]
    try:
        found = {path: _source_checksums(model, path, tensors[path].dtype) for path in present}
        # Checksums are cached, and the source may have been removed or replaced since they were taken.
        for path in signature.keys() & found.keys():
            if first_difference({path: signature[path]}, source):
                del found[path]
    except (OSError, JaxmpError):
        return {}
    with suppress(OSError):
        name = provenance.origin["source"]
        pin(fetched(name) if is_store_url(name) else Path(name))
    return found


def state_with(model: nnx.Module, kept: Container[str]) -> nnx.State:
    """The model's state, without those frozen weights whose general paths are not among `kept`."""
    left_out = {id(weight) for path, weight in _frozen_weights(model) if path not in kept}
    graph_paths = {path for path, node in nnx.iter_graph(model) if id(node) in left_out}
    return nnx.state(model, lambda path, _: path not in graph_paths)


def _frozen_weights(model: nnx.Module) -> list[tuple[str, object]]:
    """Each frozen weight after its general path, in which * stands for a layer's number."""
    return [(general_path(f"params.{path}"), node) for path, node in places(model) if is_frozen(node)]


def check_spares_base(model: nnx.Module, folder: Path) -> None:
    """An adapter is of no use without its base, so saving it may never replace that."""
    sources = sources_of(model)
    if sources:
        check_apart_from_model(folder, sources.base, "the adapter's base")
    elif holds_whole_model(fetched(folder) if is_mirror(folder) else folder):
        raise JaxmpError(
            f"{folder} holds a whole model, which may be this adapter's base. Choose another folder for the adapter."
        )


def check_model_is_base(manifest: Mapping[str, Json], model: nnx.Module, folder: Path) -> None:
    """Raise unless the frozen weights of `model` are those that the adapter in `folder` was trained on."""
    if manifest.get("quantize") != quantization_of(model):
        raise JaxmpError(
            f"The adapter in {folder} was trained with quantize={manifest.get('quantize')!r}, but this model has "
            f"quantize={quantization_of(model)!r}. Load it as the training did."
        )
    known = manifest["base"].get("tensors", {})
    path = first_difference(manifest["base"].get("signature", {}), tensors_of(model))
    if path is None:
        found = _identities(model, known)
        different = [path for path in known if path not in found or not is_same(known[path], found[path])]
        path = different[0] if different else None
    if path is not None:
        problem = _other_weights(folder, "this model", path)
        raise JaxmpError(f"{problem} Load the model that the training started from.")


def as_base(
    manifest: Mapping[str, Json], tensors: Mapping[str, Tensor], folder: Path, base: object, remedy: str | None
) -> dict[str, Tensor]:
    """`tensors`, checked to be those that the adapter in `folder` was trained on.

    A difference is an error with the `remedy`. Without one, the user has chosen the base, and gets one warning.
    """
    warned = False

    def complain(path: str) -> None:
        nonlocal warned
        if remedy is not None:
            raise JaxmpError(f"{_other_weights(folder, base, path)} {remedy}")
        if not warned:
            warned = True
            warn(_other_weights(folder, base, path))

    path = first_difference(manifest["base"].get("signature", {}), tensors)
    if path is not None:
        complain(path)
    return watched(tensors, manifest["base"].get("tensors", {}), complain)


def _other_weights(folder: Path, base: object, path: str) -> str:
    return f"The adapter in {folder} was trained on other weights than those of {base}: {path} differs."


def _identities(model: nnx.Module, wanted: Container[str]) -> dict[str, Identity]:
    """Those of the model's tensors at the `wanted` paths. With several processes, all of them must call it."""
    found: dict[str, Identity] = {}
    for slot in slots(model):
        if slot.value.size and any(path in wanted for path in slot.paths):
            found.update(zip(slot.paths, _layer_identities(model, slot), strict=True))
    return found


def _layer_identities(model: nnx.Module, slot: Slot) -> list[Identity]:
    """They are cached for as long as the model holds the same array."""
    cache = provenance_of(model).identities
    key = slot.paths[0]
    if key in cache:
        cached_array, identities = cache[key]
        if cached_array() is slot.value:
            return identities
    identities = [identity_of(Tensor.of(read_layer(slot, layer))) for layer in range(len(slot.paths))]
    if isinstance(slot.value, jax.Array):  # unlike a NumPy array, it cannot change
        cache[key] = (weakref.ref(slot.value), identities)
    return identities


def _source_checksums(model: nnx.Module, path: str, dtype: np.dtype) -> _Checksums:
    """Those of the source's tensor as it is stored, and as a model holds it in `dtype`."""
    provenance = provenance_of(model)
    tensor = provenance.base_tensors[path]
    known = provenance.base_checksums.get(path, {})
    if not known and tensor.checksum:
        known = {tensor.dtype.name: tensor.checksum}
    if dtype.name not in known:
        checksums = {wanted: RunningChecksum() for wanted in (tensor.dtype, dtype)}
        for slab in tensor.slabs():
            values = slab.read()
            for wanted, checksum in checksums.items():
                with np.errstate(over="ignore"):
                    checksum.add(values.astype(wanted, copy=False))
        known |= {wanted.name: checksum.result() for wanted, checksum in checksums.items()}
        provenance.base_checksums[path] = known
    return dict(sorted(known.items()))
