"""What a budget has spent, and its caps. ``_spend`` holds and settles against these."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import floor, inf, isfinite
from typing import Literal, Protocol, cast

from agentguard._base import checks
from agentguard._telemetry import conventions as names

Unit = Literal["tokens", "dollars"]
UNITS: tuple[Unit, ...] = ("tokens", "dollars")
_PLACES = 12
"""Dollars are rounded to this many places, so that three times 0.1 fits under 0.3."""


@dataclass(frozen=True, slots=True)
class Spend:
    """An amount in both units.

    Attributes:
        tokens: Input and output tokens, cached and reasoning ones included.
        dollars: US dollars.
    """

    tokens: float = 0
    dollars: float = 0.0

    def __add__(self, other: "Spend") -> "Spend":
        if other is NONE:
            return self
        return Spend(self.tokens + other.tokens, round(self.dollars + other.dollars, _PLACES))

    def __sub__(self, other: "Spend") -> "Spend":
        if other is NONE:
            return self
        return Spend(self.tokens - other.tokens, round(self.dollars - other.dollars, _PLACES))

    def __bool__(self) -> bool:
        return bool(self.tokens or self.dollars)

    def __str__(self) -> str:
        return ", ".join(show(unit, getattr(self, unit)) for unit in UNITS if getattr(self, unit)) or "nothing"


NONE = Spend()
UNLIMITED = Spend(inf, inf)


def show(unit: Unit, amount: float) -> str:
    if unit == "tokens":
        return f"{amount:,.0f} tokens"
    return f"${amount:,.2f}" if amount >= 1 or amount == round(amount, 2) else f"${amount:.3g}"


def smaller(one: Spend, other: Spend) -> Spend:
    return Spend(min(one.tokens, other.tokens), min(one.dollars, other.dollars))


def larger(one: Spend, other: Spend) -> Spend:
    return Spend(max(one.tokens, other.tokens), max(one.dollars, other.dollars))


def unit_over(amount: Spend, room: Spend) -> Unit | None:
    """A unit in which ``amount`` does not fit. What costs nothing always fits."""
    if amount.dollars > room.dollars and amount.dollars > 0:
        return "dollars"
    return "tokens" if amount.tokens > room.tokens and amount.tokens > 0 else None


def checked(tokens: object, dollars: object, missing: Spend) -> Spend:
    """The user's ``tokens=`` and ``dollars=``. One that is None is taken from ``missing``."""
    count = missing.tokens if tokens is None else checks.number("tokens", tokens)
    if isfinite(count) and count != int(count):
        raise ValueError(f"tokens must be a whole number, not {tokens!r}")
    if type(dollars).__name__ == "Decimal":  # Usual for money, and not a Real.
        dollars = float(str(dollars))
    money = missing.dollars if dollars is None else checks.number("dollars", dollars)
    return Spend(int(count) if isfinite(count) else count, round(money, _PLACES))


class SpendBook(Protocol):
    """Where a run keeps what it has spent."""

    def open_cap(self, path: str) -> tuple[str, Spend]:
        """The key of the next cap at ``path`` in the current branch, and what earlier entries spent under that key."""

    def note_cap(self, key: str, path: str, limit: Spend) -> None: ...

    def note_spend(self, keys: tuple[str, ...], change: Spend) -> None:
        """Add to the run's total and to these caps, without waiting for the store."""

    async def commit(self) -> None:
        """Wait until what has been noted is durable."""


@dataclass(slots=True)
class Change:
    """What one hold, settlement or charge adds to each meter. Any part may be negative."""

    spent: Spend = NONE
    held: Spend = NONE
    kept: Spend = NONE
    holds: int = 0
    parties: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    model: str = ""


class CallersCaps:
    """The budgets around an isolated step, which live in the calling process. ``WorkerTab`` answers for them."""

    def __init__(self, ask: Callable[..., object]) -> None:
        self._ask = ask

    def caps(self) -> "list[Meter]":
        """Copies of their meters."""
        return cast("list[Meter]", self._ask())

    def apply(self, change: Change, must_fit: bool) -> bool:
        """Returns false, and changes nothing, if it must fit and does not."""
        return bool(self._ask(change, must_fit))


_numbers = itertools.count(1)


class Meter:
    """A budget has one once it is capped or something is spent inside it."""

    path = ""
    limit = UNLIMITED
    is_cap = False
    spent = NONE
    input_tokens = output_tokens = 0
    upstream: CallersCaps | None = None

    # Only for caps.
    number = 0
    held = NONE
    """The worst case of the requests under way."""
    kept = NONE
    """Set aside for agents' last turns."""
    holds = 0
    parties = 0
    """The agents and requests that share what is left."""
    holders: Counter[object]
    """The holds of each task and thread, which must not wait for their own."""
    waiters: OrderedDict[object, Callable[[], object]]
    book: SpendBook | None = None
    key = ""

    @property
    def free(self) -> Spend:
        return self.limit - self.spent - self.held - self.kept

    def open(self, path: str, share: float | None, around: "list[Meter]", book: SpendBook | None) -> None:
        """Become a cap as its budget is entered, with what earlier entries of the run spent."""
        if self.limit == UNLIMITED and not around:
            return
        self.path, self.is_cap, self.number, self.book = path, True, next(_numbers), book
        self.holders, self.waiters = Counter(), OrderedDict()
        if book is not None:
            self.key, self.spent = book.open_cap(path)
        if share is not None:
            for outer in around:
                # The outer cap's restored total includes this one's, which was still to spend when the share was set.
                left = larger(NONE, outer.limit - outer.spent + (self.spent if outer.book is book else NONE))
                tokens = floor(share * left.tokens) if isfinite(left.tokens) else inf
                self.limit = smaller(self.limit, Spend(tokens, round(share * left.dollars, _PLACES)))
        if book is not None:
            book.note_cap(self.key, path, self.limit)

    def span_attributes(self) -> dict[str, float]:
        facts = {names.SPENT_TOKENS: self.spent.tokens, names.SPENT_DOLLARS: self.spent.dollars}
        if self.input_tokens or self.output_tokens:
            facts.update({names.INPUT_TOKENS: self.input_tokens, names.OUTPUT_TOKENS: self.output_tokens})
        return facts

    def copy_for_worker(self) -> "Meter":
        twin = Meter()
        twin.path, twin.limit, twin.is_cap, twin.number = self.path, self.limit, True, -abs(self.number)
        twin.spent, twin.held, twin.kept = self.spent, self.held, self.kept
        twin.holds, twin.parties, twin.holders, twin.waiters = self.holds, self.parties, Counter(), OrderedDict()
        return twin


def worker_meter(ask: Callable[..., object]) -> Meter:
    """The meter of an isolated call's outermost scope."""
    meter = Meter()
    meter.upstream = CallersCaps(ask)
    return meter


def caps_among(meters: Iterable[Meter | None]) -> list[Meter]:
    """The caps among a budget's meter and those around it, innermost first."""
    caps = []
    for meter in meters:
        if meter is not None:
            if meter.is_cap:
                caps.append(meter)
            if meter.upstream is not None:
                caps += meter.upstream.caps()
    return caps
