import random

import numpy as np
import pytest

import agentguard as ag
from agentguard.prediction.history import (
    DriftMeasure,
    History,
    Table,
    find_false_kills,
    list_timeouts,
    mark_false_kill,
    measure_drift,
    summarize,
)
from tests.history.helpers import record, row, stored

DAY = 86_400


def test_percentiles_are_of_finished_runs_and_the_count_is_of_all(store):
    chance = random.Random(0)
    seconds = [chance.lognormvariate(0, 1) for _ in range(500)]
    record(store, [row(n, duration=value, outcome="ok" if n % 10 else "error") for n, value in enumerate(seconds)])
    record(store, [row(600, duration=99, outcome="timeout", limit=99), row(0, "hung", outcome="cancelled")])
    scan, hung = summarize(Table.load(store))
    assert (scan.count, scan.finished, scan.errors, scan.timeouts, scan.lost, scan.limit) == (501, 500, 50, 1, 99, 99)
    assert [scan.p50, scan.p95, scan.p99] == pytest.approx(np.percentile(seconds, [50, 95, 99]))
    assert (hung.count, hung.cancelled, hung.p50) == (1, 1, None)


def test_drift_compares_three_days_with_the_thirty_before():
    days = np.arange(0, 60, 0.1)
    seconds = np.select([days < 3, days < 33], [2.8, 2], 100)
    assert measure_drift(-days * DAY, seconds, now=0) == DriftMeasure(2.8, 2, 1.4, True)
    ag.configure(alert_drift=1.5)
    assert not measure_drift(-days * DAY, seconds, now=0).drifted
    assert measure_drift(-days[:35] * DAY, seconds[:35], now=0) is None


def test_a_marked_timeout_is_counted_once_and_reaches_the_predictor_as_a_longer_run(store):
    cut = row(0, duration=10, outcome="timeout", cause="limit", limit=10, size=5)
    record(store, [cut, cut._replace(tenant="other")])
    _, follower = History(store).follow()
    (timeout,) = [each for each in list_timeouts(Table.load(store)) if each.row == cut]
    assert mark_false_kill(store, timeout.id)
    assert not mark_false_kill(store, timeout.id)
    healthy = cut._replace(duration=15, outcome="ok", cause="false_kill")
    assert follower.poll() == [healthy]
    assert stored(store) == [cut._replace(tenant="other"), healthy]
    (summary,) = summarize(Table.load(store))
    assert (summary.count, summary.timeouts, summary.false_kills, summary.p50) == (2, 2, 1, None)


def test_a_false_kill_cannot_have_needed_less_than_it_got(store):
    record(store, [row(0, duration=10, outcome="timeout")])
    (timeout,) = list_timeouts(Table.load(store))
    with pytest.raises(ValueError, match="at least the 10 s"):
        mark_false_kill(store, timeout.id, took=5)


def test_a_retry_that_needed_longer_shows_a_false_kill_and_a_quick_one_a_hang(store):
    cut = {"duration": 10, "outcome": "timeout", "action": "retry"}
    rows = [
        row(0, **cut),
        row(11, duration=14, attempt=2),
        row(100, **cut),
        row(111, duration=2, attempt=2),
        row(200, **cut),
        row(211, "other", duration=14, attempt=2),
        row(300, duration=30, limit=10, cause="shadow"),
    ]
    record(store, rows)
    kills = find_false_kills(Table.load(store))
    assert (np.flatnonzero(kills.retried).tolist(), np.flatnonzero(kills.shadow).tolist()) == ([0], [6])
