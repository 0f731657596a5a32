"""Everything learned about durations, in bounded memory: how it predicts a call, and how a result changes it."""

from collections import OrderedDict
from math import inf, log, sqrt
from typing import TYPE_CHECKING

from agentguard.prediction.calibration import FLOORED_SCORE, POOL_RUNS, TASK_RUNS, Scores
from agentguard.prediction.calls import MISSING, PACKED_INPUTS, Call, Example
from agentguard.prediction.cuts import OVERSHOOT, PROBE, Cuts, raise_doubt, settle_doubt
from agentguard.prediction.profiles import Cell, TaskProfile, size_class

if TYPE_CHECKING:
    from agentguard.prediction.model import Model

MOST_TASKS = 4096
MOST_CELLS = 20_000
LEAST_SCORED = 3
"""A prediction from fewer runs than this says nothing about later ones."""
SHORTEST, LONGEST = 1e-6, 1e10
_USUAL_RATE = 0.005
_UNKNOWN = (MISSING,) * 6

CellKey = tuple[str, int | None, str | None]


class Task:
    __slots__ = ("cuts", "least", "profile", "rate", "scores")

    def __init__(self) -> None:
        self.profile = TaskProfile()
        self.scores = Scores(TASK_RUNS)
        self.cuts = Cuts()
        # From the limit last used, for stored attempts, which come without one.
        self.rate, self.least = _USUAL_RATE, 0.0


def width_of(centre: float, high: float) -> float:
    return high - centre if high - centre > 0.05 else 0.05


class Knowledge:
    __slots__ = ("cells", "pace", "pool", "spare", "tasks")

    def __init__(self) -> None:
        # Both forget whatever has gone longest without a run.
        self.tasks: OrderedDict[str, Task] = OrderedDict()
        self.cells: OrderedDict[CellKey, Cell] = OrderedDict()
        self.pool = Scores(POOL_RUNS)
        self.pace = 0.0
        """How slow the last few runs of any task were."""
        self.spare = 0.0

    def task(self, name: str) -> Task:
        """The task, made if need be, and marked as used."""
        task = self.tasks.get(name)
        if task is None:
            if len(self.tasks) >= MOST_TASKS:
                self.tasks.popitem(last=False)
            task = self.tasks[name] = Task()
        else:
            self.tasks.move_to_end(name)
        return task

    def _cell(self, key: CellKey) -> Cell:
        cell = self.cells.get(key)
        if cell is None:
            if len(self.cells) >= MOST_CELLS:
                self.cells.popitem(last=False)
            cell = self.cells[key] = Cell()
        else:
            self.cells.move_to_end(key)
        return cell

    def predict(self, call: Call, task: Task, rate: float, model: "Model | None") -> None:
        """Fill in what is expected of ``call``."""
        name, tenant, size, at, profile = call.task, call.tenant, call.size, call.at, task.profile
        own, find = profile.cell, self.cells.get
        by_tenant = by_size = by_both = None
        thin, doubt = 1 / (1 + own.weight), own.doubt
        if tenant is not None:
            by_tenant = find((name, None, tenant))
            if by_tenant is None:
                thin += 0.66
            else:
                thin += 0.66 / (1 + by_tenant.weight)
                if by_tenant.doubt > doubt:
                    doubt = by_tenant.doubt
                if size is None:
                    size = by_tenant.last_size
        call.assumed_size, call.doubt, call.evidence = size, doubt, own.weight
        if not own.weight:
            return

        sizes, trend, beyond = profile.trend, 0.0, 0.0
        if size is not None:
            kind = size_class(size)
            by_size = find((name, kind, None))
            if by_tenant is not None:
                by_both = find((name, kind, tenant))
            if sizes.count:
                log_size = log(size) if size else sizes.smallest
                trend = sizes.at(log_size)
                if log_size > sizes.mean:
                    beyond = sizes.beyond(log_size)
        elif sizes.slope:
            beyond = 2 * sizes.slope * sqrt(sizes.variance)
        centre, typical, high, scale, noise = profile.outlook(by_size, by_tenant, by_both, thin)

        narrowest = by_size if tenant is None else by_both
        call.inputs = PACKED_INPUTS.pack(
            own.weight if own.weight < 500 else 500, thin, noise, high + trend, centre - high, typical - high,
            profile.median - high, profile.p90 - high, profile.top - high,
            own.last - high, own.peak - high, own.high - high, own.last_cut - high, (at - own.ended_at) // 1,
            task.cuts.rate,
            *(_UNKNOWN if by_tenant is None or not by_tenant.weight else (
                by_tenant.last - high, by_tenant.peak - high, by_tenant.high - high, by_tenant.last_cut - high,
                (at - by_tenant.ended_at) // 1, by_tenant.weight,
            )),
            *(_UNKNOWN[:4] if narrowest is None or not narrowest.weight else (
                narrowest.last - high, narrowest.peak - high, narrowest.high - high, narrowest.weight,
            )),
            self.pace, MISSING if size is None else size, at % 86_400 // 60, (at // 86_400 + 3) % 7,
            call.priority, call.load,
        )  # fmt: skip
        centre = call.profile_centre = centre + trend
        high = call.profile_high = high + trend
        if model is not None and name in model.tasks:
            to_centre, to_high = model.correct(call)
            centre += to_centre
            high += to_high
            call.modelled = True
        margin = task.scores.margins.get(rate)
        if margin is None:
            margin = task.scores.margin(rate, self.pool)
        call.centre, call.high, call.scale, call.width = centre, high, scale, width_of(centre, high)
        call.trend, call.beyond, call.probe = trend, beyond, task.cuts.probe_runs > 0
        call.usual_limit = high + margin * scale + beyond

    def finished(self, call: Call, task: Task, seconds: float, limit: float, scored: bool) -> Example | None:
        """Learn from a run that ended by itself, perhaps past a ``limit`` that was not enforced."""
        level, cells = log(min(max(seconds, SHORTEST), LONGEST)), self._cells(call, task)
        overshoot = level - call.usual_limit if call.evidence else 0.0
        rescued = seconds > call.cut_at if call.cut_at else overshoot > 0 and (call.probe or call.doubt > 0)
        task.cuts.finished(seconds > limit, rescued)
        for cell in cells:
            cell.note(min(seconds, LONGEST))
            cell.ended_at = call.at + seconds
            if cell.streak or cell.doubt:
                settle_doubt(cell, overshoot)
        if call.size:
            task.profile.trend.add(log(call.size), level)
        if call.size is not None and call.tenant is not None:
            cells[1].last_size = call.size
        return self._add(call, task, level, cells, False, scored)

    def cut(self, call: Call, task: Task, seconds: float, scored: bool) -> Example | None:
        """Learn from a run that was stopped after ``seconds``: it hung, or needed longer."""
        level, cells = log(min(max(seconds, SHORTEST), LONGEST)), self._cells(call, task)
        for cell in cells:
            cell.last_cut = level - call.trend
        task.cuts.last_limit = seconds
        if call.size is not None and call.tenant is not None:
            cells[1].last_size = call.size
        if call.cut_at or (call.evidence and level < call.centre + call.beyond):
            return None  # The same call again, or stopped so early that it says nothing.
        score = (level - call.high - call.beyond) / call.scale if call.evidence else inf
        if call.evidence and level < call.usual_limit - OVERSHOOT * call.scale:
            return self._stopped_early(call, task, level, cells)
        cut_rate = task.cuts.rate
        for cell in cells[: 1 if call.tenant is None else 2]:
            raise_doubt(cell, call.doubt, cut_rate)
        if not task.cuts.cut(min(score, 1e3), call.probe, task.scores, self.pool) or not call.evidence:
            return None
        return self._add(call, task, level + OVERSHOOT * call.scale, cells, True, scored)

    def _stopped_early(self, call: Call, task: Task, level: float, cells: list[Cell]) -> None:
        """Another, shorter limit cut it. It took at least that long, which matters only where less was expected."""
        level -= call.trend
        for cell in cells:
            if cell.weight and level > cell.typical:
                cell.add(level, *powers(level))

    def _cells(self, call: Call, task: Task) -> list[Cell]:
        """The task's cell, then the tenant's, then those of the size class."""
        name, tenant, size = call.task, call.tenant, call.assumed_size
        cells = [task.profile.cell]
        if tenant is not None:
            cells.append(self._cell((name, None, tenant)))
        if size is not None:
            kind = size_class(size)
            cells.append(self._cell((name, kind, None)))
            if tenant is not None:
                cells.append(self._cell((name, kind, tenant)))
        return cells

    def _add(self, call: Call, task: Task, level: float, cells: list[Cell], cut: bool, scored: bool) -> Example | None:
        profile, size = task.profile, call.assumed_size
        trend = (
            profile.trend.at(log(size) if size else profile.trend.smallest)
            if size is not None and profile.trend.slope
            else 0.0
        )
        profile.add(level - trend, call.profile_centre - trend if call.evidence else None, cells)
        if call.evidence < LEAST_SCORED:
            return None
        score, deviation = (level - call.high) / call.scale, (level - call.centre) / call.width
        if score > 0 and (call.doubt or call.beyond):  # What the widening covered was never at risk.
            score = max(0.0, score - (call.doubt + call.beyond) / call.scale)
        self.pace += 0.3 * ((score if -2 < score < 2 else 2 if score > 0 else -2) - self.pace)
        least = log(call.least) if call.least else -inf
        floored, pooled = level <= least, self._admit(call.usual_limit <= least)
        if scored:
            task.scores.add(score, deviation, cut)
            if pooled:
                self.pool.add(min(score, FLOORED_SCORE) if floored else score, deviation, cut)
        served = (call.centre - call.profile_centre, call.high - call.profile_high) if call.modelled else None
        return Example(
            call.inputs, call.task, call.tenant, call.features, call.at, level - call.profile_centre,
            level - call.profile_high, call.scale, cut, pooled, floored, served,
        )  # fmt: skip

    def _admit(self, floored: bool) -> bool:
        """Calls whose limit is their ``min`` hand their unused kills to the others, but may not swamp them."""
        self.spare += 0.05 if floored else 1.5
        if self.spare > 100:
            self.spare = 100.0
        if floored:
            if self.spare < 1:
                return False
            self.spare -= 1
        return True


def powers(level):
    from math import exp

    return exp(level / 2), exp(2 * level)
