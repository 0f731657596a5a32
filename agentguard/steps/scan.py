"""``scan()``: one step over many items, with whatever is done when time runs out."""

import inspect
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sized
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from agentguard import _options
from agentguard._errors import BudgetExceeded
from agentguard._options import Seconds
from agentguard.budgets.api import beat, check
from agentguard.budgets.frames import NOTHING
from agentguard.budgets.protocols import Slots
from agentguard.budgets.scope import Budget, current, current_budget
from agentguard.steps.decorator import spec_of
from agentguard.steps.lanes import Lane, Unstated, require_stated
from agentguard.steps.options import margin_before
from agentguard.telemetry.events import Degraded, emit

Item = TypeVar("Item")
Value = TypeVar("Value")

YIELD_EVERY = 0.005
"""Replayed items never wait, so the scan lets the event loop turn this often."""


@dataclass(frozen=True, slots=True)
class ScanResult(Generic[Item, Value]):
    """Each list is in input order. ``complete`` says that every item is done."""

    done: list[tuple[Item, Value]]
    failed: list[tuple[Item, Exception]]
    pending: list[Item]
    complete: bool


async def scan(
    step: Callable[[Item], Awaitable[Value]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    concurrency: int = 8,
    reserve: Seconds | None = None,
    pool: Slots | None = None,
    on_progress: Callable[[int, int | None], object] | None = None,
) -> ScanResult[Item, Value]:
    """Run ``step(item)`` for each item, ``concurrency`` at a time, and stop ahead of the deadline.

    It stops by ``reserve``, or else a tenth of the time left and at most 2 s. Items are drawn lazily; what was not
    drawn from an unsized source is left unread. ``on_progress(ended, total)`` is called as each item ends.
    """
    _options.function("step", step)
    _options.count("concurrency", concurrency)
    margin = None if reserve is None else _options.seconds("reserve", reserve)
    if on_progress is not None:
        _options.function("on_progress", on_progress)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be a collection or an iterator of items, not {type(items).__name__}")
    if pool is not None:
        if not hasattr(step, "with_options"):
            raise TypeError("pool needs a step: give the pool to the @step that this function calls")
        step = step.with_options(pool=pool)

    outer = current_budget()
    frame = outer and outer.frame
    spec = spec_of(step)
    if spec is not None and frame and frame.branch:
        require_stated(spec)
    scope = Budget()
    scope.optional = scope.quiet = True
    scope.reserve = margin_before(inf if outer is None else outer.remaining, margin)
    scanner = _Scanner(step, items, scope, on_progress)
    with scope:
        await scanner.run(concurrency)
    if scanner.fatal is not None:
        raise scanner.fatal
    result = scanner.result()
    if not result.complete:
        if frame:
            frame.degrade()
        emit(Degraded("/".join(filter(None, (scope.path, spec.name if spec else "scan"))), "incomplete"))
    return result


class _Scanner(Generic[Item, Value]):
    def __init__(
        self,
        step: Callable[[Item], Awaitable[Value]],
        items: Iterable[Item] | AsyncIterable[Item],
        scope: Budget,
        on_progress: Callable[[int, int | None], object] | None,
    ) -> None:
        self.fatal: Exception | None = None
        """An error of the scan as a whole, not of one item."""
        self._step = step
        self._scope = scope
        self._on_progress = on_progress
        self._total = len(items) if isinstance(items, Sized) else None
        self._source: Any = iter(items) if isinstance(items, Iterable) else aiter(items)
        self._drawing = None if isinstance(items, Iterable) else anyio.Lock(fast_acquire=True)
        self._exhausted = False
        self._stopping = False
        self._ended = 0
        self._slots: list[Any] = []
        """For each item drawn: its (item, value), or a ``_NotDone``."""
        self._next_turn = 0.0

    async def run(self, concurrency: int) -> None:
        check()
        async with anyio.create_task_group() as group:
            self._abort = group.cancel_scope.cancel
            self._group, self._lanes_left = group, concurrency - 1
            await self._work()

    async def _work(self) -> None:
        current.set(self._scope)  # Not the lane that started this one.
        scope, slots = Budget(), self._slots
        lane = scope.lane = Lane()
        scope.quiet = True
        try:
            with scope:
                started_another = False
                while not self._stopping and scope.now() < scope.deadline:
                    item = next(self._source, NOTHING) if self._drawing is None else await self._draw(self._drawing)
                    if item is NOTHING:
                        self._exhausted = True
                        return
                    slots.append(_NotDone(item))
                    if not started_another and self._lanes_left:
                        # One by one, so that a high concurrency costs nothing on few items.
                        started_another, self._lanes_left = True, self._lanes_left - 1
                        self._group.start_soon(self._work)
                    await self._run_item(len(slots) - 1, item, lane)
                    if time.monotonic() > self._next_turn:
                        await anyio.lowlevel.checkpoint()
                        self._next_turn = time.monotonic() + YIELD_EVERY
        except Exception as error:
            if not (isinstance(error, BudgetExceeded) and scope.expired):
                self.fatal = self.fatal or error
                self._abort()

    async def _draw(self, lock: anyio.Lock) -> Any:
        async with lock:
            return await anext(self._source, NOTHING)

    async def _run_item(self, index: int, item: Item, lane: Lane) -> None:
        lane.unknown = None
        awaitable = None
        try:
            awaitable = self._step(item)
            self._slots[index] = item, await awaitable
        except Exception as error:
            if awaitable is not None and not inspect.isawaitable(awaitable):
                raise TypeError("scan needs a step or an async function: wrap this one with @step") from None
            if isinstance(error, Unstated) or _run_is_broken(self._scope):
                raise
            if isinstance(error, BudgetExceeded) and (lane.out_of_time or self._scope.expired):
                self._slots[index].error = lane.unknown
                self._stopping = True
                return
            self._slots[index].error = error
        except BaseException:
            self._slots[index].error = lane.unknown
            raise
        # The items after it would each get a sliver of the time left, and fall back too.
        self._stopping |= lane.out_of_time
        self._ended += 1
        beat(self._scope, self._ended, self._total)
        if self._on_progress is not None:
            self._on_progress(self._ended, self._total)

    def result(self) -> ScanResult[Item, Value]:
        done = [slot for slot in self._slots if type(slot) is tuple]
        others = [slot for slot in self._slots if type(slot) is _NotDone]
        failed = [(slot.item, slot.error) for slot in others if slot.error is not None]
        pending = [slot.item for slot in others if slot.error is None]
        sized = self._total is not None and self._drawing is None
        if sized:
            pending.extend(self._source)
        all_drawn = sized or self._exhausted or len(self._slots) == self._total
        return ScanResult(done, failed, pending, all_drawn and not failed and not pending)


class _NotDone:
    __slots__ = ("error", "item")

    def __init__(self, item: Any) -> None:
        self.item = item
        self.error: Exception | None = None


def _run_is_broken(scope: Budget) -> bool:
    branch = scope.frame and scope.frame.branch
    return bool(branch and branch.journal.log.error)
