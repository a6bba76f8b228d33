"""A model's shape without its weights: a preset, a config file, or the config of a checkpoint."""

import math
from collections.abc import Mapping
from pathlib import Path

from jaxmp.checkpoint.fetching import fetched
from jaxmp.checkpoint.manifest import MANIFEST
from jaxmp.checkpoint.runs import pick_checkpoint
from jaxmp.converters.files import TensorFile
from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names import find_dialect
from jaxmp.converters.peft import settings as peft
from jaxmp.converters.source import open_checkpoint
from jaxmp.converters.tokens import token_fields, tokenizer_settings
from jaxmp.data.files import read_json
from jaxmp.data.hub import Source, locate
from jaxmp.data.tokenizers.base import Tokenizer
from jaxmp.data.tokenizers.reading import FILES, as_tokenizer, has_tokenizer
from jaxmp.errors import JaxmpError, unknown
from jaxmp.models import CONFIGS, PRESETS
from jaxmp.models.config import Config
from jaxmp.paths import local_path
from jaxmp.stores.mirror import is_store_url

# These settings files leave out sizes that only the weights' shapes show.
_INCOMPLETE_SETTINGS = ("params.json", "model_config.json")
_VOCAB_MULTIPLE = 128
_MOST_SPARE_ROWS = 1024


def names_no_weights(source: Source) -> bool:
    """Whether `source` can only mean a shape: a preset that is no Hub model too, or a config file on its own."""
    if is_store_url(source):
        return False
    path = local_path(source)
    if not path.exists():
        return isinstance(source, str) and source in PRESETS and not _is_also_on_the_hub(source)
    if path.suffix != ".json" or path.name in (MANIFEST, peft.CONFIG, *_INCOMPLETE_SETTINGS):
        return False
    is_hub_file = path.name == "config.json" or path.name.endswith(".index.json")
    has_weights = any(path.parent.glob("*.safetensors")) or any(path.parent.glob("pytorch_model*.bin"))
    return not (is_hub_file and has_weights)


def open_config(source: Source, given: Mapping[str, object] | None = None) -> tuple[Config, Path | None]:
    """The config that `source` names, with the fields `given`, and the folder where its tokenizer may be."""
    given = dict(given or {})
    if isinstance(source, str) and source in PRESETS and not Path(source).exists():
        return PRESETS[source].replace(**given), None
    if is_store_url(source) and (mirror := fetched(source)).exists():
        source = mirror
    try:
        path = pick_checkpoint(locate(source, (*FILES, "config.json", MANIFEST, "tokenizer/*")))
    except FileNotFoundError as error:
        raise unknown("preset", source, PRESETS, f"It is no checkpoint either: {error}") from None
    folder = path if path.is_dir() else path.parent
    file = _config_file(path)
    if file is None or file.name in _INCOMPLETE_SETTINGS:
        whole = source if is_store_url(source) else path  # only the settings have been downloaded
        return open_checkpoint(whole, config=given, headers_only=True).config, folder
    return _read_config_file(file, given), folder


def fresh_model(
    source: Source, given: Mapping[str, object], tokenizer: object, family: str | None = None
) -> tuple[Config, Tokenizer | None]:
    """The config of a model to be trained from scratch, with its vocabulary and token ids fitted to the tokenizer."""
    config, folder = open_config(source, given)
    if tokenizer is None and folder is not None and (has_tokenizer(folder) or (folder / "tokenizer").is_dir()):
        tokenizer = folder
    loaded = as_tokenizer(tokenizer, config.architecture, **tokenizer_settings(config, given, family))
    if loaded is None:
        return config, None
    # A preset's vocabulary belongs to another tokenizer, unless it is about as large.
    oversized_preset = folder is None and config.vocab_size > len(loaded) + _MOST_SPARE_ROWS
    if "vocab_size" not in given and (len(loaded) > config.vocab_size or oversized_preset):
        config = config.replace(vocab_size=math.ceil(len(loaded) / _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE)
    if loaded.specials.stop:
        # Clear the config's ids, so that the tokenizer's take their place.
        names = [name for name in ("eos_token_id", "pad_token_id", "bos_token_id") if hasattr(config, name)]
        config = config.replace(**dict.fromkeys(names))
    return config.replace(**{**token_fields(loaded, config), **given}), loaded


def _is_also_on_the_hub(preset: str) -> bool:
    """Whether the Hub has a model with weights under this very name."""
    return preset.startswith(("gpt2", "t5-", "bert-")) and "v1.1" not in preset


def _config_file(path: Path) -> Path | None:
    for file in (path, path / MANIFEST, path / "config.json"):
        if file.suffix == ".json" and file.is_file():
            return file
    return None


def _read_config_file(file: Path, given: Mapping[str, object]) -> Config:
    """A config.json of transformers, a manifest, or a file of our own fields beside an "architecture"."""
    values = read_json(file)
    if "model_type" in values:
        shards = Shards("hf", file.parent, [TensorFile(file, {})], Settings(values, file), [], headers_only=True)
        return find_dialect(shards).make_config(shards, given)
    architecture = str(values.pop("architecture", None))
    if architecture not in CONFIGS:
        raise JaxmpError(
            f'{file} is no model config. It needs an "architecture", one of {", ".join(CONFIGS)}, beside that '
            "config's fields; or it can be a config.json of transformers."
        )
    return CONFIGS[architecture].from_dict({**values.get("config", values), **given})
