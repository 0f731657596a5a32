"""Values of every supported kind, and a strict comparison. The stored fixtures name these classes: only add to them."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import ipaddress
import pathlib
import subprocess
import types
import uuid
import zoneinfo
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pydantic

from agentguard.stores.codec import KnownTypes, register_type

T = TypeVar("T")


class Colour(enum.Enum):
    RED = 1
    BLUE = (0, 0, 255)


class Level(enum.IntEnum):
    LOW = 1


class Mode(enum.StrEnum):
    FAST = "fast"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Finding:
    path: pathlib.PurePath
    colour: Colour = Colour.RED


@dataclasses.dataclass
class Report:
    content: object
    price: dataclasses.InitVar[int] = 1

    def __post_init__(self, price):
        self.doubled = 2 * price


class Order(pydantic.BaseModel, extra="allow"):
    number: int = pydantic.Field(alias="No")
    placed: dt.datetime | None = None
    link: pydantic.HttpUrl | None = None
    note: str = pydantic.Field("", exclude=True)
    _seen: int = 0

    @pydantic.field_validator("number")
    @classmethod
    def not_idempotent(cls, number):
        return number + 1


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Numbers(pydantic.RootModel[list[int]]):
    pass


@pydantic.dataclasses.dataclass
class Checked:
    count: int


@register_type(encode=lambda amount: (amount.cents,), decode=lambda parts: Money(*parts))
class Money:
    def __init__(self, cents):
        self.cents = cents


@register_type
class Plain:
    def __init__(self, name):
        self.name = name


def _step() -> Level | Mode | Access | Point | Finding | Report | Order | Box[int] | Numbers | Checked: ...


TYPES = KnownTypes.of(_step)

_order = Order(No=1, placed="2024-05-01T12:00:00+02:00", link="https://example.org/a", note="kept", gift=(1, 2))
_order._seen = 3
_paris = zoneinfo.ZoneInfo("Europe/Paris")

SAMPLES = {
    "scalars": [None, True, False, 0, -1, 2**64 - 1, -(2**63), 1.5, -0.0, float("inf"), "", "é🙂\0", b"", b"\xff"],
    "json": {"b": [1, {"c": None}], "a": {}},
    "huge integers": [2**64, -(2**63) - 1, 10**200, {2**70: 1}],
    "lone surrogates": ["\udcff", {"\ud83d\ude00": 1}],
    "keys": {1: "a", None: "b", 2.5: "c", b"k": "d", (1, (2,)): "e", frozenset({1}): "f", Mode.FAST: "g"},
    "sets": [{(1, "a"), (2, "b")}, frozenset({"a", "b", frozenset()}), set()],
    "tuples": [(), ((),), (1, [2, (3,)])],
    "bytearray": {"deep": [bytearray(b"ab"), b"ab"]},
    "numbers": [
        1 + 2j,
        decimal.Decimal("1.10"),
        decimal.Decimal("-0E+3"),
        fractions.Fraction(10**30, 7),
        range(1, 9, 2),
    ],
    "collections": [
        collections.OrderedDict(b=1, a=2),
        collections.deque([1, (2,)], maxlen=5),
        collections.Counter("abb"),
        collections.defaultdict(list, a=[1]),
        types.SimpleNamespace(a=(1,)),
    ],
    "times": [
        dt.date(2024, 2, 29),
        dt.datetime.min,
        dt.datetime(2024, 1, 1, 1, 2, 3, 4, dt.UTC),
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=_paris),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=45), "NPT")),
        dt.timedelta(days=-1, microseconds=1),
    ],
    "names": [uuid.UUID(int=7), pathlib.Path("a/b\udcff"), pathlib.PurePosixPath("/"), pathlib.PureWindowsPath("C:/a")],
    "addresses": [
        make(text)
        for make in (ipaddress.ip_address, ipaddress.ip_network, ipaddress.ip_interface)
        for text in ("192.0.2.1", "2001:db8::1")
    ],
    "process": subprocess.CompletedProcess(["ls", pathlib.Path("a")], 1, b"out", None),
    "enums": [Colour.BLUE, Level.LOW, Mode.FAST, Access.READ | Access.WRITE, Access(0), Access(9)],
    "named tuple": Point(1, Point(2)),
    "dataclasses": [{Finding(pathlib.Path("a.py"))}, Report([1], price=21), Checked("3")],
    "models": [_order, Order(No=5), Box[int](item=1), Numbers([1, 2])],
    "registered": [Money(5), Plain("a")],
    "arrays": [
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.array(1.5),
        np.zeros((0, 3), "f4"),
        np.array(["a", "bc"]),
        np.array(["a", "bc"], dtype=np.dtypes.StringDType()),
        np.array(["2024-01-01"], "M8[D]"),
        np.array([(1, [2.0, 3.0])], [("a", "i4"), ("b", "f8", (2,))]),
        np.array([{"a": 1}, (1, 2), None], object),
    ],
    "numpy scalars": [np.float64(1), np.float32(1), np.longlong(1), np.True_, np.str_("a"), np.timedelta64(1, "s")],
}


def exact(value):
    """A picture of a value in which any difference of type, order or hidden state shows."""
    if isinstance(value, np.ndarray):
        inside = value.dtype, value.shape, value.flags.f_contiguous, value.flags.writeable, repr(value.tolist())
    elif isinstance(value, enum.Enum):
        inside = value.value
    elif isinstance(value, pydantic.BaseModel):
        inside = exact([vars(value), value.model_extra, value.model_fields_set, value.__pydantic_private__])
    elif isinstance(value, Money | Plain | Report):
        inside = exact(vars(value))
    elif isinstance(value, set | frozenset):
        inside = sorted(repr(exact(item)) for item in value)
    elif isinstance(value, dict):
        inside = [exact(item) for item in value.items()], getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple | collections.deque):
        inside = [exact(item) for item in value], getattr(value, "maxlen", None)
    else:
        inside = repr(value)
    return type(value), inside
