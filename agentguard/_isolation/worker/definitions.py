"""Functions and classes that a worker cannot import: those of ``__main__``, closures and lambdas.

Copying one is slow, so a worker is sent it once, and again only when something that it refers to has changed. On the
way back it is named by its token, so that the parent gets its own object and not a copy.
"""

import dis
import io
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from operator import is_
from types import CellType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from agentguard._isolation.worker.pickling import Pickler

MAX_KEPT = 256
"""Definitions that are remembered, in the parent and in each worker."""

_CODE = (FunctionType, type)
_FIXED = (str, bytes, int, float, type(None), ModuleType, *_CODE, GetSetDescriptorType, MemberDescriptorType)

# In the parent

_lock = threading.Lock()
_counter = itertools.count()
_tokens: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
kept: dict[int, "Definition"] = {}


def _token(original: object) -> int:
    with _lock:
        token = _tokens.setdefault(original, next(_counter))
        _originals[token] = original
    return token


def _original(token: int) -> object:
    return _originals[token]


class _Copier(Pickler):
    def __init__(self) -> None:
        super().__init__()
        self.copied: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if is_copied(value, reduced):
            self.copied.append(value)
        return reduced


def is_copied(value: Any, reduced: Any) -> bool:
    # Only what is sent by value has a state to set.
    return isinstance(value, _CODE) and reduced is not NotImplemented and len(reduced) > 2


class _Fingerprinter(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CODE):
            return NotImplemented if value is int else (int, (id(value),))
        return super().reducer_override(value)


class Definition:
    """A pickled function or class, with what is needed to tell quickly that pickling it again would give the same."""

    def __init__(self, original: object) -> None:
        copier = _Copier()
        self.token = _token(original)
        self.version = next(_counter)
        self.pickled = copier.dumps(original)
        self.copied = copier.copied
        # With the same pickler, so that the second pickle refers to the objects of the first.
        self.pickled += copier.dumps([(_token(each), each) for each in self.copied])

        functions = [each for each in self.copied if type(each) is FunctionType]
        classes = [each for each in self.copied if isinstance(each, type)]
        names = {
            (id(each.__globals__), name): each.__globals__ for each in functions for name in _globals(each.__code__)
        }
        self._spaces, self._names = list(names.values()), [name for _, name in names]
        self._cells = [cell for each in functions for cell in each.__closure__ or ()]
        self._attributes: list[Mapping[str, object]] = [vars(each) for each in self.copied]
        self._values = self._referred_to()

        data = self._values[: len(self._names) + len(self._cells)]
        data += [
            value for each in classes for name, value in vars(each).items() if not name.startswith(("__", "_abc_"))
        ]
        data += [value for each in functions for value in (each.__defaults__, each.__kwdefaults__)]
        self._data = [value for value in data if not isinstance(value, _FIXED)]
        self._fingerprint = self._take_fingerprint()

    def _referred_to(self) -> list[object]:
        values: list[object] = list(map(dict.get, self._spaces, self._names))
        values += map(_contents, self._cells)
        for attributes in self._attributes:
            values += attributes.values()
        return values

    def _take_fingerprint(self) -> int | None:
        with suppress(Exception):
            return hash(_Fingerprinter().dumps(self._data)) if self._data else 0
        return None

    def is_current(self) -> bool:
        values = self._referred_to()
        same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return same and self._fingerprint is not None and self._fingerprint == self._take_fingerprint()


def _globals(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return ...


class Outbound(Pickler):
    """Pickles for a worker, which must also be given the definitions in ``needs``."""

    def __init__(self) -> None:
        super().__init__()
        self.needs: list[Definition] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _copy:
            return NotImplemented
        definition = kept.get(id(value))
        if definition is None or not definition.is_current():
            reduced = super().reducer_override(value)
            if not is_copied(value, reduced):
                return reduced
            if len(kept) >= MAX_KEPT:
                kept.clear()
            definition = kept[id(value)] = Definition(value)
        self.needs.append(definition)
        return _copy, (definition.token,)


# In a worker

_unread: dict[int, bytes] = {}
_copies: dict[int, object] = {}
_origins: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def receive(definitions: Iterable[tuple[int, bytes]], *, forget_others: bool) -> None:
    if forget_others:
        _unread.clear()
        _copies.clear()
    _unread.update(definitions)


def _copy(token: int) -> object:
    if token in _unread:
        load: Callable[[], Any] = pickle.Unpickler(io.BytesIO(_unread[token])).load
        _copies[token] = load()
        _origins.update((copy, origin) for origin, copy in load())
        del _unread[token]
    return _copies[token]


class Homebound(Pickler):
    """Pickles for the parent."""

    def reducer_override(self, value: Any) -> Any:
        if value is _original:
            return NotImplemented
        if isinstance(value, _CODE) and (token := _origins.get(value)) is not None:
            return _original, (token,)
        return super().reducer_override(value)
