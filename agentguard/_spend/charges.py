"""Spending that is not a model request: charges by hand, and work done in another process or service."""

import threading
from collections.abc import Mapping
from functools import partial
from math import floor, inf, isfinite
from types import TracebackType
from typing import Self

from agentguard._base.logs import log_once
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.handle import Budget
from agentguard._budgets.meters import (
    NONE,
    UNITS,
    UNLIMITED,
    Change,
    Meter,
    Spend,
    checked,
    larger,
    smaller,
    unit_over,
)
from agentguard._budgets.scope import Scope
from agentguard._runtime.loop import native_loop
from agentguard._spend.claims import SpendClaim
from agentguard._spend.tab import Tab, exceeded, lock


def spend(*, tokens: int | None = None, dollars: float | None = None) -> None:
    """Charge the enclosing budgets for something that no guard sees, such as a paid tool.

    Call it before the paid call, inside the step that makes it, so that a replay is not charged again.

    Args:
        tokens: Tokens to charge.
        dollars: US dollars to charge.

    Raises:
        SpendExceeded: The charge would pass a cap. Nothing is charged.
    """
    if tokens is None and dollars is None:
        raise TypeError("spend() needs tokens= or dollars=")
    amount = checked(tokens, dollars, NONE)
    for unit in UNITS:
        if not isfinite(getattr(amount, unit)):
            raise ValueError(f"{unit} must be finite")
    claim = _ChargeClaim(amount)
    drive(claim.granted())
    drive(claim.tab.commit())


class _ChargeClaim(SpendClaim[None]):
    is_party = False

    def __init__(self, amount: Spend) -> None:
        super().__init__(inf if native_loop() is None else 0)  # A wait here would stop the event loop.
        self._amount = amount

    def take(self, caps: list[Meter]) -> None:
        for cap in caps:
            if unit_over(self._amount, cap.free):
                self.wait_if_it_helps(cap, self._amount)
                raise exceeded(cap, "a charge", self._amount, cap.free)
        self.apply(Change(spent=self._amount))


class WorkerTab:
    """The calling process's side of an isolated step's spending."""

    def __init__(self, scope: Scope) -> None:
        self._tab = Tab(scope)
        self._open = Change()
        self._holders = (threading.get_ident(),)  # The worker cannot settle while this thread is blocked.

    def answer(self, change: Change | None = None, must_fit: bool = False) -> list[Meter] | bool:
        """Answer a question of ``meters.CallersCaps``."""
        return self.caps() if change is None else self.apply(change, must_fit)

    def caps(self) -> list[Meter]:
        with lock:
            return [cap.copy_for_worker() for cap in self._tab.caps()]

    def apply(self, change: Change, must_fit: bool) -> bool:
        with lock:
            need = change.spent + change.held + change.kept
            if must_fit and any(unit_over(need, cap.free) for cap in self._tab.caps()):
                return False
            if not self._tab.apply(change, self._holders, must_fit=must_fit):
                return False
            self._open.held += change.held
            self._open.kept += change.kept
            self._open.holds += change.holds
            self._open.parties += change.parties
        if must_fit and (change.spent or change.held):
            drive(self._tab.commit())
        return True

    def close(self) -> None:
        """The call has ended. Requests that the worker left unsettled count at their holds."""
        with lock:
            left, self._open = self._open, Change()
            ending = Change(left.held, NONE - left.held, NONE - left.kept, -left.holds, -left.parties)
            self._tab.apply(ending, self._holders)


_MAX_SPENDERS = 10_000
_spenders: set[str] = set()
"""The names of remote work that has reported spending something."""


class _ShareClaim(SpendClaim[dict[str, float]]):
    def take(self, caps: list[Meter]) -> dict[str, float]:
        share = UNLIMITED
        for cap in caps:
            free, parts = larger(NONE, cap.free), max(1, cap.parties) + 1
            tokens = floor(free.tokens / parts) if isfinite(free.tokens) else inf
            share = smaller(share, Spend(tokens, round(free.dollars / parts, 12)))
        lent: dict[str, float] = {unit: amount for unit in UNITS if isfinite(amount := getattr(share, unit))}
        self.apply(Change(held=Spend(**lent), holds=1, parties=1))
        return lent


class Loan:
    """A share of the caps that is held while another service works. See ``lend_spend``.

    Args:
        name: What is called.

    Attributes:
        caps: What the other side may spend, as ``tokens`` and ``dollars``. A unit with no cap is left out.
    """

    def __init__(self, name: str) -> None:
        self.caps: dict[str, float] = {}
        self._name = name
        self._claim = _ShareClaim()
        self._amount = NONE
        self._settled = False

    def settle(self, report: object) -> None:
        """Charge what the other side spent.

        Args:
            report: What ``spend_report`` gave there, or None if the other side reports nothing.
        """
        amounts = read_caps(report)
        if not amounts:
            self._warn("reports no spending")
        elif any(amounts.values()) and len(_spenders) < _MAX_SPENDERS:
            _spenders.add(self._name)
        self._end(Spend(**amounts))

    def _warn(self, problem: str) -> None:
        if self.caps and not self._settled:
            log_once(f"{self._name} {problem}, so whatever it spends is not counted against the caps here")

    def _end(self, spent: Spend) -> None:
        with lock:
            if not self._settled:
                self._settled = True
                held = Change(spent, NONE - self._amount, holds=-1, parties=-1) if self.caps else Change(spent)
                self._claim.tab.apply(held, self._claim.holders)

    def __enter__(self) -> Self:
        return drive(self.__aenter__())

    async def __aenter__(self) -> Self:
        if self._claim.tab.caps():
            self.caps = await self._claim.granted()
            self._amount = Spend(**self.caps)
            await self._claim.commit(partial(self._end, NONE))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # Most tools spend nothing, and one timeout of theirs must not use up a share of the cap.
        if self._name not in _spenders:
            self._warn("did not answer, and has never reported spending")
        self._end(self._amount if self._name in _spenders else NONE)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.__exit__(kind, error, traceback)


def lend_spend(name: str) -> Loan:
    """Hold a fair share of the caps for a call to another service, as ``with`` or ``async with``.

    Send ``loan.caps`` with the call, and give the report that comes back to ``loan.settle``. If the block ends with
    no report, work that has reported spending before counts at the whole share. For other work a warning is logged.

    Args:
        name: What is called, such as ``"Celery task 'summarise'"``.
    """
    return Loan(name)


def spend_report(budget: Budget) -> dict[str, float]:
    """What a budget has spent, in a form that can be sent as JSON and given to ``Loan.settle``.

    Args:
        budget: The budget that the caller's work ran in.
    """
    return {"tokens": budget.spent.tokens, "dollars": budget.spent.dollars}


def read_caps(received: object) -> dict[str, float]:
    """Turn a loan's ``caps``, as received, into keywords for ``budget()``.

    Args:
        received: Anything. Values that are missing or malformed are left out.
    """
    amounts: dict[str, float] = {}
    for unit in UNITS:
        value = received.get(unit) if isinstance(received, Mapping) else None
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53:
            amounts[unit] = int(value) if unit == "tokens" else value
    return amounts
