"""``scan()``: one step over many items, with whatever is done when time runs out."""

import functools
import inspect
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sized
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.api import beat, check
from agentguard._budgets.context import NOTHING
from agentguard._budgets.protocols import Slots
from agentguard._budgets.scope import Scope, current, current_scope, internal_scope, join_path, nobody_asked_for
from agentguard._steps.decorator import spec_of
from agentguard._steps.options import margin_before
from agentguard._steps.scan_worker import ScanWorker, Unstated, require_stated
from agentguard._steps.twins import async_twin
from agentguard._telemetry.events import Degraded, emit

if TYPE_CHECKING:
    from agentguard._predictor.simulation import Promise
    from agentguard._steps.journaling import ScanBranches

Item = TypeVar("Item")
Value = TypeVar("Value")

YIELD_EVERY = 0.005
"""Replayed items never wait, so the scan lets the event loop turn this often."""


@dataclass(frozen=True, slots=True)
class ScanResult(Generic[Item, Value]):
    """What became of a scan's items. Each list is in input order.

    Attributes:
        done: The items that returned, each with its value.
        failed: The items that raised, each with its error.
        pending: The items that were cut off or not reached.
        complete: Whether every item is done.
    """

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
    on_promise: "Callable[[Promise], object] | None" = None,
    refuse_hopeless: bool = False,
    label: Callable[[Item], str] | None = None,
) -> ScanResult[Item, Value]:
    """Run ``step(item)`` for each item, and return what is done a little before the deadline.

    In a resumable run each item is a branch, and a resumed scan goes on with the items that failed or were pending.

    Args:
        step: A step, or an async function that calls steps.
        items: They are drawn lazily. What was not drawn from a source with no length is left unread.
        concurrency: How many items run at once.
        reserve: How long before the deadline to stop. By default a tenth of the time left, and at most 2 seconds.
        pool: A ``Pool`` for the step to take its slots from.
        on_progress: Called as each item ends, with how many have ended and the total, if that is known.
        on_promise: Told when the scan will end, before it starts and as it goes, once the step has a history.
        refuse_hopeless: Start nothing if the scan has under a 5% chance of finishing.
        label: Gives the text that a run saves with an item's calls, for ``inspect_run``. Items are not saved otherwise.
    """
    checks.function("step", step)
    step = async_twin(step) or step
    checks.count("concurrency", concurrency)
    margin = None if reserve is None else checks.seconds("reserve", reserve)
    for name, function in (("on_progress", on_progress), ("label", label)):
        if function is not None:
            checks.function(name, function)
    if isinstance(items, str | bytes) or not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be a collection or an iterator of items, not {type(items).__name__}")
    if pool is not None:
        step = _variant(step, "pool needs a step: give the pool to the @step that this function calls", pool=pool)
    if wants_promise := checks.flag("refuse_hopeless", refuse_hopeless) or on_promise is not None:
        step = _predicted(step, items, on_promise)

    outer = current_scope()
    context = None if outer is None else outer.call
    run = None if context is None else context.run
    spec = spec_of(step)
    if spec is not None and run is not None:
        require_stated(spec)
    scope = internal_scope(optional=True, reserve=margin_before(inf if outer is None else outer.remaining, margin))
    only = None
    has_deadline = outer is not None and outer.deadline != inf
    if spec is not None and (wants_promise or (spec.is_predicted and has_deadline)) and isinstance(items, Sized):
        from agentguard._steps.scan_forecast import ScanForecast

        forecast = ScanForecast(step, items, len(items), concurrency, scope.reserve)
        await forecast.prepare()
        if forecast.announce(on_promise) and refuse_hopeless:
            only = forecast.saved.copy()
        elif on_promise is not None:
            on_progress = forecast.follow(on_promise, on_progress)
    branches = None
    if run is not None and outer is not None:
        from agentguard._steps.journaling import ScanBranches

        branches = ScanBranches(run, step, items, outer)
    scanner = _Scanner(step, items, scope, on_progress, only, branches, label)
    result = None
    try:
        with scope:
            await scanner.run(concurrency)
        if scanner.fatal is not None:
            raise scanner.fatal
        result = scanner.result()
    finally:
        if branches is not None:
            branches.leave(result is not None and result.complete)
    if not result.complete:
        if context is not None:
            context.degrade()
        emit(Degraded(join_path(scope.path, spec.name if spec else "scan"), "incomplete"))
    return result


def _predicted(step: Any, items: object, on_promise: object) -> Any:
    """A variant of the step that keeps a history, which a promise is made from."""
    if on_promise is not None:
        checks.function("on_promise", on_promise)
    if not isinstance(items, Sized):
        raise TypeError(f"on_promise and refuse_hopeless need items with a length, not {type(items).__name__}")
    if (spec := spec_of(step)) is not None and spec.is_predicted:
        return step
    step = _variant(step, "on_promise and refuse_hopeless need a step, or a partial of one")
    spec = spec_of(step)
    assert spec is not None
    spec.is_predicted = True
    return step


def _variant(step: Any, complaint: str, **options: Any) -> Any:
    if isinstance(step, functools.partial):
        return functools.partial(_variant(step.func, complaint, **options), *step.args, **step.keywords)
    # functools.wraps copies with_options to a decorator around a step, and the variant would be without the decorator.
    make = getattr(step, "with_options", None)
    if make is None or make is getattr(getattr(step, "__wrapped__", None), "with_options", None):
        raise TypeError(complaint)
    return make(**options)


class _Scanner(Generic[Item, Value]):
    def __init__(
        self,
        step: Callable[[Item], Awaitable[Value]],
        items: Iterable[Item] | AsyncIterable[Item],
        scope: Scope,
        on_progress: Callable[[int, int | None], object] | None,
        only: set[int] | None,
        branches: "ScanBranches | None",
        label: Callable[[Item], str] | None,
    ) -> None:
        self._branches, self._label = branches, label
        self.fatal: Exception | None = None
        """An error of the scan as a whole, not of one item."""
        self._step = step
        self._scope = scope
        self._on_progress = on_progress
        self._only = only
        """If the scan was refused: the places of the saved items that are still to replay."""
        self._total = len(items) if isinstance(items, Sized) else None
        self._source: Any = iter(items) if isinstance(items, Iterable) else aiter(items)
        self._drawing = None if isinstance(items, Iterable) else anyio.Lock(fast_acquire=True)
        self._exhausted = False
        self._stopping = only is not None and not only
        self._ended = 0
        self._slots: list[Any] = []
        """For each item drawn: its (item, value), or a ``_NotDone``."""
        self._next_turn = 0.0

    async def run(self, concurrency: int) -> None:
        check()
        try:
            async with anyio.create_task_group() as group:
                self._abort = group.cancel_scope.cancel
                self._group, self._workers_left = group, concurrency - 1
                await self._work()
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None  # Only what ends a program, such as Ctrl-C, gets this far.

    async def _work(self) -> None:
        current.set(self._scope)  # Not the worker that started this one.
        scope, slots = internal_scope(), self._slots
        worker = scope.call = ScanWorker(self._scope.call, scope)
        try:
            with scope:
                started_another = False
                while not self._stopping and scope.now() < scope.deadline:
                    item = next(self._source, NOTHING) if self._drawing is None else await self._draw(self._drawing)
                    if item is NOTHING:
                        self._exhausted = True
                        return
                    slots.append(_NotDone(item))
                    if self._only is not None and not self._replays(self._only):
                        continue
                    if not started_another and self._workers_left:
                        # One by one, so that a high concurrency costs nothing on few items.
                        started_another, self._workers_left = True, self._workers_left - 1
                        self._group.start_soon(self._work)
                    await self._run_item(len(slots) - 1, item, worker)
                    if time.monotonic() > self._next_turn:
                        await anyio.lowlevel.checkpoint()
                        self._next_turn = time.monotonic() + YIELD_EVERY
        except Exception as error:
            if not (isinstance(error, BudgetExceeded) and scope.expired):
                self.fatal = self.fatal or error
                self._abort()

    def _replays(self, only: set[int]) -> bool:
        place = len(self._slots) - 1
        saved = place in only
        only.discard(place)
        self._stopping |= not only
        return saved

    async def _draw(self, lock: anyio.Lock) -> Any:
        async with lock:
            return await anext(self._source, NOTHING)

    async def _run_item(self, index: int, item: Item, worker: ScanWorker) -> None:
        worker.unknown, branch = None, None
        if self._branches is not None:
            branch = self._branches.enter(item, None if self._label is None else str(self._label(item)))
        awaitable = None
        try:
            try:
                awaitable = self._step(item)
                self._slots[index] = item, await awaitable
            except BaseException as error:
                if self._branches is not None and branch is not None:
                    self._branches.item_failed(branch, error)
                raise
        except Exception as error:
            if awaitable is not None and not inspect.isawaitable(awaitable):
                raise TypeError("scan needs a step or an async function: wrap this one with @step") from None
            if isinstance(error, Unstated) or (worker.run is not None and worker.run.is_broken):
                raise
            if isinstance(error, BudgetExceeded) and (worker.out_of_time or self._scope.expired):
                self._slots[index].error = worker.unknown
                self._stopping = True
                return
            self._slots[index].error = error
        except BaseException as error:
            if not nobody_asked_for(error):
                self._slots[index].error = worker.unknown
                raise
            self._slots[index].error = failure = RuntimeError("the item awaited something that had been cancelled")
            failure.__cause__ = error
        # The items after it would each get a sliver of the time left, and fall back too.
        self._stopping |= worker.out_of_time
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
