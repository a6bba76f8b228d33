"""Reading a pickle as data. Nothing that it names is imported or called.

Python's own unpickler, even with `find_class` overridden, allocates whatever sizes a file states and hashes
whatever keys it builds. This one only follows the opcodes that `pickletools` has parsed.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Protocol

from jaxmp.types import Json

MAX_OPCODES = 5_000_000


class Stream(Protocol):
    """A binary file or a memory map."""

    def read(self, size: int, /) -> bytes: ...
    def readline(self) -> bytes: ...


@dataclass(frozen=True)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that would be made by calling `function`. A mapping's entries are in `items`."""

    function: object
    args: Json
    items: dict[str, Json] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function.name if isinstance(self.function, Global) else ""


@dataclass(eq=False, repr=False)
class Persistent:
    """A reference to data outside the pickle."""

    key: object


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# Opcodes that push their own argument.
_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


def parse(stream: Stream, references: list[Persistent] | None = None) -> Json:
    """The next pickle in `stream`, whose `read` must not allocate more than there is. Raises ValueError.

    Every persistent reference is also appended to `references`.
    """
    try:
        return _Machine([] if references is None else references).run(stream)
    except (IndexError, KeyError, TypeError, OverflowError, DeprecationWarning) as error:
        raise ValueError("its opcodes do not fit together") from error


def entries(value: object) -> dict[str, Json] | None:
    """The entries of a dict, or of an OrderedDict or other subclass."""
    if isinstance(value, Call) and (value.items or value.name == "collections.OrderedDict"):
        return value.items
    return value if isinstance(value, dict) else None


class _Machine:
    """The pickle virtual machine, building `Global`, `Call` and `Persistent` in place of objects."""

    def __init__(self, references: list[Persistent]) -> None:
        self.references = references
        self.stack: list[Json] = []
        self.marks: list[int] = []
        self.memo: dict[int, Json] = {}

    def run(self, stream: Stream) -> Json:
        opcodes = pickletools.genops(stream)  # type: ignore[arg-type]  # its stub leaves out memory maps
        for count, (opcode, argument, _) in enumerate(opcodes):
            if count == MAX_OPCODES:
                raise ValueError(f"it has over {MAX_OPCODES:,} opcodes")
            if opcode.name in _CONSTANTS:
                self.stack.append(_CONSTANTS[opcode.name])
            elif opcode.name in _VALUES:
                self.stack.append(argument)
            else:
                self._apply(opcode.name, argument)
        return self.stack.pop()

    def _apply(self, name: str, argument: Json) -> None:
        stack = self.stack
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "POP" | "BUILD":
                self._pop(1)  # no object's state is needed
            case "POP_MARK":
                self._pop()
            case "DUP":
                stack.append(stack[-1])
            case "TUPLE":
                stack.append(tuple(self._pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(name[-1]))))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])  # a set is kept as a list, so that nothing is hashed
            case "LIST" | "FROZENSET":
                stack.append(self._pop())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1 if name == "APPEND" else None)
                if isinstance(stack[-1], list):
                    stack[-1].extend(values)
            case "EMPTY_DICT":
                stack.append({})
            case "DICT":
                stack.append(_pairs(self._pop()))
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self._pop(2 if name == "SETITEM" else None))
                target = stack[-1].items if isinstance(stack[-1], Call) else stack[-1]
                dict.update(target, pairs)  # a TypeError unless it is a dict
            case "GLOBAL":
                stack.append(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Global(".".join(self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                function, args = self._pop(2)
                stack.append(Call(function, args))
            case "NEWOBJ_EX":
                function, args, _keywords = self._pop(3)
                stack.append(Call(function, args))
            case "INST" | "OBJ":
                stack.append(Call(None, self._pop()))
            case "BINPERSID":
                self.references.append(Persistent(stack.pop()))
                stack.append(self.references[-1])
            case _:
                raise ValueError(f"it uses the opcode {name}, which torch.save does not write")

    def _pop(self, count: int | None = None) -> list[Json]:
        """The top `count` values, or those since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _pairs(values: list[Json]) -> dict[str, Json]:
    # Weights have string keys. Hashing any other key, such as a deeply nested tuple, could crash the process.
    return {key: value for key, value in zip(values[::2], values[1::2], strict=True) if isinstance(key, str)}
