"""Pickles what passes between a parent and its workers, in either direction."""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from functools import lru_cache, reduce
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

_CACHED: type[Any] = type(lru_cache(print))

loading = False
"""Whether this is a worker that is unpickling a call, and so perhaps importing its module."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds to cloudpickle the functions behind decorators, and errors whose constructors take other arguments."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)

    def dumps(self, value: object) -> bytes:
        self._file.seek(0)
        self._file.truncate()
        self.dump(value)
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return _reduce_error(value)
        if type(value) is FunctionType and (depth := _depth_behind_its_name(value)):
            return _unwrap, (value.__module__, value.__qualname__, depth)
        if type(value) is _CACHED and (value.__module__ == "__main__" or "<" in value.__qualname__):
            return _cache, (value.__wrapped__, value.cache_parameters())
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file name, which tracebacks need.
        if isinstance(value, staticmethod):
            return type(value), (value.__func__,)
        return super().reducer_override(value)


def dumps(value: object, what: str, make_pickler: Callable[[], Pickler]) -> bytes:
    try:
        return make_pickler().dumps(value)
    except Exception as error:
        raise unsendable(what, error) from error


def unsendable(what: str, error: BaseException) -> TypeError:
    return TypeError(
        f'{what} cannot pass between processes, as isolate="process" needs: {type(error).__name__}: {error}'
    )


def _depth_behind_its_name(function: FunctionType) -> int:
    """How many decorators lie between an importable name and the function. 0 if none, or if there is no such name."""
    if function.__module__ == "__main__" or "<" in function.__qualname__:
        return 0
    found: Any = sys.modules.get(function.__module__)
    if getattr(found, "__file__", None) is None:
        return 0
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    for depth in range(10):
        if found is function:
            return depth
        found = getattr(found, "__wrapped__", None)
    return 0


def _unwrap(module: str, name: str, depth: int) -> Any:
    return reduce(getattr, [*name.split("."), *["__wrapped__"] * depth], importlib.import_module(module))


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _reduce_error(error: BaseException) -> Any:
    kind = type(error)
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, BaseException))
    if kind is builtin or kind.__reduce__ is not builtin.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    _, args, *state = tuple(error.__reduce__())
    return _rebuild_error, (kind, builtin, args), *state


def _rebuild_error(kind: type[BaseException], builtin: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = builtin.__new__(kind, *args)
    builtin.__init__(error, *args)
    return error
