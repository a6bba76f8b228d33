"""A checkpoint's JSON file of settings, read by key and type."""

from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import overload

from jaxmp.data.files import read_json
from jaxmp.errors import JaxmpError, some, warn
from jaxmp.types import Json

_REQUIRED = object()


@dataclass(frozen=True)
class Settings:
    """A null counts as absent. `path` is None if the checkpoint has no such file."""

    values: dict[str, Json] = field(default_factory=dict)
    path: Path | None = None
    consulted: set[str] = field(default_factory=set, compare=False)  # the keys that have been asked for

    @classmethod
    def read(cls, path: Path) -> "Settings":
        return cls(read_json(path), path)

    def __contains__(self, key: str) -> bool:
        self.consulted.add(key)
        return self.values.get(key) is not None

    @overload
    def get[T](self, key: str, kind: type[T]) -> T: ...
    @overload
    def get[T, D](self, key: str, kind: type[T], default: D) -> T | D: ...
    def get(self, key: str, kind: type, default: object = _REQUIRED) -> object:
        """The value of `key`, which must be there unless it has a default. An int passes for a float."""
        if key not in self:
            if default is _REQUIRED:
                raise JaxmpError(f"{self.path} lacks {key!r}. Add it, or download the file again.")
            return default
        value = self.values[key]
        if not isinstance(value, (int, float) if kind is float else kind):
            raise self._wrong_type(key, kind.__name__)
        return value

    def section(self, key: str) -> "Settings":
        """The JSON object under `key`, which is empty if there is none."""
        if key not in self:
            return Settings({}, self.path)
        return Settings(self.get(key, dict), self.path)

    def whole_numbers(self, key: str) -> list[int]:
        """Those under `key`, which holds one, a list, or nothing."""
        if key not in self:
            return []
        value = self.values[key]
        if not isinstance(value, int | list):
            raise self._wrong_type(key, "int | list")
        listed = value if isinstance(value, list) else [value]
        return [number for number in listed if type(number) is int]

    def expect(self, **usual: object) -> None:
        """Refuse settings that ask for maths that the model does not have."""
        for key, value in usual.items():
            if key in self and self.values[key] != value:
                raise JaxmpError(f"{self.path} sets {key} to {self.values[key]!r:.80}; only {value!r} is supported.")

    def unknown_keys(self, known: Container[str]) -> list[str]:
        """The keys that are set, but are neither among `known` nor have been asked for."""
        unread = [key for key, value in self.values.items() if value is not None and key not in self.consulted]
        return [key for key in unread if key not in known]

    def warn_of_unknown(self, known: Container[str]) -> None:
        if keys := self.unknown_keys(known):
            warn(
                f"{self.path} has {some(keys, 8)}, which jaxmp does not know and ignores. "
                "If that changes the model, the results differ from PyTorch's."
            )

    def _wrong_type(self, key: str, wanted: str) -> JaxmpError:
        return JaxmpError(f"{key!r} in {self.path} is {self.values[key]!r:.80}, but must be of the type {wanted}.")
