"""What the families with sliding windows share on the Hub: which layers have one, and how long it is."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from jaxmp.converters.layouts.settings import Settings
from jaxmp.converters.layouts.shards import Shards
from jaxmp.converters.names.dialect import Values
from jaxmp.converters.names.llama import HubLlamaLike
from jaxmp.converters.names.rope import rope_settings
from jaxmp.errors import JaxmpError
from jaxmp.models.windowed import WindowedConfig, shortest_pattern

_FULL = "full_attention"
_SLIDING = "sliding_attention"


class HubWindowed[C: WindowedConfig](HubLlamaLike[C]):
    """`layer_types` says which layers slide. Each family has its own rule for a config.json without that list."""

    default_window: ClassVar[int | None] = 4096  # where the key is missing; a null means none
    default_kv_heads: ClassVar[int]  # likewise; a null means as many as the query heads
    default_max_positions = 32768

    def window(self, settings: Settings) -> int | None:
        """That of the layers that slide."""
        window = settings.get("sliding_window", int, None)
        return window if "sliding_window" in settings.values else self.default_window

    def sliding_by_default(self, settings: Settings, count: int) -> list[bool]:
        """For each of the `count` layers, whether it slides if there are no `layer_types`."""
        return [True] * count

    def read_config(self, shards: Shards, given: Values) -> Values:
        settings = shards.settings
        rope_settings(settings).expect(partial_rotary_factor=1)
        values = super().read_config(shards, given) | self._read_windows(settings)
        if "num_key_value_heads" not in settings.values:
            values["num_kv_heads"] = self.default_kv_heads
        return values

    def write_config(self, config: C, split: int) -> Values:
        sliding = sliding_flags(config)
        return super().write_config(config, split) | {
            "sliding_window": config.sliding_window if any(sliding) else None,
            "layer_types": [_SLIDING if slides else _FULL for slides in sliding],
        }

    def _read_windows(self, settings: Settings) -> Values:
        window = self.window(settings)
        types = per_layer(settings, "layer_types", (_FULL, _SLIDING))
        if types is None:
            sliding = self.sliding_by_default(settings, layer_count(settings))
        else:
            sliding = [kind == _SLIDING for kind in types]
        if types is not None and any(sliding) and window is None:
            raise JaxmpError(
                f"{settings.path} has {_SLIDING} among its layer_types, but no window. Set sliding_window, and "
                f"use_sliding_window if the file has it; or make those layers {_FULL}."
            )
        if window is None or not any(sliding):
            return {"sliding_window": None}
        return {"sliding_window": window, "sliding_layers": shortest_pattern(sliding)}


def sliding_flags(config: WindowedConfig) -> list[bool]:
    return [config.window_of(number) is not None for number in range(config.num_layers)]


def layer_count(settings: Settings) -> int:
    return settings.get("num_hidden_layers", int)


def per_layer(settings: Settings, key: str, choices: Collection[object]) -> Sequence[object] | None:
    """The list under `key`, if there is one, with one of `choices` for each layer."""
    entries = settings.get(key, list, None)
    if entries is None:
        return None
    count = layer_count(settings)
    if len(entries) < count:
        raise JaxmpError(f"{key!r} in {settings.path} has {len(entries)} entries. Give one for each of {count} layers.")
    for entry in entries:
        if entry not in choices:
            allowed = " or ".join(map(repr, choices))
            raise JaxmpError(f"{key!r} in {settings.path} holds {entry!r:.80}, but each entry must be {allowed}.")
    return entries[:count]
