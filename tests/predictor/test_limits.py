import random
from itertools import pairwise
from math import inf

import pytest

from agentguard import Predictor, learned
from tests.predictor.traffic import Traffic, false_kills, wait


@pytest.fixture(params=["profile", "model"])
def settle(request):
    """Ends a warm-up, by training a model or not."""

    def finish(traffic):
        if request.param == "model":
            assert traffic.predictor.fit()
        assert traffic.ask().source == request.param

    return finish


@pytest.fixture
def traffic():
    return Traffic(Predictor())


def test_the_default_serves_until_there_is_evidence(traffic):
    estimate = traffic.ask()
    assert (estimate.timeout, estimate.source, estimate.count) == (300, "default", 0)
    assert 0 < estimate.p50 < estimate.p95 < estimate.p99


def test_the_limit_leaves_the_default_without_a_cliff(traffic):
    limits = [run.estimate.timeout for run in traffic.steady(300, 5, spread=0.1)]
    assert limits[3] > 100
    assert all(later > earlier / 2 for earlier, later in pairwise(limits))
    assert 5 < limits[-1] < 10


@pytest.mark.parametrize(("surprises", "least", "most"), [(0, 10, 50), (0.05, 80, 300)])
def test_the_default_fades_sooner_only_where_new_tasks_have_proved_tame(traffic, surprises, least, most):
    for task in range(100):
        for _ in range(10):
            traffic.call(traffic.around(280 if traffic.random.random() < surprises else 10), task=f"task {task}")
    traffic.steady(3)
    assert least < traffic.ask().timeout < most


def test_training_makes_no_cliff(traffic):
    traffic.steady(600)
    before = traffic.ask().timeout
    traffic.predictor.fit()
    assert traffic.ask().timeout == pytest.approx(before, rel=0.3)


def test_limits_stay_between_min_and_max():
    traffic = Traffic(Predictor(), limit=learned(20, min=5, max=40))
    traffic.steady(200, 0.01, task="quick")
    traffic.steady(200, 38, task="slow")
    assert (traffic.ask("quick").timeout, traffic.ask("slow").timeout) == (5, 40)


def test_a_task_that_never_varies_keeps_some_room(traffic):
    assert false_kills(traffic.steady(3000, spread=0)) == 0
    assert 10.9 < traffic.ask().timeout < 13


@pytest.mark.parametrize("rate", [0.0025, 0.005, 0.01, 0.05])
def test_the_false_kill_rate_is_kept_and_used(rate, settle):
    traffic = Traffic(Predictor(), limit=learned(300, false_kill_rate=rate))
    traffic.steady(1000, spread=0.5)
    settle(traffic)
    assert rate / 3 < false_kills(traffic.steady(8000, spread=0.5)) < rate * 1.2


def test_a_quick_busy_task_does_not_spend_a_rare_slow_ones_kills(traffic):
    slow = []
    for _ in range(1500):
        traffic.steady(10, 0.01, task="quick")
        slow += traffic.steady(1, spread=0.7)
    assert false_kills(slow) < 0.0125


def test_a_steady_task_stays_tight_beside_an_erratic_one(traffic):
    for _ in range(1500):
        traffic.steady(1, spread=1.2, task="erratic")
        traffic.steady(1, spread=0.03)
    assert traffic.ask().timeout < 14
    assert traffic.ask("erratic").timeout > 80


@pytest.mark.parametrize("factor", [2, 10])
def test_a_sudden_slowdown_costs_a_few_runs(traffic, settle, factor):
    traffic.steady(1000, spread=0.1)
    settle(traffic)
    first = traffic.steady(100, 10 * factor, spread=0.1)
    later = traffic.steady(1000, 10 * factor, spread=0.1)
    assert sum(run.killed for run in first) <= 6
    assert false_kills(later) < 0.01
    assert wait(later) < 20 * factor
    assert traffic.ask().p50 == pytest.approx(10 * factor, rel=0.15)


def test_the_limit_follows_a_speed_up(traffic):
    traffic.steady(1000, 40)
    assert wait(traffic.steady(700, 10)[-100:]) < 25


@pytest.mark.parametrize("hangs", [0.01, 0.05, 0.2])
def test_hangs_do_not_push_the_limit_up(traffic, settle, hangs):
    traffic.steady(600, hangs=hangs)
    settle(traffic)
    runs = traffic.steady(4000, hangs=hangs)
    assert wait(runs[-2000:]) < (33 if hangs < 0.02 else 25)  # Healthy p99.5 is 16.7. Rare hangs are hardest to tell.
    assert false_kills(runs) < 0.0075
    assert traffic.predictor.false_kill_rate("tool") < 0.02


def test_retried_hangs_leave_the_limit_of_a_long_tailed_task_near_its_need():
    traffic = Traffic(Predictor(), limit=learned(3000))
    runs = []
    for _ in range(6000):
        seconds = traffic.around(10, 1.0)
        runs.append(traffic.retried(lambda seconds=seconds: seconds, hangs=0.01))
    assert wait(runs[2000:]) < 260  # Healthy p99.5 is 131.
    assert false_kills(runs) < 0.0075


def test_quick_retries_do_not_hide_false_kills(traffic):
    runs = [traffic.retried(lambda: traffic.around(10, 0.5)) for _ in range(10_000)]
    assert false_kills(runs[2000:]) < 0.0075


def test_retries_reach_a_quick_tasks_rare_long_run(traffic):
    traffic.steady(500, 0.05)
    assert traffic.retried(lambda: 100).killed
    assert traffic.predictor.profiles()[0].count == 501


def test_slow_healthy_runs_that_look_like_hangs_are_found_out(traffic):
    traffic.steady(1000, spread=0.1)
    runs = [traffic.call(traffic.around(30 if traffic.random.random() < 0.2 else 10, 0.1)) for _ in range(1000)]
    assert false_kills(runs[200:]) < 0.01


def test_the_limit_comes_back_after_an_outage(traffic):
    traffic.steady(500)
    traffic.steady(50, hangs=1)
    assert wait(traffic.steady(60)[20:]) < 35


def test_a_slow_tenant_gets_its_own_limit(traffic, settle):
    def mixed(count):
        tenants = traffic.random.choices(["slow", *"abcdefghi"], k=count)
        return [traffic.call(traffic.around(30 if tenant == "slow" else 10), tenant=tenant) for tenant in tenants]

    mixed(1500)
    settle(traffic)
    runs = mixed(5000)
    slow = [run for run in runs if run.inputs["tenant"] == "slow"]
    rest = [run for run in runs if run.inputs["tenant"] != "slow"]
    assert false_kills(slow) < 0.015
    assert false_kills(runs) < 0.0075
    assert wait(slow) > 1.8 * wait(rest)
    assert traffic.ask(tenant="slow").p50 == pytest.approx(30, rel=0.15)


def test_a_slow_newcomer_is_not_killed_for_long(traffic):
    traffic.steady(1000, spread=0.1, tenant="usual")
    newcomer = []
    for _ in range(100):
        traffic.steady(10, spread=0.1, tenant="usual")
        newcomer += traffic.steady(1, 30, spread=0.1, tenant="new")
    assert sum(run.killed for run in newcomer) <= 3


def test_ten_times_the_usual_size_is_given_ten_times_the_time(traffic, settle):
    traffic.sized(600)
    settle(traffic)
    assert traffic.ask(size=20).timeout < 4
    assert 240 < traffic.ask(size=2000).timeout < 500
    assert traffic.ask(size=2000).p50 == pytest.approx(200, rel=0.2)


def test_a_size_that_has_never_varied_is_assumed_to_matter(traffic):
    traffic.steady(300, size=100)
    assert traffic.ask(size=1000).timeout > 8 * traffic.ask(size=100).timeout


def test_an_unknown_size_is_the_tenants_previous_one(traffic):
    traffic.sized(300, tenant="shop")
    traffic.call(19.0, size=190, tenant="shop")
    assert traffic.ask(tenant="shop") == traffic.ask(tenant="shop", size=190)
    assert traffic.ask(tenant="stranger").timeout > 20


def test_a_retry_gets_clearly_more_time(traffic):
    traffic.steady(300)
    cut = traffic.call(inf).estimate.timeout
    assert traffic.ask(cut_at=cut).timeout >= 2 * cut
    assert traffic.ask(cut_at=2900).timeout == traffic.limit.max


def test_a_default_that_is_too_short_is_outgrown():
    traffic = Traffic(Predictor(), limit=learned(10))
    runs = traffic.steady(200, 50, spread=0.1)
    assert sum(run.killed for run in runs) <= 5


def test_runs_cut_by_a_shorter_limit_count_as_lower_bounds(traffic):
    for _ in range(600):
        seconds = traffic.around(10, 0.4)
        traffic.predictor.observe(traffic.ask(), min(seconds, 14), "ok" if seconds < 14 else "timeout")
    assert traffic.ask().timeout > traffic.ask().p95 > 14


def test_cancelled_runs_teach_nothing(traffic):
    traffic.steady(100)
    before = traffic.ask()
    for seconds in (0.001, 500) * 50:
        traffic.predictor.observe(before, seconds, "cancelled")
    assert traffic.ask() == before


def test_the_false_kill_rate_counts_runs_that_outlived_their_limit(traffic):
    assert traffic.predictor.false_kill_rate("tool") is None
    traffic.steady(300)
    for _ in range(20):
        estimate = traffic.ask()
        traffic.predictor.observe(estimate, estimate.timeout * 1.01, "ok")
    assert traffic.predictor.false_kill_rate("tool") > 0.05


def cut_successes(predictor, outcomes, seed=0):
    """Play (tenant, succeeds) pairs, in which errors are instant, and count the successes that were cut."""
    draw, cut = random.Random(seed), 0
    for tenant, succeeds in outcomes:
        estimate = predictor.estimate("tool", learned(60), tenant=tenant)
        seconds, outcome = (draw.uniform(8, 12), "ok") if succeeds else (0.02, "error")
        cut += seconds > estimate.timeout
        predictor.observe(
            estimate, min(seconds, estimate.timeout), "timeout" if seconds > estimate.timeout else outcome
        )
    return cut


@pytest.mark.parametrize("before", [0, 1, 5, 20, 40, 200])
@pytest.mark.parametrize(
    "outage",
    [[("a", False)] * 500, [("a", False), ("b", True)] * 300, ([("a", False)] * 9 + [("a", True)]) * 100],
    ids=["total", "of one tenant", "nine calls in ten"],
)
def test_an_outage_of_quick_errors_does_not_pull_the_limit_down(before, outage):
    assert cut_successes(Predictor(), [("a", True)] * before + outage + [("a", True)] * 50) == 0


def test_errors_that_come_late_raise_the_limit():
    predictor = Predictor()
    cut_successes(predictor, [(None, True)] * 200)
    for _ in range(20):
        predictor.observe(predictor.estimate("tool", learned(60)), 30, "error")
    assert predictor.estimate("tool", learned(60)).timeout > 30
