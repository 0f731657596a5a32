"""The meters of a budget and of all those around it, changed together. Every charge goes through here."""

import threading
from collections import deque
from collections.abc import Callable

from agentguard._base.errors import SpendExceeded
from agentguard._base.logs import log_once
from agentguard._budgets.meters import (
    NONE,
    UNLIMITED,
    CallersCaps,
    Change,
    Meter,
    Spend,
    SpendBook,
    caps_among,
    larger,
    show,
    smaller,
    unit_over,
)
from agentguard._budgets.scope import Scope, current_scope
from agentguard._runtime.process import on_fork
from agentguard._telemetry import metrics


class _Lock:
    """Guards every meter. What the garbage collector finds abandoned waits for it, as that may run anywhere."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self.abandoned: deque[Callable[[], object]] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()

    def settle_abandoned(self) -> None:
        with self:
            while self.abandoned:
                self.abandoned.popleft()()


lock = _Lock()
_parents_caps: set[Meter] = set()


def _after_fork() -> None:
    lock.reset()
    scope = current_scope()
    _parents_caps.update(caps_among(payer.meter for payer in (() if scope is None else scope.payers())))


on_fork(in_child=_after_fork)


class Tab:
    def __init__(self, scope: Scope | None) -> None:
        self._scopes = [] if scope is None else list(scope.payers())
        self._caps: list[Meter] = []
        self.upstream: CallersCaps | None = None
        self._books: dict[SpendBook, tuple[str, ...]] = {}
        """The runs around it, each with the keys of its caps."""
        for payer in self._scopes:
            meter = payer.meter
            if payer.spend_book is not None:
                self._books.setdefault(payer.spend_book, ())
            if meter is not None:
                self.upstream = meter.upstream or self.upstream
                if meter.is_cap:
                    self._caps.append(meter)
                    if meter in _parents_caps:
                        log_once('a forked process spends from a copy of its parent\'s cap: use isolate="process"')
                    if meter.book is not None:
                        self._books[meter.book] = (*self._books.get(meter.book, ()), meter.key)

    def caps(self) -> list[Meter]:
        return self._caps if self.upstream is None else self._caps + self.upstream.caps()

    async def commit(self) -> None:
        for book, keys in self._books.items():
            if keys:
                await book.commit()

    def apply(self, change: Change, holders: tuple[object, ...] = (), *, must_fit: bool = False) -> bool:
        """Call with the lock held. Returns false if another process has taken the room meanwhile."""
        if self.upstream is not None and not self.upstream.apply(change, must_fit):
            return False
        if change.spent:
            if self.upstream is None:
                metrics.spent(change.spent.tokens, change.spent.dollars, change.model)
            for scope in self._scopes:
                meter = scope.meter = scope.meter or Meter()
                meter.spent += change.spent
                meter.input_tokens += change.input_tokens
                meter.output_tokens += change.output_tokens
        for cap in self._caps:
            cap.held += change.held
            cap.kept += change.kept
            cap.holds += change.holds
            cap.parties += change.parties
            for holder in holders:
                cap.holders[holder] += change.holds
                if not cap.holders[holder]:
                    del cap.holders[holder]
            if cap.waiters and change.holds <= 0 and change.parties <= 0:
                wake_first(cap)
        # A hold counts as spent in the journal, as that is what it becomes if the process dies.
        if self._books and (amount := change.spent + change.held):
            for book, keys in self._books.items():
                book.note_spend(keys, amount)
        return True


def wake_first(cap: Meter) -> None:
    """Each waiter wakes the next as it leaves, so that a settlement does not wake a thousand."""
    if cap.waiters:
        next(iter(cap.waiters.values()))()


def title(cap: Meter) -> str:
    return f"budget {cap.path!r}" if cap.path else "a budget"


def exceeded(cap: Meter, what: str, need: Spend, room: Spend) -> SpendExceeded:
    unit = unit_over(need, room) or "dollars"
    limit, spent, needed, left = (getattr(amount, unit) for amount in (cap.limit, cap.spent, need, room))
    message = f"{title(cap)} cannot afford {what}, which needs {show(unit, needed)}: "
    message += f"it has spent {show(unit, spent)} of {show(unit, limit)}"
    if (promised := round(limit - spent - left, 12)) > 0:
        message += f", and {show(unit, promised)} more is held for other requests and last turns"
    return SpendExceeded(f"{message}.", path=cap.path, unit=unit, limit=limit, spent=spent)


def _current_caps() -> list[Meter]:
    scope = current_scope()
    return [] if scope is None else caps_among(payer.meter for payer in scope.payers())


def is_capped() -> bool:
    """Whether a cap on tokens or dollars applies here."""
    return bool(_current_caps())


def spend_left() -> Spend:
    """What the tightest caps have not spent. A unit with no cap is infinite."""
    left = UNLIMITED
    for cap in _current_caps():
        left = smaller(left, cap.limit - cap.spent)
    return larger(NONE, left)
