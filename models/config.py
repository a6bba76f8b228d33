"""What every architecture's config shares: the common fields, and checking values against their types."""

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from flax import nnx

from jaxmp.errors import JaxmpError, unknown, whole_number


@dataclass(frozen=True, kw_only=True)
class Config:
    """Field names are stored in checkpoints, so they are permanent, and a new field needs a default."""

    architecture: ClassVar[str]

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    eos_token_id: tuple[int, ...] = ()  # generation stops at any of these
    pad_token_id: int | None = None
    num_classes: int | None = None  # adds a classification head
    class_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, kind in _field_types(type(self)).items():
            object.__setattr__(self, name, _coerce(name, getattr(self, name), kind))

    def build(self, rngs: nnx.Rngs) -> Any:
        """A fresh model: the `build` argument of `jaxmp.init`."""
        raise NotImplementedError

    def replace(self, **changes: object) -> Self:
        """A checked copy with these fields changed."""
        return self.from_dict({**vars(self), **changes})

    def to_dict(self) -> dict[str, object]:
        """The fields, as a checkpoint stores them."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, object]) -> Self:
        return _from_dict(cls, values)

    @classmethod
    def check_fields(cls, values: Mapping[str, object]) -> dict[str, object]:
        """Some of the fields, each checked on its own."""
        return _check_fields(cls, values)


def _field_types(cls: type) -> dict[str, object]:
    return {field.name: field.type for field in dataclasses.fields(cls)}


def _check_fields(cls: type, values: Mapping[str, object]) -> dict[str, object]:
    kinds = _field_types(cls)
    for name in values:
        if name not in kinds:
            raise unknown(f"{cls.__name__} field", name, kinds)
    return {name: _coerce(name, value, kinds[name]) for name, value in values.items()}


def _from_dict[T](cls: type[T], values: Mapping[str, object]) -> T:
    values = _check_fields(cls, values)
    if missing := [name for name in _required_fields(cls) if name not in values]:
        raise JaxmpError(f"{cls.__name__} needs a value for {', '.join(missing)}.")
    return cls(**values)


def _required_fields(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.default is dataclasses.MISSING]


def _coerce(name: str, value: object, kind: object) -> object:
    """`value`, as JSON or a user may spell it, in the type of the annotation `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _coerce(name, value, arguments[0])
    if origin is tuple:
        return tuple(_coerce(name, item, arguments[0]) for item in _as_sequence(value))
    if origin is Literal:
        if value not in arguments:
            raise unknown(name, value, arguments)
        return value
    if kind is int:
        return whole_number(name, value, least=0 if "_token_id" in name else 1)
    if kind is float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise JaxmpError(f"{name} must be a number that is not negative, not {value!r}.")
        return float(value)
    if not isinstance(kind, type):
        raise TypeError(f"A config cannot check its field {name}, which is annotated as {kind!r}.")
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return _from_dict(kind, value)
    if not isinstance(value, kind):
        raise JaxmpError(f"{name} must be a {kind.__name__}, not {value!r}.")
    return value


def _as_sequence(value: object) -> Sequence[object]:
    """A single value stands for a tuple of one, and None for an empty one."""
    if isinstance(value, list | tuple):
        return value
    return [] if value is None else [value]
