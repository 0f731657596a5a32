"""Everything learned about durations, in bounded memory: how it predicts a call, and how a result changes it."""

from collections import OrderedDict
from math import exp, inf, log, sqrt

from agentguard._predictor.calibration import FLOORED_SCORE, TASK_RUNS, AllTasks, Scores, width_of
from agentguard._predictor.censoring import (
    OVERSHOOT,
    Cuts,
    RetriedCuts,
    TimeoutRate,
    even_out,
    healthy_beyond,
    raise_doubt,
    settle_doubt,
    suspicion_of_hangs,
)
from agentguard._predictor.inputs import MISSING, PACKED_INPUTS, Call, Example
from agentguard._predictor.model.serve import ServedModel
from agentguard._predictor.profiles import Cell, TaskProfile, size_class

MOST_TASKS = 4096
MOST_CELLS = 20_000
LEAST_SCORED = 3
"""A prediction from fewer runs than this says nothing about later ones."""
_SHORTEST, _LONGEST = 1e-6, 1e10
_USUAL_RATE = 0.005
# The default counts for about as much as _DEFAULT_RUNS runs, and past _FADING_RUNS for less and less.
_DEFAULT_RUNS, _FADING_RUNS, _TAME_SPEED = 3.5, 15, 10
_TENANT_THINNESS = 0.66
_PAST_CEILING = 0.5
"""The part of a margin that is kept where it reaches past the longest recent run of any task."""
_MOST_ERRORS = 8
_LOWEST_ERROR = 1.0
"""How far below the expected level a quick error is learned, at most."""

_NOBODY = Cell()
_NOBODY.last = _NOBODY.peak = _NOBODY.record = _NOBODY.high = MISSING


class TaskStatistics:
    __slots__ = ("cuts", "least", "profile", "rate", "scores")

    def __init__(self) -> None:
        self.profile = TaskProfile()
        self.scores = Scores(TASK_RUNS)
        self.cuts = Cuts()
        # From the limit last used, for stored attempts, which come without one.
        self.rate, self.least = _USUAL_RATE, 0.0


class Statistics:
    __slots__ = ("cells", "early_misses", "pool", "retries", "tasks", "timeouts")

    def __init__(self) -> None:
        # Both forget whatever has gone longest without a run.
        self.tasks: OrderedDict[str, TaskStatistics] = OrderedDict()
        self.cells: OrderedDict[tuple[str, int | None, str | None], Cell] = OrderedDict()
        self.pool = AllTasks()
        self.timeouts = TimeoutRate()
        self.retries = RetriedCuts()
        self.early_misses = TimeoutRate()
        """How often a task's first runs went past what its few runs had suggested."""

    def default_weight(self, count: int, rate: float) -> float:
        """The default's share in the limit after ``count`` runs. It fades sooner where new tasks have proved tame."""
        runs = count * (1 + _TAME_SPEED * max(0.0, 1 - self.early_misses.share(2) / min(3 * rate, 0.02)))
        return 1 / sqrt(1 + (runs / _DEFAULT_RUNS) ** 2 + (runs / _FADING_RUNS) ** 4)

    def task(self, name: str) -> TaskStatistics:
        """The task, made if need be, and marked as used."""
        task = self.tasks.get(name)
        if task is None:
            if len(self.tasks) >= MOST_TASKS:
                self.tasks.popitem(last=False)
            task = self.tasks[name] = TaskStatistics()
        else:
            self.tasks.move_to_end(name)
        return task

    def predict(self, call: Call, task: TaskStatistics, model: ServedModel | None) -> None:
        """Fill in what is expected of ``call``, if any run of its task has finished."""
        name, tenant, size, at, profile = call.task, call.tenant, call.size, call.at, task.profile
        own, find, pool = profile.cell, self.cells.get, self.pool
        by_tenant = by_size = narrowest = by_both = _NOBODY
        thin = 1 / (1 + own.weight)
        if tenant is not None:
            by_tenant = find((name, None, tenant), _NOBODY)
            thin += _TENANT_THINNESS / (1 + by_tenant.weight)
            if size is None:
                size = call.assumed_size = by_tenant.last_size
        call.finished_before = own.count, by_tenant.count
        if not own.weight:
            return

        sizes, trend, beyond = profile.trend, 0.0, 0.0
        if size is not None:
            kind = size_class(size)
            narrowest = by_size = find((name, kind, None), _NOBODY)
            if tenant is not None:
                narrowest = by_both = find((name, kind, tenant), _NOBODY)
            trend, beyond = sizes.at(size), sizes.beyond(size)
        elif sizes.slope:
            beyond = 2 * sizes.slope * sqrt(sizes.variance)
        centre, typical, high, scale, noise = profile.outlook(by_size, by_tenant, by_both, thin)

        call.inputs = PACKED_INPUTS.pack(
            len(profile.levels.ordered), thin, noise, high + trend, centre - high, typical - high,
            profile.median - high, profile.p90 - high, profile.top - high,
            own.last - high, own.peak - high, own.record - high, own.high - high, own.last_cut - high,
            (at - own.ended_at) // 1, task.cuts.rate.timeouts,
            by_tenant.last - high, by_tenant.peak - high, by_tenant.record - high, by_tenant.high - high,
            by_tenant.last_cut - high, MISSING if by_tenant is _NOBODY else (at - by_tenant.ended_at) // 1,
            by_tenant.weight, narrowest.last - high, narrowest.peak - high, narrowest.record - high,
            narrowest.high - high, narrowest.weight,
            pool.pace, pool.ceiling - high - trend, MISSING if size is None else size,
            at % 86_400 // 60, (at // 86_400 + 3) % 7, call.priority, call.load,
        )  # fmt: skip
        centre = call.profile_centre = centre + trend
        high = call.profile_high = high + trend
        if model is not None and name in model.tasks:
            to_centre, to_high = call.corrections = model.correct(call)
            centre += to_centre
            high += to_high
        margin = task.scores.margins.get(task.rate)
        if margin is None:
            margin = task.scores.margin(task.rate, pool.scores)
        limit = high + margin * scale
        ceiling = pool.ceiling if pool.ceiling > high else high
        if limit > ceiling:
            limit = ceiling + (limit - ceiling) * _PAST_CEILING
        call.evidence, call.centre, call.high, call.scale = own.weight, centre, high, scale
        call.width, call.ceiling, call.usual_limit = width_of(centre, high), ceiling, limit + beyond
        call.trend, call.beyond, call.probe = trend, beyond, task.cuts.probe_runs > 0
        call.doubt = own.doubt if own.doubt > by_tenant.doubt else by_tenant.doubt

    def failed(self, call: Call, task: TaskStatistics, seconds: float, limit: float, scored: bool) -> Example | None:
        """Learn from a run that raised an error, which shows only that a success would have taken no less.

        Errors here and there are part of a task's usual mix. Quick ones that outnumber its successes are an outage.
        """
        if not call.evidence:
            return None
        if seconds < exp(call.high):
            cells = self._cells(call, task)[: 1 if call.tenant is None else 2]
            if any(cell.errors >= min(_MOST_ERRORS, cells[0].count // 4) for cell in cells):
                return None
            for cell in cells:
                cell.errors += 1
            seconds = max(seconds, exp(call.centre - _LOWEST_ERROR))
        return self.finished(call, task, seconds, limit, scored, succeeded=False)

    def finished(
        self, call: Call, task: TaskStatistics, seconds: float, limit: float, scored: bool, succeeded: bool = True
    ) -> Example | None:
        """Learn from a run that ended by itself, perhaps past a ``limit`` that was not enforced."""
        if not _SHORTEST < seconds < _LONGEST:
            seconds = min(max(seconds, _SHORTEST), _LONGEST)
        level, cells = log(seconds), self._cells(call, task)
        overshoot = level - call.usual_limit if call.evidence else 0.0
        task.cuts.finished(call, seconds, limit, overshoot)
        self.timeouts.add(False)
        if call.cut_at:
            self.retries.add_finished()
            task.cuts.retries.add_finished()
        if 0 < call.evidence < _FADING_RUNS:
            self.early_misses.add(overshoot > 0)
        for cell in cells:
            cell.note(seconds, call.at + seconds)
            if cell.errors and succeeded:
                cell.errors -= 1
            if cell.streak or cell.doubt:
                settle_doubt(cell, overshoot)
        if call.tenant is not None:
            even_out(cells[1], overshoot > 0, task.rate)
        if call.size:
            task.profile.trend.add(call.size, level)
        self.pool.note_level(level)
        self._profile(call, task, level, cells)
        return self._score(call, task, level, False, scored)

    def count_unlearned(self, task: TaskStatistics, runs: int) -> None:
        """Count successes that a sample stands for. The task must have a full window of durations."""
        task.profile.cell.count += runs
        task.cuts.count_finished(runs)
        self.timeouts.add(False, runs)

    def cut(self, call: Call, task: TaskStatistics, seconds: float, scored: bool) -> Example | None:
        """Learn from a run that was stopped after ``seconds``: it hung, or needed longer."""
        level, cells, cuts = log(min(max(seconds, _SHORTEST), _LONGEST)), self._cells(call, task), task.cuts
        for cell in cells:
            cell.last_cut = level - call.trend
        cuts.last_limit, cuts.last_chance = seconds, 0.0
        if call.cut_at:  # The same call again.
            return None
        timeout_rate = max(cuts.rate.share(), self.timeouts.share())
        self.timeouts.add(True)
        if not call.evidence:
            return None
        score = (level + _stretch(level, call.ceiling + call.beyond) - call.beyond - call.high) / call.scale
        longest = min(task.profile.cell.longest(), self.pool.ceiling) + call.beyond
        retried = cuts.retries.share(self.retries.share(0.0))
        self.retries.add_cut()
        cuts.retries.add_cut()
        suspicion = max(suspicion_of_hangs(timeout_rate, task.rate), retried)
        past_longest = (level - longest) / call.scale
        healthy = healthy_beyond(score, past_longest, task.scores, self.pool.scores, suspicion, retried)
        bound = level + OVERSHOOT * call.scale
        if bound < call.usual_limit:
            # A shorter limit than ours cut it. That is no false kill of ours, but the distribution must know.
            if scored and level > call.centre and cuts.believe(min(1.0, healthy / max(timeout_rate, 0.1))):
                task.scores.add_deviation((bound - call.centre) / call.width)
            return None
        for cell, before in zip(cells[: 1 if call.tenant is None else 2], call.finished_before, strict=False):
            raise_doubt(cell, call.doubt, timeout_rate, cell.count - before)
        if call.evidence < _FADING_RUNS:
            self.early_misses.add(True)
        chance = min(1.0, healthy / cuts.rate.share(1))
        cuts.cut(chance, call.probe)
        if not cuts.believe(chance):
            return None
        if call.tenant is not None:
            even_out(cells[1], True, task.rate)
        if retried < 0.5:  # Otherwise the retry will bring the real duration.
            # A hang that was believed must not lift the profile past all evidence, or the next would lift it further.
            self._profile(call, task, bound - suspicion * max(bound - longest, 0.0), cells)
            self.pool.note_level(bound - suspicion * max(bound - self.pool.longest, 0.0))
        return self._score(call, task, bound, True, scored)

    def _cells(self, call: Call, task: TaskStatistics) -> list[Cell]:
        """The task's cell, then the tenant's, then those of the size class."""
        name, tenant, size = call.task, call.tenant, call.assumed_size
        cells = [task.profile.cell]
        if tenant is not None:
            cells.append(self._cell((name, None, tenant)))
            if call.size is not None:
                cells[1].last_size = call.size
        if size is not None:
            kind = size_class(size)
            cells.append(self._cell((name, kind, None)))
            if tenant is not None:
                cells.append(self._cell((name, kind, tenant)))
        return cells

    def _cell(self, key: tuple[str, int | None, str | None]) -> Cell:
        cell = self.cells.get(key)
        if cell is None:
            if len(self.cells) >= MOST_CELLS:
                self.cells.popitem(last=False)
            cell = self.cells[key] = Cell()
        else:
            self.cells.move_to_end(key)
        return cell

    def _profile(self, call: Call, task: TaskStatistics, level: float, cells: list[Cell]) -> None:
        profile = task.profile
        trend = 0.0 if call.assumed_size is None else profile.trend.at(call.assumed_size)
        profile.add(level - trend, call.profile_centre - trend if call.evidence else None, cells)

    def _score(self, call: Call, task: TaskStatistics, level: float, cut: bool, scored: bool) -> Example | None:
        if call.evidence < LEAST_SCORED:
            return None
        pool, at_risk = self.pool, level - call.doubt - call.beyond  # What a widening covered was never at risk.
        at_risk += _stretch(at_risk, call.ceiling)
        score, deviation = (at_risk - call.high) / call.scale, (level - call.centre) / call.width
        least = log(call.least) if call.least else -inf
        floored, pooled = level <= least, pool.admit(score, call.usual_limit <= least)
        if scored:
            task.scores.add(score, deviation, cut)
            if pooled:
                pool.scores.add(FLOORED_SCORE if floored and score > FLOORED_SCORE else score, deviation, cut)
        return Example(
            call.inputs, call.task, call.tenant, call.features, call.at, level - call.profile_centre,
            level - call.profile_high, at_risk - call.profile_high, call.scale, pooled, least - call.profile_high,
            call.corrections,
        )  # fmt: skip


def _stretch(level: float, ceiling: float) -> float:
    """The further margin that it takes to reach a level past the ceiling."""
    return (level - ceiling) * (1 / _PAST_CEILING - 1) if level > ceiling else 0.0
