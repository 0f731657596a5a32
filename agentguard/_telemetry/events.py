"""Typed events: what happened to the work, and what was done about it."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar

from agentguard._base import checks
from agentguard._base.errors import Reason
from agentguard._base.logs import describe, log
from agentguard._base.origins import EventOrigin, current_origin
from agentguard._telemetry import metrics, spans


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Event:
    """Something that happened to the work. ``str(event)`` is one line for a person.

    Attributes:
        path: The budget or step concerned.
        run_id: The resumable run that it happened in, if any.
        tenant: What ``tenant=`` gave for that step, or for the nearest one around it that has one.
    """

    kind: ClassVar[str]
    level: ClassVar[int] = logging.WARNING
    path: str
    run_id: str | None = field(default=None, kw_only=True, compare=False)
    tenant: str | None = field(default=None, kw_only=True, compare=False)

    # Written once for all kinds, as generating these for each is a twentieth of the package's import time.

    def __repr__(self) -> str:
        shown = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
        return f"{type(self).__qualname__}({shown})"

    def __eq__(self, other: object) -> bool:
        return self._compared() == other._compared() if isinstance(other, Event) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._compared())

    def _compared(self) -> tuple[object, ...]:
        return type(self), *(getattr(self, each.name) for each in fields(self) if each.compare)

    @property
    def _subject(self) -> str:
        return repr(self.path) if self.path else "a budget"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Timeout(Event):
    """A budget or an attempt ran out of its ``limit`` after ``elapsed`` seconds."""

    kind = "timeout"
    level = logging.INFO
    reason: Reason
    limit: float
    elapsed: float

    def __str__(self) -> str:
        return f"{self._subject} timed out after {self.elapsed:.3g} s ({self.reason}, limit {self.limit:.3g} s)"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Retry(Event):
    """Attempt number ``attempt`` failed, and the next starts in ``wait`` seconds."""

    kind = "retry"
    level = logging.INFO
    attempt: int
    wait: float
    error: BaseException

    def __str__(self) -> str:
        return (
            f"{self._subject} is retried in {self.wait:.3g} s: attempt {self.attempt} met {type(self.error).__name__}"
        )


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Degraded(Event):
    """The work went on with less. ``how`` is ``fallback``, ``skipped`` or ``incomplete``."""

    kind = "degraded"
    level = logging.INFO
    how: str
    error: BaseException | None = None

    def __str__(self) -> str:
        return f"{self._subject} degraded: {self.how}"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Overrun(Event):
    """Work ran ``late`` seconds past its deadline, because nothing could interrupt it."""

    kind = "overrun"
    late: float
    still_running: bool = False

    def __str__(self) -> str:
        if self.still_running:
            return (
                f"{self._subject} is still running {self.late:.3g} s past its deadline: it ignores cancellation; "
                'isolate="process" would end it'
            )
        return f"{self._subject} overran its deadline by {self.late:.3g} s"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class LoopBlocked(Event):
    """The code at ``where`` has kept the event loop from running for ``seconds``."""

    kind = "loop_blocked"
    seconds: float
    where: str

    def __str__(self) -> str:
        return (
            f"{self._subject} has blocked the event loop for {self.seconds:.2g} s at {self.where}: "
            "no deadline can fire meanwhile; move blocking calls into a plain (def) step"
        )


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Stray(Event):
    """A ``thread`` or ``task`` could not be stopped. ``overlaps_retry`` says that a retry now runs beside it."""

    kind = "stray"
    what: str
    count: int
    overlaps_retry: bool = False

    def __str__(self) -> str:
        beside = ", and its retry runs beside it" if self.overlaps_retry else ""
        return f"{self._subject} left a {self.what} running{beside} ({self.count} stray now)"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class BreakerChanged(Event):
    """A step's breaker has opened, or closed again."""

    kind = "breaker"
    open: bool

    def __str__(self) -> str:
        return f"{self._subject} {'keeps failing: its breaker is open' if self.open else 'has recovered'}"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Slow(Event):
    """Work under a learned ``limit`` has passed its predicted ``p95``, and goes on."""

    kind = "slow"
    level = logging.INFO
    elapsed: float
    p95: float
    limit: float

    def __str__(self) -> str:
        return f"{self._subject} is slow: {self.elapsed:.3g} s so far (p95 {self.p95:.3g} s, limit {self.limit:.3g} s)"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Drift(Event):
    """A task's recent median is ``ratio`` times its earlier one. ``path`` is the task."""

    kind = "drift"
    ratio: float
    recent_median: float
    earlier_median: float

    def __str__(self) -> str:
        change = f"from {self.earlier_median:.3g} s to {self.recent_median:.3g} s"
        return f"{self._subject} has drifted: its median went {change}"


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class SlaRisk(Event):
    """Work about to start will probably miss its deadline. ``chance`` is that of making it."""

    kind = "sla_risk"
    expected: float
    remaining: float
    chance: float

    def __str__(self) -> str:
        return (
            f"{self._subject} is expected to take {self.expected:.3g} s, and {self.remaining:.3g} s are left "
            f"({self.chance:.0%} chance of finishing)"
        )


@dataclass(frozen=True, slots=True, repr=False, eq=False)
class Alert(Event):
    """A task's ``timeout_rate``, ``false_kill_rate`` or ``drift`` passed its threshold. ``path`` is the task."""

    kind = "alert"
    measure: str
    value: float
    threshold: float

    def __str__(self) -> str:
        return f"{self._subject}: {self.measure} is {self.value:.3g}, above {self.threshold:.3g}"


class Subscription:
    """Call it, or leave its ``with`` block, to unsubscribe.

    Args:
        callback: The function that was given to ``subscribe``.
    """

    def __init__(self, callback: Callable[[Event], object]) -> None:
        self.callback = callback

    def __call__(self) -> None:
        _subscriptions.pop(self, None)

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self()


_subscriptions: dict[Subscription, None] = {}


def subscribe(callback: Callable[[Event], object]) -> Subscription:
    """Hear every event of this process.

    Args:
        callback: A plain function, called with each event in the thread where it happens. If it raises, that is
            logged and the work goes on.

    Returns:
        Call it, or leave its ``with`` block, to unsubscribe.
    """
    checks.function("callback", callback)
    if inspect.iscoroutinefunction(callback):
        raise TypeError("callback must be a plain function: events also happen where there is no event loop")
    subscription = Subscription(callback)
    _subscriptions[subscription] = None
    return subscription


def emit(event: Event, origin: EventOrigin | None = None) -> None:
    """``origin`` is the call that it concerns, where that is not the one the caller is in."""
    if (origin := origin or current_origin()) is not None:
        run_id, tenant = origin.identify()
        event = replace(event, run_id=event.run_id or run_id, tenant=event.tenant or tenant)
    log.log(event.level, "%s", event)
    spans.annotate(event.kind, event)
    metrics.count(event.kind, event.path)
    for subscription in list(_subscriptions):
        try:
            subscription.callback(event)
        except Exception as error:
            log.error("a subscriber failed on a %s event: %s", event.kind, describe(error))


def add_log_context(record: logging.LogRecord) -> bool:
    """A logging filter that sets ``record.run_id`` and ``record.tenant``, each None where there is none.

    The ``agentguard`` logger has it already. Add it to a handler to use ``%(run_id)s`` for every logger's records.

    Args:
        record: Attributes that it already has are kept.
    """
    if isinstance(record.args, tuple) and record.args and isinstance(event := record.args[0], Event):
        run_id, tenant = event.run_id, event.tenant
    else:
        run_id, tenant = (None, None) if (origin := current_origin()) is None else origin.identify()
    vars(record).setdefault("run_id", run_id)
    vars(record).setdefault("tenant", tenant)
    return True


log.addFilter(add_log_context)
