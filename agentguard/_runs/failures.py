"""Which failures replay: those that the run has acted on.

An effect pins every failure before it, whichever task it was in, since any of them may have decided it. A failure that
then escapes its step, item, node or run decided nothing after all, unless a task that knew of it made an effect.
"""

import time
from collections.abc import Callable, Iterable

from agentguard._base.errors import CheckpointError, OutcomeUnknown, RunCancelled, RunLocked, leaves
from agentguard._budgets.context import is_pause
from agentguard._runs import records, tasks
from agentguard._runs.records import CANCELLED, PinId, Record
from agentguard._runs.trails import NAMED, Branch, Failure, FailureChain

_NEVER_PINNED = (CheckpointError, OutcomeUnknown, RunCancelled, RunLocked)
_MARK = "_agentguard_failure"
_RECENT = 16


def can_be_pinned(error: BaseException) -> bool:
    return not any(isinstance(leaf, _NEVER_PINNED) or is_pause(leaf) for leaf in leaves(error))


class Failures:
    """The failures and the provisional results of one session."""

    def __init__(self, record: Callable[[Record], None]) -> None:
        self._record = record
        self._unacted: dict[PinId, Failure] = {}
        self._by_number: dict[int, Failure] = {}
        self._by_group: dict[bytes, dict[Failure, None]] = {}
        self.provisional: dict[bytes, None] = {}
        """The provisional results handed out since the last effect."""
        self.incomplete = False
        """Whether a scan or a plan has ended with work left since then."""
        self.acts = 0
        self.open_streams: dict[object, set[Callable[[], None]]] = {}
        """For each task that has been given a stream's items since its last effect, what saves them."""

    def add(self, failure: Failure, branch: Branch, error: BaseException, since: int) -> None:
        """``since`` is the number at which the call that failed began."""
        failure.causes = [cause for cause in self._carried_by(error, since) if cause.pinned]
        vars(error)[_MARK] = failure.number  # vars() passes a frozen dataclass's guard.
        self._by_number[failure.number] = failure
        self._by_group.setdefault(failure.group, {})[failure] = None
        if not failure.pinned:
            self._unacted[failure.pin_id] = failure
        boundary = _boundary(branch)
        if failure.task is not boundary.task:
            boundary.others_failures = boundary.others_failures or []
            boundary.others_failures.append(failure)
        if failure.pin.kind == CANCELLED:
            boundary.cancellations = boundary.cancellations or []
            boundary.cancellations.append(failure)

    def acted_on(self) -> None:
        """The failures and provisional results so far have had consequences, so they must replay from now on."""
        self.acts += 1
        if self.provisional:
            calls, self.provisional = tuple(self.provisional), {}
            self._record((records.PINNED, calls))
        if self._unacted:
            failures, self._unacted = self._unacted, {}
            for failure in failures.values():
                failure.pinned = True
                self._record((records.PIN, *failure.pin_id, *failure.pin))
        if self.incomplete:
            self.incomplete = False
            self._record((records.INCOMPLETE, time.time()))

    def follow(self, chain: FailureChain, branch: Branch, task: object) -> None:
        """``task`` is making or replaying an effect: note the failures and the items that it knows of."""
        for save_items in self.open_streams.pop(task, ()):
            save_items()
        while chain is not None and not chain[0].followed:
            chain[0].followed, chain = True, chain[1]
        boundary = _boundary(branch)
        if others := boundary.others_failures:
            # Tasks hand their errors up, to the one that began the branch.
            is_home = task is boundary.task
            start = 0 if is_home else max(0, len(others) - _RECENT)
            for failure in others[start:]:
                collected = tasks.error_was_collected(failure.task)
                failure.followed |= is_home if collected is None else collected
            others[start:] = [failure for failure in others[start:] if not failure.followed]

    def escaped(self, error: BaseException, branch: Branch) -> None:
        """An error has left a step, an item, a node or the run, and has cancelled whatever ran beside it."""
        failures = [*self._carried_by(error, branch.number), *(branch.cancellations or ())]
        self._unpin([failure for failure in failures if not failure.followed], None)

    def ended_session(self, error: BaseException | None) -> tuple[PinId, ...]:
        """Returns the pins that a task engine's retry is to lift."""
        causes = _with_causes(self._carried_by(error, 0)) if error is not None else []
        # The session was cancelled from outside, as on Ctrl-C, which will not happen again at that point.
        if error is not None and not isinstance(error, Exception):
            self._unpin([failure for failure in causes if failure.pin.kind == CANCELLED], None)
        return tuple(failure.pin_id for failure in causes if failure.pinned)

    def retried(self, error: BaseException, call: bytes, branch: Branch) -> None:
        """``call`` starts over because of ``error``, so the calls that caused it are made again."""
        self._unpin([*_with_causes(self._carried_by(error, branch.number)), *(branch.cancellations or ())], call)
        self._unpin([failure for failure in self._by_group.get(call, ()) if not failure.pinned], None)

    def superseded(self, pin_id: PinId) -> None:
        """A call that had failed has been made again, or has got its fallback's value."""
        if (failure := self._unacted.get(pin_id)) is not None:
            self._unpin([failure], None)

    def drop_inside(self, group: bytes) -> None:
        """A call has its final result, so nothing inside it will be met again."""
        if group in self._by_group:
            self._unpin(_with_causes(self._by_group.pop(group)), None)

    def _unpin(self, failures: list[Failure], within: bytes | None) -> None:
        if pins := tuple(failure.pin_id for failure in failures if failure.pinned):
            self._record((records.UNPIN, pins, within))
        for failure in failures:
            failure.pinned = False
            self._by_number.pop(failure.number, None)
            self._by_group.get(failure.group, {}).pop(failure, None)
            if self._unacted.get(failure.pin_id) is failure:
                del self._unacted[failure.pin_id]

    def _carried_by(self, error: BaseException, since: int) -> list[Failure]:
        """The failures that an error is, wraps, holds as a group, or was raised in the handling of.

        Those from before ``since`` are left out: all that is called from an ``except`` block has its error as context.
        """
        errors, seen = [error], {id(error)}
        for each in errors:
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            for other in (each.__cause__, each.__context__, *members):
                if other is not None and id(other) not in seen:
                    seen.add(id(other))
                    errors.append(other)
        numbers = (vars(each).get(_MARK, -1) for each in errors)
        return [self._by_number[number] for number in numbers if number >= since and number in self._by_number]


def _boundary(branch: Branch) -> Branch:
    """The nearest step, item, node or run. An error that leaves a named branch has not escaped."""
    while branch.outer is not None and branch.labels[-1][:1] == NAMED:
        branch = branch.outer
    return branch


def _with_causes(failures: Iterable[Failure]) -> list[Failure]:
    found = list(failures)
    seen = set(found)
    for failure in found:
        found += [cause for cause in failure.causes if cause not in seen]
        seen.update(failure.causes)
    return found
