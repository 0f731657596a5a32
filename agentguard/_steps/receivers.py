"""The part of a call's identity that is not among its arguments: the fields of ``self``, and captured values."""

import dataclasses
import datetime
import dis
import enum
import functools
import inspect
import numbers
import os
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from agentguard._base.errors import CheckpointError
from agentguard._codec.fingerprints import fingerprint
from agentguard._steps.frameworks import is_context, without_stamps

_SCALARS = (
    str,
    bytes,
    type(None),
    numbers.Number,
    enum.Enum,
    os.PathLike,
    uuid.UUID,
    datetime.date,
    datetime.timedelta,
)
_MISSING = object()
_DEPTH = 3
_SETTERS = frozenset({"setattr", "__setattr__", "__dict__", "vars"})


class Fields(NamedTuple):
    digests: dict[str, bytes]
    """Of those that count, by name."""
    digest: bytes
    """Of all those together. Empty if there are none."""
    others: tuple[object, ...]
    """The values that do not count. Two calls that differ only in these cannot be told apart on a resume."""


def _fields(counted: dict[str, object], others: list[object]) -> Fields:
    digests = {}
    for name, value in counted.items():
        try:
            digests[name] = fingerprint(value, substitute=without_stamps)[:8]
        except CheckpointError:
            others.append(value)
            digests |= {path: fingerprint(part)[:8] for path, part in _scalars_in(name, value, _DEPTH)}
    return Fields(digests, fingerprint(digests) if digests else b"", tuple(others))


def _scalars_in(path: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    """For a field that has no fingerprint, such as ``Account(user)``: the plain values that it was made with."""
    if type(value) in (str, int, float, bool, bytes) or isinstance(value, uuid.UUID):
        yield path, value if type(value) in (str, int, float, bool, bytes) else str(value)
    elif depth and not callable(value) and not is_context(value):
        kind: type = type(value)
        # Only declared fields: the other attributes of a client or a connection are its passing state.
        for name in _constructor_fields(kind) or ():
            yield from _scalars_in(f"{path}.{name}", getattr(value, "__dict__", {}).get(name), depth - 1)


class FirstSeen:
    """Objects and closures as one entry into a run first saw them, so that changing one keeps its calls its own."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Fields]] = {}

    def of(self, thing: object) -> Fields:
        if (known := self._known.get(identity := id(thing))) is not None:
            return known[1]
        fields = self._captured_by(thing) if inspect.isfunction(thing) else fields_of(thing)
        try:
            keeper: object = weakref.ref(thing, lambda _: self._known.pop(identity, None))
        except TypeError:
            keeper = thing  # Kept alive, so that its id is not given to another.
        self._known[identity] = keeper, fields
        return fields

    def _captured_by(self, function: Any) -> Fields:
        counted: dict[str, object] = {}
        others: list[object] = []
        written = _written_by(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                value = cell.cell_contents
                if name == "self" and not inspect.isfunction(value):
                    own = self.of(value)
                    counted |= own.digests
                    others += own.others
                elif name in written:
                    others.append(id(cell))
                elif _is_scalar(value):
                    counted[name] = value
                elif (
                    not is_context(value)
                    and value is not function
                    and getattr(value, "__wrapped__", None) is not function
                ):
                    others.append(value)
        return _fields(counted, others)


def _is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS) or (isinstance(value, tuple | frozenset) and all(map(_is_scalar, value)))


@functools.lru_cache(1024)
def _written_by(code: CodeType) -> frozenset[str]:
    """The captured variables that a function assigns to, which are its state and not its identity."""
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    return frozenset(own.union(*(_written_by(each) for each in code.co_consts if isinstance(each, CodeType))))


def fields_of(receiver: object) -> Fields:
    """What an object's constructor was given, as far as the object has kept it."""
    if isinstance(receiver, type):
        return _fields({"cls": receiver.__qualname__}, [])
    if inspect.ismodule(receiver) or is_context(receiver):  # A built-in function's, or a Celery task.
        return _fields({}, [])
    kind: type = type(receiver)
    names = _constructor_fields(kind)
    if names is None:
        names = tuple(getattr(receiver, "__dict__", ()))
    found = {f"self.{name}": value for name in names if (value := getattr(receiver, name, _MISSING)) is not _MISSING}
    if not names and isinstance(receiver, (*_SCALARS, tuple)):
        found = {"self": receiver}
    state = {name: value for name, value in getattr(receiver, "__dict__", {}).items() if name not in names}
    # With no fields at all, only the object itself says which one it is.
    return _fields(found, [kind, *([] if found or not state else [id(receiver)])])


@functools.lru_cache(1024)
def _constructor_fields(kind: Any) -> tuple[str, ...] | None:
    """None if the constructor does not show where it keeps what it is given, so that any attribute may hold it."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    if declared := getattr(kind, "__pydantic_fields__", None) or getattr(kind, "_fields", None):
        return tuple(declared)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__ if field.init)
    if hasattr(getattr(kind, "_meta", None), "pk"):  # A Django model, whose constructor sets its fields in a loop.
        return ("pk",)
    constructors = (inspect.unwrap(vars(base)["__init__"]) for base in kind.__mro__ if "__init__" in vars(base))
    codes = [each.__code__ for each in constructors if inspect.isfunction(each) and _parameters(each.__code__)]
    # typing gives a protocol a constructor that takes anything and keeps nothing.
    codes = [code for code in codes if code.co_name != "_no_init_or_replace_init"]
    names = tuple(dict.fromkeys(name for code in codes for name in _assigned_from_parameters(code)))
    is_indirect = issubclass(kind, SimpleNamespace) or any(_SETTERS.intersection(code.co_names) for code in codes)
    return None if is_indirect or (codes and not names) else names


def _parameters(code: CodeType) -> set[str]:
    """Those after ``self``."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return set(code.co_varnames[1:count])


def _assigned_from_parameters(code: CodeType) -> Iterator[str]:
    """The attributes that a constructor makes from its parameters, as opposed to counters, caches and clocks."""
    given = _parameters(code)
    uses_given = has_stored = False
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        names = set(instruction.argval if "FAST" in operation and isinstance(instruction.argval, tuple) else ())
        names |= {instruction.argval} if isinstance(instruction.argval, str) else set()
        is_store = operation.startswith("STORE_")
        if has_stored and not is_store and names != {code.co_varnames[0]}:
            uses_given = has_stored = False  # A new statement, and not the next target of `self.a, self.b = a, b`.
        if operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
            uses_given = uses_given or not given.isdisjoint(names)
        elif operation == "STORE_ATTR" and uses_given:
            yield instruction.argval
        elif is_store and uses_given:
            given |= names - {code.co_varnames[0]}
        has_stored = has_stored or is_store or operation == "POP_TOP"
