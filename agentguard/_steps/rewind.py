"""Files and iterators among a step's arguments, which a second attempt must not get half read."""

import inspect
import io
import itertools
import operator
from collections.abc import AsyncIterator, Callable, Collection, Generator, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Literal, Never

_DEPTH = 4
"""As deep as ``upload(files=[("field", ("name", file))])``, with a level to spare."""
_SAMPLE = 32
"""A container whose first items hold no stream is taken to hold none, so that a large one costs little."""
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_DELEGATING_WRAPPERS = ("_TemporaryFileWrapper", "FileStorage")

Restore = Callable[[], bool]


class StreamMarks:
    """Where the streams among a call's arguments stood before its first attempt."""

    def __init__(self, restorers: list[Restore]) -> None:
        self._restorers = restorers

    def rewind(self) -> bool:
        """Put back every stream that can be. Returns whether all are now as the first attempt found them."""
        return sum(not restore() for restore in self._restorers) == 0


def mark_streams(args: tuple[object, ...], kwargs: Mapping[str, object]) -> StreamMarks | None:
    """None if there is no file or iterator among the arguments."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) not in _SCALARS:
            restorers: list[Restore] = []
            for argument in (*args, *kwargs.values()):
                _collect(argument, _DEPTH, restorers)
            return StreamMarks(restorers) if restorers else None
    return None


@lru_cache(maxsize=512)
def _shape(kind: type) -> Literal["stream", "mapping", "items", "other"]:
    if issubclass(kind, dict):
        return "mapping"
    if issubclass(kind, list | tuple):
        return "items"
    if hasattr(kind, "execute") or any(base.__module__ == "unittest.mock" for base in kind.__mro__):
        return "other"  # A database cursor is refilled by each query, and a mock only looks like an iterator.
    # Files are iterators. Wrappers such as NamedTemporaryFile's and a web framework's upload are not.
    is_wrapper = hasattr(kind, "read") and hasattr(kind, "seek")
    if issubclass(kind, Iterator | AsyncIterator) or is_wrapper or kind.__name__ in _DELEGATING_WRAPPERS:
        return "stream"
    return "other"


def _collect(value: Any, depth: int, restorers: list[Restore]) -> None:
    kind: type = type(value)
    shape = "other" if kind in _SCALARS else _shape(kind)
    if shape == "stream":
        if (restore := _mark(value)) is not None:
            restorers.append(restore)
    elif shape == "other":
        if depth == _DEPTH and kind not in _SCALARS:
            _collect_fields(value, restorers)
    elif depth:
        items: Collection[object] = value.values() if shape == "mapping" else value
        before = len(restorers)
        for position, item in enumerate(items):
            if position == _SAMPLE and len(restorers) == before:
                break
            if type(item) not in _SCALARS:
                _collect(item, depth - 1, restorers)


def _collect_fields(argument: object, restorers: list[Restore]) -> None:
    """Other calls may share an object's file, so it is never moved: once it has been read, there is no retry."""
    fields = getattr(argument, "__dict__", None)
    for field in list(fields.values()) if type(fields) is dict else ():
        kind: type = type(field)
        if kind in _SCALARS or _shape(kind) != "stream":
            continue
        # A generator that has already started is a source for many calls.
        if inspect.isgenerator(field) and _is_unstarted(field):
            restorers.append(partial(_is_unstarted, field))
        elif isinstance(field, io.IOBase) and (position := _position(field)) is not None and field.readable():
            restorers.append(partial(_is_at, field, position))


def _is_unstarted(generator: Generator[object, Never, object]) -> bool:
    return inspect.getgeneratorstate(generator) == inspect.GEN_CREATED


def _position(file: io.IOBase) -> int | None:
    try:
        return file.tell()
    except (OSError, ValueError):
        return None


def _is_at(file: io.IOBase, position: int) -> bool:
    return _position(file) == position


def _mark(stream: Any) -> Restore | None:
    if inspect.isgenerator(stream):
        return partial(_is_unstarted, stream)
    if isinstance(stream, itertools.count | itertools.cycle | itertools.repeat):
        return None  # A source of ids or of turns, which never runs dry.
    if hasattr(stream, "__length_hint__"):
        length = operator.length_hint(stream)
        return lambda: operator.length_hint(stream) == length
    # The blocking file inside an async one: Starlette's, anyio's and trio's.
    inner = getattr(stream, "file", None) or getattr(stream, "wrapped", None)
    file: Any = inner if hasattr(inner, "seek") else stream
    if not hasattr(file, "seek") or inspect.iscoroutinefunction(file.seek):
        return lambda: False
    try:
        return _mark_file(file)
    except (OSError, ValueError):
        # What is only written to, such as a terminal, has nothing to use up.
        is_output = isinstance(file, io.IOBase) and not file.closed and not file.readable()
        return None if is_output else lambda: False


def _mark_file(file: Any) -> Restore:
    position = file.tell()
    # Only where it can change: seeking to the end of a compressed file reads all of it.
    size = file.seek(0, io.SEEK_END) if getattr(file, "writable", bool)() else None
    file.seek(position)

    def restore() -> bool:
        try:
            # What an attempt added to a file cannot be taken back: others may have written there too.
            unchanged = size is None or file.seek(0, io.SEEK_END) == size
            if unchanged:
                file.seek(position)
        except (OSError, ValueError):
            return False
        return bool(unchanged)

    return restore
