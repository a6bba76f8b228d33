"""What a dialect declares: a table of names, and how its settings and a config translate."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Layout, Shards
from jaxmp.converters.names.harmless import HARMLESS_KEYS
from jaxmp.converters.names.table import Table
from jaxmp.errors import JaxmpError, unknown
from jaxmp.models import PRESETS
from jaxmp.models.config import Config

# The fields of a config, or the keys of a settings file, by name.
Values = dict[str, object]

# From transformers' names to ours. Exports use the first table's.
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu", "silu": "silu"}
_ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}


class Dialect[C: Config]:
    """One framework's way of storing the models of `config_type`. The defaults suit a Hugging Face folder."""

    title: ClassVar[str]  # for messages
    config_type: type[C]
    layout: ClassVar[Layout] = "hf"
    target: ClassVar[str | None] = "hf"  # the value of --to that writes it, or None if it is only read
    model_types: ClassVar[tuple[str, ...]] = ()  # the values of `model_type` that it reads. It writes the first.
    names: ClassVar[Table]
    # From our field to their key and its default, or to their key alone if it must be there.
    fields: ClassVar[Mapping[str, str | tuple[str, object]]] = {}
    # A pattern for the tensors that are not weights: the original code computes them afresh.
    buffers: ClassVar[str] = r"\.inv_freq$"
    # The keys of config.json that change no result, beside `HARMLESS_KEYS`. Any other that is not read gets a warning.
    harmless: ClassVar[tuple[str, ...]] = ()
    transposes_experts: ClassVar[bool] = False  # whether fused experts are [experts, in, out]
    # The parts that files may hold and we do not run: from each one's description to a pattern for its names.
    other_parts: ClassVar[Mapping[str, str]] = {}
    peft_task: ClassVar[str | None] = "CAUSAL_LM"  # the `task_type` of its PEFT adapters

    def matches(self, shards: Shards) -> bool:
        """Whether it reads these files, which are in its layout."""
        return shards.settings.values.get("model_type") in self.model_types

    def rename(self, name: str) -> str:
        """The table's spelling of a name that files spell in several ways."""
        return name

    def export_name(self, name: str) -> str:
        """An export's spelling of one of the table's names."""
        return name

    def left_out(self, settings: Settings) -> Mapping[str, str]:
        """`other_parts`, and any whose names depend on the settings."""
        return self.other_parts

    def table(self, config: C, shards: Shards | None = None) -> Table:
        """The names for this model, in `shards` or else in an export."""
        return self.names

    def make_config(self, shards: Shards, overrides: Mapping[str, object]) -> C:
        """The config that the files describe, with the user's `overrides`."""
        given = self.config_type.check_fields(overrides)
        values = self.read_config(shards, given)
        if self.layout == "hf":
            shards.settings.expect(pruned_heads={}, add_cross_attention=False, tie_encoder_decoder=False)
            shards.settings.warn_of_unknown({*HARMLESS_KEYS, *self.harmless, *map(self._key, self.fields)})
        return self.config_type.from_dict(values | given)

    def read_config(self, shards: Shards, given: Values) -> Values:
        """The config's fields. `given` holds the user's, which will override them."""
        values: Values = {}
        for field in self.fields:
            if field not in given:
                values |= self._read_field(shards.settings, field)
        if self.layout == "hf":
            values |= _read_token_ids(shards.settings)
        return values

    def write_config(self, config: C, split: int) -> Values:
        """The contents of the settings file, for `split` shards. Raises if the framework cannot run this model."""
        values: Values = {}
        for field in self.fields:
            value = getattr(config, field)
            values[self._key(field)] = write_activation(value) if field == "activation" else value
        if self.layout == "hf":
            values["model_type"] = self.model_types[0]
            values |= _write_token_ids(config)
        return values

    def split_axis(self, config: C, name: str, usual: int | None) -> int | None:
        """The axis along which an export cuts `name`, or None if each shard holds a copy."""
        return usual

    def write_buffers(self, config: C) -> dict[str, np.ndarray]:
        """The buffers that the framework's loader expects to find."""
        return {}

    def export_notices(self, config: C) -> list[str]:
        return []

    def require(self, config: C, **fixed: object) -> None:
        """Refuse to export a model whose fields differ from what the framework fixes."""
        for name, value in fixed.items():
            if getattr(config, name) != value:
                raise JaxmpError(
                    f"{self.title} cannot hold this model: it always has {name}={value!r}, but the model has "
                    f"{getattr(config, name)!r}. Choose another value of --to."
                )

    def released(self, values: Values, *fields: str) -> tuple[str, C] | None:
        """The name and config of a preset that agrees with `values` on `fields`."""
        for name, config in PRESETS.items():
            if not isinstance(config, self.config_type) or config.architecture != self.config_type.architecture:
                continue
            if all(getattr(config, field) == values[field] for field in fields):
                return name, config
        return None

    def _key(self, field: str) -> str:
        declared = self.fields[field]
        return declared if isinstance(declared, str) else declared[0]

    def _read_field(self, settings: Settings, field: str) -> Values:
        declared, key = self.fields[field], self._key(field)
        value = settings.get(key, object) if isinstance(declared, str) else settings.get(key, object, declared[1])
        try:
            if field == "activation":
                value = read_activation(value)
            return self.config_type.check_fields({field: value})
        except JaxmpError as error:
            raise JaxmpError(f"{key!r} in {settings.path} is wrong: {error}") from None


def read_activation(name: object) -> str:
    known = _ACTIVATIONS | _ACTIVATION_ALIASES
    if not isinstance(name, str) or name not in known:
        raise unknown("activation", name, known)
    return known[name]


def write_activation(name: str) -> str:
    return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == name)


def without_none(values: Values) -> Values:
    return {key: value for key, value in values.items() if value is not None}


def first_or_none(ids: tuple[int, ...]) -> int | None:
    return ids[0] if ids else None


def need_head_count(shards: Shards) -> JaxmpError:
    return JaxmpError(
        f"The number of attention heads is not stored in {shards.folder}, and no released model has this shape. "
        "A wrong number would load and give wrong results, so give the one used in training: --num-heads N, or "
        'in Python config={"num_heads": N}.'
    )


def _read_token_ids(settings: Settings) -> Values:
    """Negative ids, as in early LLaMA uploads, mean "none"."""
    listed = settings.whole_numbers("eos_token_id") + settings.whole_numbers("generation_eos_token_id")
    values: Values = {}
    if stops := tuple(dict.fromkeys(index for index in listed if index >= 0)):
        values["eos_token_id"] = stops
    pad = settings.get("pad_token_id", int, -1)
    if pad >= 0:
        values["pad_token_id"] = pad
    return values


def _write_token_ids(config: Config) -> Values:
    stops = config.eos_token_id
    eos = list(stops) if len(stops) > 1 else first_or_none(stops)
    return {"pad_token_id": config.pad_token_id, "eos_token_id": eos}
