"""How replies, tool results and tools' errors are kept in a run's journal."""

import builtins
import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

from agentguard._base.errors import CheckpointError, CorruptData
from agentguard._base.logs import log_once
from agentguard._budgets.context import RunContext
from agentguard._budgets.scope import Scope
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.known import KnownTypes

_MARK = "agentguard.agents"
_VERSION = 2
"""Version 2 added ``request`` and ``classes``."""


def run_of(scope: Scope | None) -> RunContext | None:
    return None if scope is None or scope.call is None else scope.call.run


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True, slots=True)
class Form:
    """How a reply or a tool's result is converted for a run's journal. Outside a run it is not used.

    Attributes:
        save: Turns the value into one that a run can store.
        load: Turns that back.
        types: The classes that the saved value may hold, or a function whose annotations name them. By default, those
            of the function that was called.
        any_record: Whether it may also hold dataclasses, pydantic models, named tuples and enums that nothing names.
            On a replay they are looked for in the modules that have been imported.
    """

    save: Callable[[Any], Any] = _same
    load: Callable[[Any], Any] = _same
    types: Sequence[object] | Callable[..., Any] = ()
    any_record: bool = False


AS_IT_IS = Form()


@dataclass(frozen=True, slots=True)
class NotSaved:
    """Stands, on a replay, for something that a tool gave to the application and that a run cannot store.

    Attributes:
        reason: What could not be stored, and the remedy.
    """

    reason: str


def if_it_can_be_saved(value: object, what: str) -> object:
    """Keep something that the model never reads from ending an agent whose tool has already had its effect.

    Args:
        value: A tool's metadata or artifact, for a ``Form`` with ``any_record``.
        what: Names the value in the warning.

    Returns:
        ``value``, or a ``NotSaved`` if a run cannot store it.
    """
    try:
        encode(value, KnownTypes.of_types(*_records_in(value)))
    except CheckpointError as error:
        log_once(reason := f"{what} was not saved, so a resumed run will not have it: {error}")
        return NotSaved(reason)
    return value


def _is_record(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_dataclass(kind) or issubclass(kind, Enum) or is_named_tuple or hasattr(kind, "__pydantic_fields__")


def _records_in(value: object) -> set[type]:
    found, seen, waiting = set(), {}, [value]
    while waiting:
        item = waiting.pop()
        if type(item) not in (str, bytes, int, float) and id(item) not in seen:
            seen[id(item)] = item
            if _is_record(type(item)):
                found.add(type(item))
            waiting += _parts_of(item)
    return found


def _parts_of(item: object) -> Iterator[object]:
    if isinstance(item, dict):
        yield from (*item, *item.values())
    elif isinstance(item, list | tuple | set | frozenset):
        yield from item
    elif _is_record(type(item)) and not isinstance(item, Enum):
        names = getattr(item, "__dict__", None) or getattr(item, "__dataclass_fields__", ())
        yield from (getattr(item, name, None) for name in names)


_saved_records: dict[str, type] = {}
"""Those that this process has saved. A class that is defined in a function cannot be found in any other way."""


def _name_records(kinds: set[type]) -> list[str]:
    named = {f"{kind.__module__}:{kind.__qualname__}": kind for kind in kinds}
    _saved_records.update(named)
    return sorted(named)


def _loaded_records(names: Sequence[str]) -> Iterator[type]:
    """Nothing is imported, and no other kind of class is returned."""
    for name in names:
        module, _, qualname = name.partition(":")
        found: object = sys.modules.get(module)
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found := found or _saved_records.get(name), type) and _is_record(found):
            yield found


class SavedValue:
    """Carries one call's value through its step: as it is if it was made just now, else through its saved form."""

    def __init__(self, form: Form, what: str, *, saving: bool) -> None:
        self._form = form
        self._what = what
        self._saving = saving
        self._made: list[tuple[object, object]] = []

    def _types(self, *records: type) -> KnownTypes:
        types = self._form.types
        return KnownTypes(types, records) if callable(types) else KnownTypes.of_types(*types, *records)

    def pack(self, value: object, *, ours: bool = False, request: object = None) -> object:
        """``ours`` marks a plain value of the guard's own, which the form never sees."""
        packed: dict[str, object] = {_MARK: _VERSION, "ours": ours}
        if request is not None:
            packed["request"] = request
        if self._saving:
            try:
                self._encode(value if ours else self._form.save(value), packed)
            except Exception as error:
                raise CheckpointError(f"{self._what} cannot be saved: {error}") from error
        self._made.append((packed, value))
        return packed

    def _encode(self, plain: object, packed: dict[str, object]) -> None:
        with suppress(*[CheckpointError] * self._form.any_record):
            packed["value"] = encode(plain, self._types())
            return
        records = _records_in(plain)
        packed["value"], packed["classes"] = encode(plain, self._types(*records)), _name_records(records)

    def unpack(self, packed: Any) -> Any:
        for made, value in self._made:
            if made is packed:
                return value
        if not _is_packed(packed):
            return packed  # Given by whoever settled the call.
        if packed[_MARK] > _VERSION:
            raise CorruptData(f"{self._what} was saved by a later version of agentguard")
        records = _loaded_records(packed.get("classes", ()) if self._form.any_record else ())
        value = decode(packed["value"], self._types(*records))
        return value if packed["ours"] else self._form.load(value)

    def is_ours(self, packed: Any) -> bool:
        return _is_packed(packed) and bool(packed["ours"])

    def request_in(self, packed: Any) -> dict[str, Any]:
        return packed.get("request", {}) if _is_packed(packed) else {}


def _is_packed(value: object) -> bool:
    return type(value) is dict and _MARK in value


_SURROGATES, _STAND_INS = range(0xD800, 0xE000), range(0x10F000, 0x10F800)
_AWAY, _BACK = dict(zip(_SURROGATES, _STAND_INS, strict=True)), dict(zip(_STAND_INS, _SURROGATES, strict=True))


def without_surrogates(value: Any, *, undo: bool = False) -> Any:
    """Swap lone surrogates, which pydantic cannot write as JSON, for private-use characters.

    Python makes them of file names that are not UTF-8.

    Args:
        value: Text, or containers, dataclasses and pydantic models that hold text.
        undo: Swap them back.

    Returns:
        A copy of ``value``.
    """
    if isinstance(value, str):
        return value if value.isascii() else value.translate(_BACK if undo else _AWAY)
    if isinstance(value, dict):
        return dict(without_surrogates(list(value.items()), undo=undo))
    if type(value) in (list, tuple, set):
        return type(value)(without_surrogates(each, undo=undo) for each in value)
    if isinstance(value, PurePath):
        return type(value)(without_surrogates(str(value), undo=undo))
    if _is_record(type(value)) and hasattr(value, "__dict__") and not isinstance(value, Enum):
        value = copy.copy(value)
        vars(value).update(without_surrogates(vars(value), undo=undo))
    return value


def rebuild_error(saved: Sequence[str]) -> Exception:
    """A tool's error as version 1 saved it. It prints as the first did, and is of the same built-in kind."""
    base_name, name, text, representation = saved
    base = getattr(builtins, base_name, None)
    if not (isinstance(base, type) and issubclass(base, Exception)) or issubclass(base, ExceptionGroup | UnicodeError):
        base = Exception
    kind = type(name, (base,), {"__str__": lambda self: text, "__repr__": lambda self: representation})
    error: Exception = kind(text)
    return error
