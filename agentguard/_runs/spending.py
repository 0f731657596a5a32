"""What a run has spent, in its journal, so that money does not start afresh on resume."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from agentguard._base.logs import log_once
from agentguard._budgets.meters import NONE, Spend
from agentguard._runs import records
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
        if earlier.total and not earlier.limits and is_capped():
            log_once(
                "a cap around resumable() does not count what the run spent before it was resumed: "
                "put the budget inside the run"
            )

    def open_cap(self, path: str) -> tuple[str, Spend]:
        # Without the budgets around the run, which may differ from one entry to the next.
        place = f"{self._branch_id().hex()}:{path.removeprefix(self._run_path).removeprefix('/')}"
        self._opened[place] += 1
        key = f"{place}:{self._opened[place]}"
        return key, self._earlier.by_cap.get(key, NONE)

    def note_cap(self, key: str, path: str, limit: Spend) -> None:
        if self._earlier.limits.get(key) != (path, limit):
            self._note((records.CAP, key, float(limit.tokens), limit.dollars, path))

    def note_spend(self, keys: tuple[str, ...], change: Spend) -> None:
        self._note((records.SPEND, keys, change.tokens, change.dollars))

    async def commit(self) -> None:
        await self._commit(None)
