"""The stored form of each built-in type.

A value made only of None, bool, 64-bit int, float, str, bytes, list and dict is stored as bare msgpack. Any other
starts with ``TAGGED`` and a version, and in it a value of another type is an array: an empty extension whose code is
the tag, then the value's parts. Tags and parts are a stored format: add new ones, and never change one.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta, timezone
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

from msgpack import ExtType

from agentguard._base.errors import CheckpointError

TAGGED = b"\xc1"  # The one byte that msgpack never uses.
VERSION = b"\x01"

INTEGER, DICT, SET, FROZENSET, INSTANCE, ARRAY, NUMPY_SCALAR, GENERIC = range(8)


class Unsupported(Exception):
    """A value cannot be stored exactly. The message follows the name of its type."""


class TypeForm(NamedTuple):
    """Types are named rather than imported, so that a module is loaded only for a value that needs it."""

    tag: int
    module: str
    name: str
    split: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any] = lambda cls, *parts: cls(*parts)


@functools.cache
def marker(tag: int) -> ExtType:
    """What starts the array of a tagged value."""
    return ExtType(tag, b"")


def split_integer(number: int) -> tuple[bytes]:
    return (number.to_bytes(number.bit_length() // 8 + 1, signed=True),)


def flatten(mapping: Any) -> Iterable[Any]:
    return chain.from_iterable(mapping.items())


def _pairs(flat: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _from_items(cls: Any, *items: Any) -> Any:
    return cls(items)


def _text(value: Any) -> tuple[str]:
    return (str(value),)


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _only_attributes(*names: str) -> Callable[[Any], list[Any]]:
    def split(value: Any) -> list[Any]:
        _refuse_extras(value, names)
        return [getattr(value, name) for name in names]

    return split


def _refuse_extras(value: Any, expected: Iterable[str] = ()) -> Any:
    if extras := vars(value).keys() - expected:
        raise Unsupported(f"it has the added attribute {min(extras)!r}, which would be lost; keep that beside it")
    return value


def _with_fold(cls: Any, *parts: Any) -> Any:
    return cls(*parts[:-1], fold=parts[-1])


def _split_timezone(zone: Any) -> tuple[Any, ...]:
    offset, name = zone.utcoffset(None), zone.tzname(None)
    return (offset,) if name == type(zone)(offset).tzname(None) else (offset, name)


@functools.cache
def _zone_keys() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()


def _split_zone(zone: Any) -> tuple[str]:
    if zone.key not in _zone_keys():
        raise Unsupported("it has no key in the time zone database; use one such as ZoneInfo('Europe/Paris')")
    return (zone.key,)


def _build_zone(cls: Any, key: str) -> Any:
    # ZoneInfo would try to import a package named after a key that it cannot find.
    if key not in _zone_keys():
        raise CheckpointError(f"a saved value is in the time zone {key!r}, which is unknown here: install tzdata")
    return cls(key)


_FACTORIES = {repr(factory): factory for factory in (None, list, set, dict, int, float, str, bool, tuple)}


def _split_defaultdict(value: Any) -> tuple[str, dict[Any, Any]]:
    if value.default_factory not in _FACTORIES.values():
        raise Unsupported("its default_factory is not a built-in type; convert it with dict()")
    return repr(value.default_factory), dict(value)


_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
_LOCAL_ZONE = TypeForm(39, "dateutil.tz", "tzlocal", lambda zone: ())
_datetime_parts = _attributes("year", "month", "day", *_CLOCK)


def _split_datetime(moment: Any) -> list[Any]:
    """The local zone is stored as the offset that it had, since the machine that loads it may be in another."""
    parts = _datetime_parts(moment)
    if moment.tzinfo is not None and form_of(type(moment.tzinfo)) is _LOCAL_ZONE:
        parts[-2] = moment.utcoffset()
    return parts


def _build_datetime(cls: Any, *parts: Any) -> Any:
    *clock, zone, fold = parts
    if not isinstance(zone, timedelta):
        return cls(*clock, zone, fold=fold)
    local = cls(*clock, builder(_LOCAL_ZONE.tag)(), fold=fold)
    return local if local.utcoffset() == zone else local.replace(tzinfo=timezone(zone))


FORMS = (
    TypeForm(
        INTEGER, "builtins", "int", split_integer, lambda cls, data: cls.from_bytes(memoryview(data), signed=True)
    ),
    TypeForm(DICT, "builtins", "dict", flatten, lambda cls, *flat: _pairs(flat)),
    TypeForm(SET, "builtins", "set", iter, _from_items),
    TypeForm(FROZENSET, "builtins", "frozenset", iter, _from_items),
    TypeForm(10, "builtins", "tuple", lambda items: items, _from_items),
    TypeForm(11, "builtins", "bytearray", lambda data: (bytes(data),), lambda cls, data: cls(memoryview(data))),
    TypeForm(12, "builtins", "complex", _attributes("real", "imag")),
    TypeForm(13, "builtins", "range", _attributes("start", "stop", "step")),
    TypeForm(
        20,
        "collections",
        "OrderedDict",
        lambda value: flatten(_refuse_extras(value)),
        lambda cls, *flat: cls(_pairs(flat)),
    ),
    TypeForm(
        21, "collections", "deque", lambda items: (items.maxlen, *items), lambda cls, limit, *items: cls(items, limit)
    ),
    TypeForm(
        22, "collections", "Counter", lambda value: (dict(_refuse_extras(value)),), lambda cls, items: cls({**items})
    ),
    TypeForm(
        23, "collections", "defaultdict", _split_defaultdict, lambda cls, name, items: cls(_FACTORIES[name], items)
    ),
    TypeForm(24, "types", "SimpleNamespace", lambda value: (vars(value),), lambda cls, items: cls(**items)),
    TypeForm(30, "datetime", "datetime", _split_datetime, _build_datetime),
    TypeForm(31, "datetime", "date", _attributes("year", "month", "day")),
    TypeForm(32, "datetime", "time", _attributes(*_CLOCK), _with_fold),
    TypeForm(33, "datetime", "timedelta", _attributes("days", "seconds", "microseconds")),
    TypeForm(34, "datetime", "timezone", _split_timezone),
    TypeForm(35, "zoneinfo", "ZoneInfo", _split_zone, _build_zone),
    # What pydantic gives every time that it parses with an offset.
    TypeForm(36, "pydantic_core", "TzInfo", lambda zone: (zone.utcoffset(None).total_seconds(),)),
    # What boto3 gives every time in a response.
    TypeForm(37, "dateutil.tz", "tzutc", lambda zone: ()),
    TypeForm(38, "dateutil.tz", "tzoffset", lambda zone: (zone.tzname(None), zone.utcoffset(None))),
    _LOCAL_ZONE,
    TypeForm(40, "decimal", "Decimal", _text),
    TypeForm(
        41, "fractions", "Fraction", _attributes("numerator", "denominator"), lambda cls, top, under: cls(top, under)
    ),
    TypeForm(42, "uuid", "UUID", _attributes("bytes"), lambda cls, data: cls(bytes=data)),
    TypeForm(50, "pathlib", "PosixPath", _text),
    TypeForm(51, "pathlib", "WindowsPath", _text),
    TypeForm(52, "pathlib", "PurePosixPath", _text),
    TypeForm(53, "pathlib", "PureWindowsPath", _text),
    TypeForm(60, "subprocess", "CompletedProcess", _only_attributes("args", "returncode", "stdout", "stderr")),
    TypeForm(70, "ipaddress", "IPv4Address", _text),
    TypeForm(71, "ipaddress", "IPv6Address", _text),
    TypeForm(72, "ipaddress", "IPv4Network", _text),
    TypeForm(73, "ipaddress", "IPv6Network", _text),
    TypeForm(74, "ipaddress", "IPv4Interface", _text),
    TypeForm(75, "ipaddress", "IPv6Interface", _text),
)

BY_NAME = {form.name: form for form in FORMS}
_BY_TAG = {form.tag: form for form in FORMS}
_by_class: dict[type, TypeForm] = {}


def form_of(cls: type) -> TypeForm | None:
    form = _by_class.get(cls)
    if form is None:
        form = BY_NAME.get(cls.__name__)
        if form is None or getattr(sys.modules.get(form.module), form.name, None) is not cls:
            return None
        _by_class[cls] = form
    return form


def give_way(cls: type) -> None:
    """Let a class of dateutil's be registered. Runs that were saved with it registered know it by that form."""
    if (form := form_of(cls)) is not None and form.module == "dateutil.tz":
        del BY_NAME[form.name], _by_class[cls]


@functools.cache
def builder(tag: int) -> Callable[..., Any]:
    form = _BY_TAG[tag]
    try:
        module = import_module(form.module)
    except ImportError as error:
        raise CheckpointError(f"a saved value needs {form.module}, which is not installed") from error
    return functools.partial(form.build, getattr(module, form.name))
