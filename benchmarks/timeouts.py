"""False kills and wait of learned timeouts on real durations, and the cost of one estimate."""

import argparse
import time
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean

import lightgbm
import numpy as np

from agentguard import Predictor, learned
from agentguard._predictor.backtest import LEAST_RUNS, Backtest, Report, Rule
from agentguard.prediction.history.files import read_rows
from agentguard.prediction.history.rows import HistoryRow

SLICE_ROWS, SLICES = 2000, 4
TIMED_ROWS = 4000


class BoostedMean(Rule):
    """A squared-error tree model on task, size, and the task's mean and p95."""

    name, multiplier, extra = "1.5 x boosted mean + 10 s", 1.5, 10.0

    def __init__(self):
        self._ordered, self._totals, self._numbers = defaultdict(list), Counter(), {}
        self._inputs, self._durations, self._booster = [], [], None

    def _describe(self, row):
        runs, number = self._ordered[row.task], self._numbers.setdefault(row.task, len(self._numbers))
        size = np.nan if row.size is None else row.size
        return [number, size, self._totals[row.task] / len(runs), runs[int(0.95 * len(runs))]]

    def statistic(self, row):
        if self._booster is None or len(self._ordered[row.task]) < LEAST_RUNS:
            return None
        return max(0.0, float(self._booster.predict(np.array([self._describe(row)]), num_threads=1)[0]))

    def add(self, row):
        if self._ordered[row.task]:
            self._inputs.append(self._describe(row))
            self._durations.append(row.duration)
        insort(self._ordered[row.task], row.duration)
        self._totals[row.task] += row.duration

    def fit(self):
        if len(self._durations) >= LEAST_RUNS:
            data = lightgbm.Dataset(np.array(self._inputs), self._durations)
            self._booster = lightgbm.train({"objective": "l2", "num_threads": 1, "verbose": -1}, data, 100)


def compare(reports: dict[str, Report], *, details: bool) -> None:
    """Waits are compared at equal false kills, with each rival at its best."""
    print(f"  {'set':24}{'false kills':>12}{'wait, s':>11}{'/ fixed':>9}{'/ rule':>8}  best rule")
    to_fixed, to_rule = [], []
    for name, report in reports.items():
        ours, rule = report.learned, report.best_rule
        # A rival that cannot cut so few runs at any setting is left out, not counted as beaten.
        ratios = []
        for found, rival in ((to_fixed, report.fixed), (to_rule, rule)):
            if rival is not None and rival.best_wait is not None:
                found.append(ours.wait / rival.best_wait)
                ratios.append(f"{found[-1]:.2f}")
            else:
                ratios.append("-")
        best = rule.name if rule else "none cuts so few"
        print(f"  {name:24}{ours.false_kills:12.2%}{ours.wait:11,.2f}{ratios[0]:>9}{ratios[1]:>8}  {best}")
        for rival in report.policies[1:] if details else ():
            at_best = "-" if rival.best_wait is None else f"{rival.best_wait:,.2f}"
            print(f"  {'':24}{rival.false_kills:12.2%}{rival.wait:11,.2f}  {rival.name}; at its best {at_best}")
    kills = [report.learned.false_kills for report in reports.values()]
    means = f"{geometric_mean(to_fixed):9.3f}{geometric_mean(to_rule):8.3f}"
    print(f"  {'mean':24}{fmean(kills):12.2%}{'':11}{means}  most false kills {max(kills):.2%}", flush=True)


def slices(sets: dict[str, list[HistoryRow]]) -> dict[str, list[HistoryRow]]:
    return {
        f"{name} {start}": rows[start : start + SLICE_ROWS]
        for name, rows in sets.items()
        for start in sorted({max(0, len(rows) - SLICE_ROWS) * part // (SLICES - 1) for part in range(SLICES)})
    }


def speed(rows: Sequence[HistoryRow]) -> None:
    """Time each call in short turns, side by side, and keep each one's best turn."""
    import xgboost

    limit, plain, trained = learned(60), Predictor(), Predictor()
    for row in rows[:-TIMED_ROWS]:
        plain.learn(row)
        trained.learn(row)
    trained.fit()
    inputs = np.random.default_rng(0).random((2000, 36), np.float32)
    peer = xgboost.train({"nthread": 1, "max_depth": 3}, xgboost.DMatrix(inputs, inputs.sum(axis=1), nthread=1), 80)
    best: dict[str, float] = {}

    def timed(name: str, call: Callable[..., object], items: Sequence[object]) -> list[object]:
        began = time.perf_counter()
        results = list(map(call, items))
        best[name] = min(best.get(name, 1.0), (time.perf_counter() - began) / len(items))
        return results

    for start in range(len(rows) - TIMED_ROWS, len(rows), 100):
        turn = rows[start : start + 100]
        timed("XGBoost predict on a DMatrix", lambda _: peer.predict(xgboost.DMatrix(inputs[:1], nthread=1)), turn)
        for tier, predictor in (("model", trained), ("profile", plain)):

            def estimate(row: HistoryRow, predictor: Predictor = predictor) -> object:
                return predictor.estimate(
                    row.task, limit, size=row.size, tenant=row.tenant, features=row.features, at=row.started_at
                )

            def observe(pair: tuple, predictor: Predictor = predictor) -> None:
                predictor.observe(pair[0], pair[1].duration, pair[1].outcome)

            timed(f"observe, {tier}", observe, list(zip(timed(f"estimate, {tier}", estimate, turn), turn, strict=True)))
    timed("learn, from empty", Predictor().learn, rows)
    for name, seconds in best.items():
        print(f"  {name:32}{seconds * 1e6:8.1f} µs{seconds / best['XGBoost predict on a DMatrix']:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True, help="a folder that holds durations/*.csv.gz")
    parser.add_argument("--rates", type=float, nargs="*", default=[0.005, 0.0025, 0.01, 0.05], help="targets to keep")
    parser.add_argument("--profiles", action="store_true", help="train no models")
    parser.add_argument("--slices", action="store_true", help=f"judge slices of {SLICE_ROWS:,} rows")
    parser.add_argument("--hangs-last", action="store_true", help="let recorded timeouts run to the policy's limit")
    parser.add_argument("--details", action="store_true", help="show every rival, live and at its best")
    options = parser.parse_args()
    paths = sorted((options.shared / "durations").glob("*.csv*"))
    if not paths:
        parser.error(f"there is no CSV file in {options.shared / 'durations'}")
    sets = {path.name.partition(".")[0]: list(read_rows(path)) for path in paths}

    name, rows = next(iter(sets.items()))
    print(f"One call, on {name}")
    speed(rows)
    train = not options.profiles
    for rate in options.rates:
        print(f"\nTarget {rate:.2%}")
        reports = {
            name: Backtest(rows, None, rate, options.hangs_last).report(train, [BoostedMean()] if train else [])
            for name, rows in (slices(sets) if options.slices else sets).items()
        }
        compare(reports, details=options.details)


if __name__ == "__main__":
    main()
