import random

import pytest

from agentguard.prediction.history.rows import HistoryRow
from agentguard.prediction.replay import replay
from tests.predictor.traffic import START


def rows_of(durations, gap=1000.0):
    return [HistoryRow(START + gap * index, "tool", seconds) for index, seconds in enumerate(durations)]


def two_tools(count):
    draw = random.Random(0)
    sizes = [draw.uniform(10, 100) for _ in range(count)]
    return [
        HistoryRow(
            START + 600 * index, "ab"[index % 2], size * (1, 0.1)[index % 2] * draw.lognormvariate(0, 0.1), size=size
        )
        for index, size in enumerate(sizes)
    ]


def test_the_fixed_limit_is_judged_on_the_finished_runs_after_the_first_fifth():
    rows = rows_of([10.0] * 90 + [20.0] * 8 + [5.0, 5.0])
    rows[-1] = rows[-1]._replace(outcome="timeout")
    report = replay([*reversed(rows), rows[0]._replace(outcome="cancelled")], train=False)
    assert (report.rows, report.judged, report.limit.default, report.limit.max) == (100, 79, 15, 150)
    assert (report.fixed.false_kills, report.fixed.wait) == pytest.approx((8 / 79, 15))


def test_a_rival_at_its_best_cuts_as_many_runs_as_learned_limits():
    durations = [10.0] * 200 + [10 + index / 100 for index in range(797)] + [40.0, 80.0, 140.0]
    report = replay(rows_of(durations), train=False)
    kills = round(report.learned.false_kills * report.judged)
    assert report.fixed.best_wait == pytest.approx(sorted(durations)[-1 - kills])


def test_a_rule_that_learns_only_from_survivors_ratchets_down():
    draw = random.Random(0)
    report = replay(rows_of(draw.lognormvariate(2, 1) for _ in range(2000)), train=False)
    assert next(rule for rule in report.rules if "mean of last 30" in rule.name).false_kills > 0.4
    assert report.learned.false_kills < 0.01


def test_no_policy_sees_a_result_before_it_is_known():
    assert replay(rows_of([10.0] * 100, gap=0.01), train=False).sources == {"default": 80}


@pytest.mark.parametrize(("train", "source"), [(False, "profile"), (True, "model")])
def test_learned_limits_wait_less_than_every_rival(train, source):
    report = replay(two_tools(2000), train=train)
    assert (report.sources, len(report.rules)) == ({source: 1600}, 4)
    assert report.learned.false_kills <= 0.0075
    assert report.learned.wait < report.best_rule.best_wait < report.fixed.best_wait


def test_a_small_file_replays_and_a_tiny_one_is_refused():
    assert replay(rows_of([0.01] * 10)).learned.false_kills == 0
    assert replay(rows_of([3.0] * 10), default=60).fixed.wait == pytest.approx(60)
    with pytest.raises(ValueError, match="at least 10 runs"):
        replay(rows_of([1.0] * 9))
    with pytest.raises(ValueError, match="nothing to judge"):
        replay(row._replace(outcome="timeout") for row in rows_of([1.0] * 20))
