"""An error as the journal keeps it, and as a replay makes it again."""

import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast

from agentguard._base.errors import CheckpointError
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.errors.classes import lineage_of, loaded_classes, stand_in
from agentguard._codec.errors.exchanges import (
    Answer,
    Asked,
    answer_of,
    http_attributes,
    request_of,
    rpc_methods,
    rpc_status_of,
)
from agentguard._codec.known import KnownTypes

_DEEPEST = 4
_MOST_WRAPPED = 4
_LARGEST_ATTRIBUTE = 1 << 20
_BUILT_IN_FIELDS = (
    *("errno", "strerror", "filename", "filename2"),
    *("encoding", "object", "start", "end", "reason"),
    *("msg", "text", "lineno", "offset", "end_lineno", "end_offset"),
    *("name", "path"),
)


class SavedError(NamedTuple):
    classes: tuple[str, ...]
    """Its class, then that class's bases."""
    text: str
    shown: str
    args: bytes | None
    attributes: dict[str, bytes | None]
    """None stands for a value that could not be saved."""
    response: tuple[int, dict[str, str], str] | None
    members: tuple[Any, ...] | None
    cause: Any
    validation: tuple[str, str] | None
    """The title and the errors of pydantic's ``ValidationError``, which has no attributes to set."""
    request: tuple[str, str, str] | None = None
    wrapped: tuple[tuple[str | int, Any], ...] = ()
    """The errors that it holds, each with its attribute's name or its place in ``args``."""
    rpc_status: tuple[str, str] | None = None


def describe(error: BaseException, types: KnownTypes, depth: int = _DEEPEST) -> SavedError:
    kind, text = type(error), _safely(str, error)
    fields = {name: getattr(error, name) for name in _fields_of(kind) if getattr(error, name, None) is not None}
    fields |= {name: value for name, value in vars(error).items() if not name.startswith("_agentguard")}
    attributes = {name: _encoded(value, types, kind) for name, value in fields.items()}
    parts: list[tuple[str | int, object]] = [*fields.items(), *enumerate(error.args)]
    held = [(where, part) for where, part in parts if isinstance(part, Exception)][: _MOST_WRAPPED * (depth > 0)]
    args = tuple(_safely(str, part) if isinstance(part, Exception) else part for part in error.args)
    members = validation = None
    if isinstance(error, BaseExceptionGroup):
        members = tuple(describe(member, types, depth - 1) for member in error.exceptions)
        attributes["message"] = encode(error.message)
    elif hasattr(kind, "from_exception_data"):
        with suppress(Exception):
            validation = error.title, error.json(include_url=False)  # type: ignore[attr-defined]
    cause = error.__cause__
    return SavedError(
        lineage_of(kind),
        text,
        _safely(repr, error),
        _encoded(args, types, kind),
        attributes,
        answer_of(error),
        members,
        describe(cause, types, depth - 1) if isinstance(cause, Exception) and depth > 0 else None,
        validation,
        request_of(error, text),
        tuple((where, describe(part, types, min(depth - 1, 1))) for where, part in held),
        rpc_status_of(error),
    )


def _fields_of(kind: type) -> Iterator[str]:
    """The attributes that are not in an instance's ``__dict__``."""
    for base in kind.__mro__:
        own = vars(base)
        slots = _BUILT_IN_FIELDS if base.__module__ == "builtins" else own.get("__slots__", ())
        yield from (name for name in slots if name in own and not name.startswith("__"))


def _safely(show: Any, error: BaseException) -> str:
    try:
        return str(show(error))
    except Exception:
        return ""


@functools.lru_cache(256)
def _own_types(kind: type) -> KnownTypes:
    return KnownTypes.of(kind.__init__)  # type: ignore[misc]


def _encoded(value: object, types: KnownTypes, kind: type) -> bytes | None:
    for known in (types, _own_types(kind)):
        with suppress(CheckpointError):
            data = encode(value, known)
            return data if len(data) <= _LARGEST_ATTRIBUTE else None
    return None


def _decoded(data: bytes | None, types: KnownTypes, kind: type) -> Any:
    for known in (types, _own_types(kind)) if data is not None else ():
        with suppress(CheckpointError):
            return decode(data or b"", known)
    return None


def rebuild(fields: tuple[Any, ...], types: KnownTypes) -> Exception:
    """An error that reads the same, and that the same ``except`` clauses catch.

    It has the saved class, or else a class with that name and with those of its bases that are loaded.
    """
    saved = SavedError(*fields)
    loaded = loaded_classes(saved.classes)
    nearest = tuple(kind for kind in loaded if not any(kind in other.__mro__[1:] for other in loaded))
    if len(nearest) == 1 and nearest[0].__qualname__ == saved.classes[0].partition(":")[2]:
        for text_as_args in (False, True):
            with suppress(Exception):
                error = _build(nearest[0], saved, types, text_as_args)
                if saved.members or saved.validation or str(error) == saved.text:
                    return error
    for bases in (nearest, *zip(loaded)):
        with suppress(Exception):
            return _build(stand_in(saved.classes[0], bases, saved.text, saved.shown), saved, types, False)
    return Exception(saved.text)


class Portable:
    """Is unpickled as a copy of an error that cannot be pickled itself."""

    def __init__(self, error: BaseException) -> None:
        self._saved = describe(error, KnownTypes())
        self.has_status = self._saved.response is not None or self._saved.rpc_status is not None

    def __reduce__(self) -> tuple[object, ...]:
        return _arrive, (self._saved,)


def _arrive(saved: SavedError) -> Exception:
    return rebuild(saved, KnownTypes())


def _build(kind: type[Exception], saved: SavedError, types: KnownTypes, text_as_args: bool) -> Exception:
    """Without the constructor, whose parameters are the class's own business."""
    values = {name: _decoded(data, types, kind) for name, data in saved.attributes.items()}
    if saved.validation is not None:
        return _validation_error(kind, *saved.validation)
    wrapped = {where: rebuild(each, types) for where, each in saved.wrapped}
    values |= {where: each for where, each in wrapped.items() if isinstance(where, str)}
    error: Exception
    if saved.members is not None and issubclass(kind, ExceptionGroup):
        error = ExceptionGroup.__new__(kind, values.pop("message"), [rebuild(each, types) for each in saved.members])
    else:
        error = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind)  # type: ignore[call-overload]
        args = None if text_as_args else _decoded(saved.args, types, kind)
        values["args"] = (saved.text,) if args is None else tuple(wrapped.get(at, each) for at, each in enumerate(args))
    answer = None if saved.response is None else Answer(*saved.response)
    if lost := {name for name, data in saved.attributes.items() if data is None}:
        remade = http_attributes(None if saved.request is None else Asked(*saved.request), answer)
        values |= {name: remade[name] for name in lost & remade.keys()}
    if answer and "response" not in lost and answer.status not in (values.get("status_code"), values.get("status")):
        values["status_code"] = answer.status
    if saved.rpc_status is not None:
        values |= rpc_methods(*saved.rpc_status)
    if saved.cause is not None:
        values["__cause__"] = rebuild(saved.cause, types)
    for name, value in values.items():
        with suppress(AttributeError, TypeError):
            BaseException.__setattr__(error, name, value)  # Past a frozen dataclass's guard.
    return error


def _validation_error(kind: Any, title: str, errors: str) -> Exception:
    from pydantic_core import PydanticCustomError

    def line(each: dict[str, Any], exact: bool) -> dict[str, Any]:
        found = {**each, "loc": tuple(each["loc"])}
        return found if exact else {**found, "type": PydanticCustomError(each["type"], each["msg"])}

    with suppress(KeyError, TypeError):
        return cast(Exception, kind.from_exception_data(title, [line(each, True) for each in json.loads(errors)]))
    return cast(Exception, kind.from_exception_data(title, [line(each, False) for each in json.loads(errors)]))
