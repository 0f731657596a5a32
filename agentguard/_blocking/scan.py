"""``sync.scan``. The items are drawn, and the callbacks are called, in the caller's own thread."""

import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TypeVar

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._blocking.portal import Portal
from agentguard._blocking.steps import as_async
from agentguard._budgets.context import NOTHING
from agentguard._budgets.protocols import Slots
from agentguard._isolation.caller import BlockedCaller
from agentguard._steps import scan as async_scan
from agentguard._steps.decorator import options_of
from agentguard._steps.scan import ScanResult

if TYPE_CHECKING:
    from agentguard._predictor.simulation import Promise

Item = TypeVar("Item")
Value = TypeVar("Value")


def scan(
    step: Callable[[Item], Value],
    items: Iterable[Item],
    *,
    concurrency: int = 8,
    reserve: Seconds | None = None,
    pool: Slots | None = None,
    on_progress: Callable[[int, int | None], object] | None = None,
    on_promise: "Callable[[Promise], object] | None" = None,
    refuse_hopeless: bool = False,
    label: Callable[[Item], str] | None = None,
) -> ScanResult[Item, Value]:
    """Run ``step(item)`` for each item, several at a time in threads, and stop ahead of the deadline.

    Args:
        step: A blocking step, or any plain function. One with ``isolate="inline"`` takes one item at a time.
        items: A collection or an iterator. It is read in the caller's thread.
        concurrency: How many items run at once.
        reserve: How long before the deadline to stop. By default a tenth of the time left, and at most 2 s.
        pool: A pool whose slots the items take.
        on_progress: Called in the caller's thread, with how many items have ended and their total if it is known.
        on_promise: Called in the caller's thread with when the scan will end, once the step has a history.
        refuse_hopeless: Start nothing if the scan has under a 5% chance of finishing.
        label: Gives the text that a run saves with an item's calls, for ``inspect_run``.

    Returns:
        What is done, what failed and what is left.
    """
    checks.function("step", step)
    if (options_of(step) or {}).get("isolate") == "inline":
        concurrency = min(checks.count("concurrency", concurrency), 1)
    with Portal() as portal:
        source: Iterable[Item] | AsyncIterator[Item] = items
        if isinstance(items, Iterable) and not isinstance(items, str | bytes | list | tuple | range):
            source = list(items) if isinstance(items, Sized) else _drawn_by(portal.caller, iter(items))
        return portal.call(
            lambda: async_scan.scan(
                as_async(step),
                source,
                concurrency=concurrency,
                reserve=reserve,
                pool=pool,
                on_progress=_told_to(portal.caller, on_progress),
                on_promise=_told_to(portal.caller, on_promise),
                refuse_hopeless=refuse_hopeless,
                label=label,
            )
        )


def _told_to(caller: BlockedCaller, callback: Callable[..., object] | None) -> Callable[..., object] | None:
    return functools.partial(caller.tell, callback) if callable(callback) else callback


async def _drawn_by(caller: BlockedCaller, items: Iterator[Item]) -> AsyncIterator[Item]:
    while (item := await caller.call(lambda: next(items, NOTHING))) is not NOTHING:
        yield item
