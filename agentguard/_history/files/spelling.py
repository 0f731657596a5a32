"""Dates and numbers, whose spelling is settled by a file as a whole."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from zoneinfo import ZoneInfo

from agentguard._history.files.source import HistoryFile

Cells = Callable[[], Iterable[str]]
"""Goes through a file's dates, or its numbers, from the start."""

_EARLIEST = datetime(1980, 1, 1, tzinfo=UTC).timestamp()
_LATEST = time.time() + 366 * 86_400
_ORDERS = ("dmy", "mdy", "ymd")
_SHORT_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([-./ ] ?)(\d\d?)\2(\d{4}|\d\d?)(?![\d:])")
_COUNT = re.compile(r"\d+([.,]\d+)?([eE]\+?\d+)?")
_MARKS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([,'\u2019\s]\d{3})+)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([.'\u2019\s]\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}


def plausible(moment: float) -> float:
    if not _EARLIEST <= moment < _LATEST:
        raise ValueError("it needs a whole date between 1980 and a year from now")
    return moment


class Dates:
    def __init__(self, file: HistoryFile, column: Cells) -> None:
        if file.date_order not in (None, *_ORDERS):
            raise ValueError(f"date_order must be one of {', '.join(_ORDERS)}, not {file.date_order!r}")
        try:
            self._zone = ZoneInfo(file.timezone) if file.timezone else UTC
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{file.timezone!r} is not a time zone such as Europe/Berlin") from None
        self._file, self._column = file, column
        # Days repeat, and so do times of day, though their pairs do not.
        self._day = lru_cache(maxsize=4096)(self._read_day)
        self._time_of_day = lru_cache(maxsize=86_400)(partial(_parse, zones=self._zone_of))

    def read_all(self, cells: Sequence[str]) -> list[float] | None:
        """What ``read`` would give for each cell, if all are ISO 8601 with an offset, as programs write them."""
        with suppress(ValueError):
            parsed = list(map(datetime.fromisoformat, cells))
            if all(map(attrgetter("tzinfo"), parsed)):
                moments = list(map(datetime.timestamp, parsed))
                return moments if plausible(min(moments)) and plausible(max(moments)) else None
        return None

    def read(self, cell: str) -> float:
        """Return the Unix time that a cell stands for."""
        if cell[4:5] != "-" and _COUNT.fullmatch(cell) and (moment := _unix_time(cell)) is not None:
            return moment
        if short := _short_date(cell):
            clock = self._time_of_day(f"{cell[: short.start()]}2000-01-01{cell[short.end() :]}")
            parsed = datetime.combine(self._day(short[0]), clock.timetz())
        else:
            parsed = _parse(cell, zones=self._zone_of)
        return plausible((parsed if parsed.tzinfo else parsed.replace(tzinfo=self._zone)).timestamp())

    def _read_day(self, spelled: str) -> date:
        days = {order: day for order, day in _readings(spelled).items() if order in self._orders}
        if not days:
            raise ValueError(f"it is no date since 1980 in the column's order ({' or '.join(self._orders)})")
        if len(set(days.values())) > 1:
            choices = " or ".join(f"--date-order {order} for {day}" for order, day in days.items())
            raise ValueError(f"no date in the column shows which number is the day; give {choices}")
        return days.popitem()[1]

    @cached_property
    def _orders(self) -> list[str]:
        orders: list[str] = [self._file.date_order] if self._file.date_order else list(_ORDERS)
        for short in filter(None, map(_short_date, self._column())):
            orders = [order for order in orders if order in _readings(short[0])] or orders
            if len(orders) == 1:
                break
        return orders

    def _zone_of(self, name: str | None, offset: int | None) -> int | tzinfo:
        if offset is None and name and not self._file.timezone:
            raise LookupError(f"{name} stands for more than one time zone; name it, as in --timezone America/Chicago")
        return self._zone if offset is None else offset


def _short_date(cell: str) -> re.Match[str] | None:
    return None if cell[:4].isdigit() else _SHORT_DATE.search(cell)


@lru_cache(maxsize=4096)
def _readings(spelled: str) -> dict[str, date]:
    """For each order that a date such as 01/02/26 can be in, the day that it is then."""
    numbers = [int(number) % 100 for number in re.findall(r"\d+", spelled)]
    days = {}
    for order in _ORDERS:
        with suppress(ValueError):
            day = _parse(spelled, order)
            # dateutil takes the order as a hint, and tries another where it does not fit.
            if numbers == [{"d": day.day, "m": day.month, "y": day.year % 100}[part] for part in order]:
                plausible(day.replace(tzinfo=UTC).timestamp())
                days[order] = day.date()
    return days


def _parse(text: str, order: str = "mdy", zones: Callable[..., int | tzinfo] | None = None) -> datetime:
    try:
        if text[4:5] == "-":
            return datetime.fromisoformat(text)  # dateutil's answer, some hundred times sooner
    except ValueError:
        pass
    from dateutil import parser

    # dateutil would read GMT+1 as POSIX does, as -01:00, and takes no zone's name after an offset.
    text = re.sub(r"(GMT|UTC)(?=[-+]\d)|(?<=[-+]\d{4}) \D+$", "", text)
    try:
        # Without a default, a cell that lacks the year would be given this one.
        return parser.parse(
            text, default=datetime.min, tzinfos=zones, dayfirst=order == "dmy", yearfirst=order == "ymd"
        )
    except (ValueError, ArithmeticError):
        raise ValueError("it is not a date; write it as 2026-02-04T15:30:00Z, or as Unix time") from None
    except LookupError as error:
        raise ValueError(str(error)) from None


def _unix_time(cell: str) -> float | None:
    """Seconds, ms, µs or ns. ``None`` for digits such as 20260204, which are no plausible time in any of them."""
    count = float(cell.replace(",", "."))
    if count < 1e7:
        raise ValueError("it looks like a spreadsheet's day number; format the column as a date and time")
    if 0 < cell.lower().find("e") < 9:
        raise ValueError("a spreadsheet has rounded it; use the file as it was first written")
    return next((count / unit for unit in (1, 1e3, 1e6, 1e9) if _EARLIEST <= count / unit < _LATEST), None)


class Numbers:
    """``usual`` is the decimal mark of such files, which holds unless the file's numbers show the other."""

    def __init__(self, file: HistoryFile, numbers: Cells, usual: str = ".") -> None:
        if file.decimal not in (None, *_MARKS):
            raise ValueError(f"decimal must be '.' or ',', not {file.decimal!r}")
        self._given, self._numbers, self._usual = file.decimal, numbers, usual

    def are_plain(self, cells: Iterable[str]) -> bool:
        """Whether ``plain`` would change none of these."""
        text = "/".join(cells)
        return not re.search(r"[,'\u2019\s]", text) and ("." not in text or (self._mark or self._usual) == ".")

    def plain(self, cell: str) -> str:
        """Spell a number as ``float`` reads it, and return other text as it is."""
        marks = _marks(cell)
        if not marks or not any(map(str.isdigit, cell)):
            return cell
        if len(marks) > 1 and re.search(r"[.,]", cell):
            if self._mark is None and self._usual not in cell:
                raise ValueError(
                    "its mark may separate thousands; name the decimal mark with --decimal . or --decimal ,"
                )
            marks = [self._mark or self._usual]
        return re.sub(rf"[^-+\deE{marks[0]}]", "", cell).replace(",", ".")

    @cached_property
    def _mark(self) -> str | None:
        shown = (marks[0] for cell in self._numbers() if not cell.isdigit() and len(marks := _marks(cell)) == 1)
        return self._given or next(shown, None)


def _marks(cell: str) -> list[str]:
    return [mark for mark, pattern in _MARKS.items() if pattern.fullmatch(cell)]
