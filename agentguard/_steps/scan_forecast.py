"""Looks ahead for a call or a scan: how long it will take, and whether the time left is enough."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence, Set, ValuesView
from itertools import islice
from math import ceil, inf
from typing import Any, Protocol, runtime_checkable

from agentguard._budgets.api import remaining
from agentguard._budgets.protocols import Slots, Work
from agentguard._budgets.scope import Scope, current_scope, join_path, work_inside
from agentguard._learning import live
from agentguard._predictor.simulation import MOST_PLAYED, PartDuration, Promise, promise_row
from agentguard._steps.admission import HOPELESS, UNLIKELY, describe
from agentguard._steps.attempt import Attempt
from agentguard._steps.decorator import spec_of
from agentguard._steps.journaling import Preview
from agentguard._steps.options import Spec, margin_before
from agentguard._telemetry.events import SlaRisk, emit

ROOMY = 2.0
"""With this many times its predicted length left, work is at no risk worth working out."""
RENEWALS = 20

OnProgress = Callable[[int, int | None], object]


@runtime_checkable
class Gauged(Protocol):
    """Slots that can say what new work should expect of them."""

    def slots_for(self, priority: int) -> int: ...
    def expected_wait(self, priority: int) -> float: ...


def time_for(reserve: float | None) -> float:
    """The seconds that work has if it stops ahead of the deadline."""
    left = remaining()
    return left if left == inf else max(0.0, left - margin_before(left, reserve))


def warn_of(path: str, promise: Promise | None) -> bool:
    """Emit ``SlaRisk`` if the deadline is unlikely to be made, and return whether it is hopeless."""
    if promise is None or promise.chance >= UNLIKELY:
        return False
    emit(SlaRisk(path, promise.expected, promise.remaining, promise.chance))
    return promise.chance < HOPELESS


def _as_called(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Spec, Any, Any]:
    """What reaches the step itself, past any partial and with the receiver of a method."""
    while isinstance(step, functools.partial):
        step, args, kwargs = step.func, (*step.args, *args), {**step.keywords, **kwargs}
    spec, bound = step._agentguard_step  # The mark that the decorator leaves on a function.  # noqa: SLF001
    return spec, (*bound, step.__self__, *args) if inspect.ismethod(step) else (*bound, *args), kwargs


def work_of(step: object, args: tuple[object, ...], kwargs: dict[str, object], outer: Scope | None) -> Work:
    return describe(*_as_called(step, args, kwargs), outer)


def work_running_in(scope: Scope) -> Work | None:
    """If it is the scope of a step's attempt that keeps a history."""
    attempt = scope.call
    return attempt.work if isinstance(attempt, Attempt) and attempt.scope is scope else None


def backlog_of(pool: Slots | None, priority: int) -> float:
    """About how long new work would wait for a slot."""
    return pool.expected_wait(priority) if isinstance(pool, Gauged) else 0.0


class ScanForecast:
    """The promises of one scan of a step over ``total`` items."""

    def __init__(self, step: object, items: object, total: int, concurrency: int, reserve: float | None) -> None:
        spec = spec_of(step)
        assert spec is not None
        self._step, self._spec, self._total, self._outer = step, spec, total, current_scope()
        self._any_call = work_inside(self._outer, spec.name)
        self._any_call.origin = spec.origin
        self._reserve = margin_before(remaining(), reserve)
        self._slots = (
            min(concurrency, spec.pool.slots_for(spec.priority)) if isinstance(spec.pool, Gauged) else concurrency
        )
        # Reading any other source could use it up, or set off the work of producing its items.
        self._items = items if isinstance(items, Sequence | Set | Mapping | ValuesView) else None
        self.saved = self._saved_places()
        """The places of the items that an earlier session of the run has finished."""

    async def prepare(self) -> None:
        await live.prepare(self._any_call)

    def _saved_places(self) -> set[int]:
        run = self._outer.call.run if self._outer and self._outer.call else None
        if run is None or self._items is None or not (preview := Preview(run)).has_results:
            return set()
        calls = (_as_called(self._step, (item,), {}) for item in self._items)
        return {place for place, call in enumerate(calls) if preview.is_saved(*call)}

    def _left(self) -> float:
        return inf if self._outer is None else max(0.0, self._outer.remaining - self._reserve)

    def _to_do(self, ended: int) -> tuple[list[PartDuration], int] | None:
        """How many items there are from place ``ended`` on, after the durations of an even selection of them."""
        spec = self._spec
        count = self._total - ended - sum(place >= ended for place in self.saved)
        if self._items is not None and (spec.size or spec.tenant or spec.features):
            to_do = (item for place, item in enumerate(self._items) if place >= ended and place not in self.saved)
            chosen = islice(to_do, 0, None, max(1, ceil(count / MOST_PLAYED)))
            works = [work_of(self._step, (item,), {}, self._outer) for item in chosen]
        else:
            works = [self._any_call]
        sample = []
        for work in works:
            if (estimate := live.forecast(work)) is None:
                return None
            sample.append(PartDuration.of(spec.name, estimate))
        return sample, count

    def promise(self, ended: int = 0, *, only_if_tight: bool = False) -> Promise | None:
        """None while the step has no history."""
        if (to_do := self._to_do(ended)) is None:
            return None
        (sample, count), left = to_do, self._left()
        delay = 0.0 if ended else backlog_of(self._spec.pool, self._spec.priority)
        longest = max((duration.mean for duration in sample), default=0.0)
        if only_if_tight and left > ROOMY * (delay + longest * (1 + count / self._slots)):
            return None
        return promise_row(sample, count, self._slots, left, delay)

    def announce(self, on_promise: Callable[[Promise], object] | None) -> bool:
        """Before the start. Returns whether the scan is hopeless."""
        promise = self.promise(only_if_tight=on_promise is None)
        if promise is not None and on_promise is not None:
            on_promise(promise)
        return warn_of(join_path(self._outer.path if self._outer else "", self._spec.name), promise)

    def follow(self, on_promise: Callable[[Promise], object], on_progress: OnProgress | None) -> OnProgress:
        """Return an ``on_progress`` that also renews the promise now and then."""
        every = ceil(self._total / RENEWALS)

        def progressed(ended: int, total: int | None) -> None:
            if on_progress is not None:
                on_progress(ended, total)
            if ended % every == 0 and (promise := self.promise(ended)) is not None:
                on_promise(promise)

        return progressed
