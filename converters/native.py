"""Opening a checkpoint in jaxmp's own format."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from jaxmp.checkpoint.format import read_tokenizer
from jaxmp.checkpoint.manifest import MANIFEST
from jaxmp.checkpoint.quantized import with_floats
from jaxmp.checkpoint.reader import read_tensors
from jaxmp.checkpoint.weights import check_tensors, slots
from jaxmp.converters.checkpoint import Checkpoint
from jaxmp.converters.resolving import Overrides
from jaxmp.converters.skeleton import skeleton_of
from jaxmp.converters.tokens import tokenizer_settings, with_tokenizer
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.errors import JaxmpError, unknown
from jaxmp.models import CONFIGS
from jaxmp.models.config import Config
from jaxmp.quantization import check_kind
from jaxmp.types import Json


def open_native(
    folder: Path, manifest: Mapping[str, Json], overrides: Overrides, base: Checkpoint | None = None
) -> Checkpoint:
    """The checkpoint in `folder`. If that holds only an adapter, `base` supplies the other weights."""
    config = _read_config(folder, manifest, overrides)
    config, tokenizer = _choose_tokenizer(folder, config, overrides)
    tensors = {path: tensor for path, tensor in read_tensors(folder).items() if not path.startswith("optimizer.")}
    quantize = check_kind(manifest.get("quantize"))
    stored = {} if base is None else base.quantized
    if quantize is not None:
        tensors, stored = with_floats(tensors, stored)
    found = Checkpoint(
        folder,
        "jaxmp",
        config,
        tensors,
        tokenizer,
        tag=manifest.get("tag"),
        adapted={key: manifest[key] for key in ("adapters", "trained") if key in manifest},
        skeleton=skeleton_of(config, None if base is None else base.skeleton),
        generation=manifest.get("generation_config", {}),
        converted_from=manifest.get("converted_from"),
        quantize=quantize,
        quantized=stored if quantize else {},
    )
    shapes = found.shapes()
    if base is not None:
        # A forecaster keeps only its backbone's first layers.
        wanted = {path for slot in slots(shapes) for path in slot.paths}
        frozen = {path: tensor for path, tensor in base.params.items() if path in wanted}
        found = dataclasses.replace(found, tensors=frozen | tensors, own_paths=frozenset(tensors))
    check_tensors(shapes, found.tensors, folder)
    return found


def _read_config(folder: Path, manifest: Mapping[str, Json], overrides: Overrides) -> Config:
    if "architecture" not in manifest:
        raise JaxmpError(
            f"{folder} holds a model of your own, and a checkpoint names no code. Open it with "
            "jaxmp.restore(build, folder), where build(rngs) makes that model."
        )
    architecture = str(manifest["architecture"])
    if architecture not in CONFIGS:
        raise unknown("architecture", architecture, CONFIGS, f"{folder} may need a newer jaxmp.")
    stored = manifest.get("config")
    if not isinstance(stored, dict):
        raise JaxmpError(f"{folder / MANIFEST} has no config. Copy or convert the checkpoint again.")
    return CONFIGS[architecture].from_dict({**stored, **overrides.fields})


def _choose_tokenizer(folder: Path, config: Config, overrides: Overrides) -> tuple[Config, Tokenizer | None]:
    """The stored config has the last word, unless it has no token ids or the tokenizer is to be read afresh."""
    stored = read_tokenizer(folder)
    family = overrides.tokenizer_family
    changes_settings = any(name in overrides.fields for name in tokenizer_settings(config, {}, None))
    if overrides.tokenizer is not None:
        return with_tokenizer(config, overrides.fields, overrides.tokenizer, family)
    if stored is not None and (family is not None or changes_settings):
        return with_tokenizer(config, overrides.fields, folder, family)
    if not config.eos_token_id:
        return with_tokenizer(config, overrides.fields, stored, family)
    return config, stored
