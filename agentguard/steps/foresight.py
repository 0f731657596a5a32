"""Looks ahead for a call or a scan: how long it will take, and whether the time left is enough."""

import functools
import inspect
from collections.abc import Iterable, Mapping, MappingView, Sequence, Set
from itertools import islice
from typing import Any

from agentguard._errors import CheckpointError
from agentguard.budgets.api import remaining
from agentguard.budgets.protocols import Slots, Work
from agentguard.budgets.scope import Budget, current_budget, work_inside
from agentguard.checkpoints.entries import Branch
from agentguard.checkpoints.records import FINAL
from agentguard.prediction import live
from agentguard.prediction.promises import MOST_PLAYED, Duration, Promise, promise_row
from agentguard.steps.admission import HOPELESS, UNLIKELY, describe
from agentguard.steps.decorator import spec_of
from agentguard.steps.identity import Identifier
from agentguard.steps.options import Spec, margin_before
from agentguard.telemetry.events import SlaRisk, emit


def time_for(reserve: float | None) -> float:
    """The seconds that work has if it stops ahead of the deadline."""
    left = remaining()
    return left if left == float("inf") else max(0.0, left - margin_before(left, reserve))


def warn_of(path: str, promise: Promise | None) -> bool:
    """Emit ``SlaRisk`` if the deadline is unlikely to be made, and return whether it is hopeless."""
    if promise is None or promise.chance >= UNLIKELY:
        return False
    emit(SlaRisk(path, promise.expected, promise.remaining, promise.chance))
    return promise.chance < HOPELESS


def scratch_copy(branch: Branch) -> Branch:
    """A place to work out the keys that calls would get, without counting them as made."""
    copy = Branch(branch.journal, branch.entry, branch.key, branch.scope)
    copy.counts = branch.counts.copy()
    return copy


def _as_called(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Spec, Any, Any]:
    """What reaches the step itself, past any partial and with the receiver of a method."""
    while isinstance(step, functools.partial):
        step, args, kwargs = step.func, (*step.args, *args), {**step.keywords, **kwargs}
    spec, bound = step._agentguard_step
    return spec, (*bound, step.__self__, *args) if inspect.ismethod(step) else (*bound, *args), kwargs


def work_of(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Budget | None) -> Work:
    return describe(*_as_called(step, args, kwargs), outer)


def backlog_of(pool: Slots | None, priority: int) -> float:
    """About how long new work would wait for a slot."""
    expected_wait = getattr(pool, "expected_wait", None)
    return 0.0 if expected_wait is None else float(expected_wait(priority))


class ScanOutlook:
    """The promises of one scan of a step over ``total`` items."""

    def __init__(self, step: Any, items: object, total: int, concurrency: int) -> None:
        spec = spec_of(step)
        assert spec is not None
        self._step, self._spec, self._total, self._outer = step, spec, total, current_budget()
        self._slots = min(concurrency, getattr(spec.pool, "slots", concurrency))
        # Reading any other source could use it up, or set off the work of producing its items.
        self._items: Iterable[Any] | None = items if isinstance(items, Sequence | Set | Mapping | MappingView) else None  # type: ignore[assignment]
        self.saved = self._saved_places()
        """The places of the items that an earlier session of the run has finished."""

    async def prepare(self) -> None:
        await live.prepare(work_inside(self._outer, self._spec.name))

    def _saved_places(self) -> set[int]:
        branch = self._outer and self._outer.frame and self._outer.frame.branch
        if not branch or self._items is None or not (results := branch.journal.state.results):
            return set()
        identifier, branch, saved = Identifier(self._spec), scratch_copy(branch), set()
        for place, item in enumerate(self._items):
            _, args, kwargs = _as_called(self._step, (item,), {})
            try:
                found = results.get(identifier.enter(branch, args, kwargs, True, "").key)
            except CheckpointError:
                continue  # The item's own call will say so.
            if found is not None and found[0] == FINAL:
                saved.add(place)
        return saved

    def promise(self, left: float, ended: int = 0) -> Promise | None:
        """For the items from place ``ended`` on. None while the step has no history."""
        spec = self._spec
        count = self._total - ended - sum(place >= ended for place in self.saved)
        if self._items is not None and (spec.size or spec.tenant or spec.features):
            to_do = (item for place, item in enumerate(self._items) if place >= ended and place not in self.saved)
            chosen = islice(to_do, 0, None, max(1, -(-count // MOST_PLAYED)))
            works = [work_of(self._step, (item,), {}, self._outer) for item in chosen]
        else:
            works = [work_inside(self._outer, spec.name)]
            works[0].priority = spec.priority
        sample = []
        for work in works:
            if (estimate := live.forecast(work)) is None:
                return None
            sample.append(Duration.of(spec.name, estimate))
        delay = 0.0 if ended else backlog_of(spec.pool, spec.priority)
        return promise_row(sample, count, self._slots, left, delay)
