"""An error as the journal keeps it, and as a replay makes it again."""

import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from agentguard._base.error_facts import attribute, http_headers, http_status
from agentguard._base.errors import CheckpointError
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.known import KnownTypes
from agentguard._runs.error_classes import lineage_of, loaded_classes, stand_in

_DEEPEST = 4
_LARGEST_ATTRIBUTE = 1 << 20
_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
_BUILT_IN_FIELDS = (
    "errno",
    "strerror",
    "filename",
    "filename2",
    "encoding",
    "object",
    "start",
    "end",
    "reason",
    "name",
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


@dataclass(frozen=True, slots=True)
class SavedResponse:
    """Stands for the HTTP response of a replayed error."""

    status_code: int
    headers: dict[str, str]
    text: str

    @property
    def status(self) -> int:
        return self.status_code

    def json(self) -> Any:
        return json.loads(self.text)


def describe(error: BaseException, types: KnownTypes, depth: int = _DEEPEST) -> SavedError:
    fields = {name: getattr(error, name) for name in _fields_of(type(error)) if getattr(error, name, None) is not None}
    attributes = {
        name: _encoded(value, types, type(error))
        for name, value in (fields | vars(error)).items()
        if not name.startswith("_agentguard")
    }
    response, text = None, ""
    if (status := http_status(error)) is not None:
        with suppress(Exception):  # A body that was streamed and not read.
            text = error.response.text if isinstance(error.response.text, str) else ""  # type: ignore[attr-defined]
        headers = {name: value for name, value in http_headers(error).items() if name in _KEPT_HEADERS}
        response = status, headers, text[:_LARGEST_ATTRIBUTE]
    members = validation = None
    if isinstance(error, BaseExceptionGroup):
        members = tuple(describe(member, types, depth - 1) for member in error.exceptions)
        attributes["message"] = encode(error.message)
    elif hasattr(type(error), "from_exception_data"):
        with suppress(Exception):
            validation = error.title, error.json(include_url=False)  # type: ignore[attr-defined]
    cause = error.__cause__
    return SavedError(
        lineage_of(type(error)),
        _safely(str, error),
        _safely(repr, error),
        _encoded(error.args, types, type(error)),
        attributes,
        response,
        members,
        describe(cause, types, depth - 1) if isinstance(cause, Exception) and depth > 0 else None,
        validation,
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


def _build(kind: type[Exception], saved: SavedError, types: KnownTypes, text_as_args: bool) -> Exception:
    """Without the constructor, whose parameters are the class's own business."""
    values = {name: _decoded(data, types, kind) for name, data in saved.attributes.items()}
    if saved.validation is not None:
        return _validation_error(kind, *saved.validation)
    error: Exception
    if saved.members is not None and issubclass(kind, ExceptionGroup):
        error = ExceptionGroup.__new__(kind, values.pop("message"), [rebuild(each, types) for each in saved.members])
    else:
        error = next(base for base in kind.__mro__ if base.__module__ == "builtins").__new__(kind)  # type: ignore[call-overload]
        args = None if text_as_args else _decoded(saved.args, types, kind)
        values["args"] = (saved.text,) if args is None else args
    if saved.response is not None:
        if values.get("response", True) is None:
            values["response"] = SavedResponse(*saved.response)
        elif saved.response[0] not in (attribute(values, "status_code"), attribute(values, "status")):
            values["status_code"] = saved.response[0]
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
