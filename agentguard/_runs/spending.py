"""What a run has spent, in its journal, so that money does not start afresh on resume."""

from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentguard._base.logs import log_once
from agentguard._budgets.meters import NONE, Spend
from agentguard._runs import records, tasks
from agentguard._runs.records import Record
from agentguard._spend import is_capped


@dataclass(frozen=True, slots=True)
class CapInfo:
    """A cap inside a run.

    Attributes:
        path: The budget's path.
        limit: Its caps. A unit that has none is infinite.
        spent: What was spent under it. A request that has not been settled counts at its hold.
    """

    path: str
    limit: Spend
    spent: Spend


class Spending:
    """The ``SPEND`` and ``CAP`` records, folded."""

    def __init__(self) -> None:
        self.total = NONE
        self.by_cap: dict[str, Spend] = {}
        self.limits: dict[str, tuple[str, Spend]] = {}

    def apply(self, record: Record) -> None:
        amount = Spend(record[2], record[3])
        if record[0] == records.CAP:
            self.limits[record[1]] = record[4], amount
            return
        self.total += amount
        for key in record[1]:
            self.by_cap[key] = self.by_cap.get(key, NONE) + amount

    def caps(self) -> list[CapInfo]:
        return [CapInfo(path, limit, self.by_cap.get(key, NONE)) for key, (path, limit) in self.limits.items()]


class RunSpendBook:
    """Implements ``SpendBook`` for one entry of a run."""

    def __init__(
        self,
        earlier: Spending,
        run_path: str,
        note: Callable[[Record], object],
        commit: Callable[[None], Awaitable[object]],
        branch_id: Callable[[], bytes],
    ) -> None:
        self._earlier, self._run_path = earlier, run_path
        self._note, self._commit, self._branch_id = note, commit, branch_id
        self._opened: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._saved: defaultdict[str, deque[str]] = defaultdict(deque)
        """The keys of earlier entries' caps, under their place, and again under their place and their task's hint."""
        for key in earlier.limits:
            self._saved[key.rpartition(":")[0]].append(key)
            self._saved[key.rsplit(":", 2)[0]].append(key)
        if earlier.total and not earlier.limits and is_capped():
            log_once(
                "a cap around resumable() does not count what the run spent before it was resumed: "
                "put the budget inside the run"
            )

    def open_cap(self, path: str) -> tuple[str, Spend]:
        # Without the budgets around the run, which may differ from one entry to the next.
        place = f"{self._branch_id().hex()}:{path.removeprefix(self._run_path).removeprefix('/')}"
        own = f"{place}:{(tasks.current_hint() + tasks.pooled_work_hint()).hex()}"
        self._opened[own] += 1
        if self._saved.get(own):
            key = self._saved[own].popleft()
        else:
            # Its task's arguments may have changed. If it is a new task, two caps share a total, which passes neither.
            others = self._saved.get(place, deque())
            while others and others[0] in self._taken:
                others.popleft()
            key = others.popleft() if others else f"{own}:{self._opened[own]}"
        self._taken.add(key)
        return key, self._earlier.by_cap.get(key, NONE)

    def note_cap(self, key: str, path: str, limit: Spend) -> None:
        if self._earlier.limits.get(key) != (path, limit):
            self._note((records.CAP, key, float(limit.tokens), limit.dollars, path))

    def note_spend(self, keys: tuple[str, ...], change: Spend) -> None:
        self._note((records.SPEND, keys, change.tokens, change.dollars))

    async def commit(self) -> None:
        await self._commit(None)
