import random
import subprocess
import sys
from datetime import timedelta
from math import inf, isfinite, nan

import pytest

from agentguard import Predictor, learned
from agentguard.prediction.history.rows import HistoryRow
from tests.predictor.traffic import LIMIT, START, Traffic

SHAPES = {
    "log-normal": lambda draw: draw.lognormvariate(1, 0.6),
    "two modes": lambda draw: draw.choice((0.05, 8)) * draw.lognormvariate(0, 0.2),
    "heavy tail": lambda draw: draw.paretovariate(2),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("trained", [False, True])
def test_quantiles_hold_over_the_whole_range(shape, trained):
    traffic = Traffic(Predictor())
    for _ in range(800):
        traffic.call(SHAPES[shape](traffic.random))
    if trained:
        traffic.predictor.fit()
    runs = [traffic.call(SHAPES[shape](traffic.random)) for _ in range(3000)]
    for q in (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99):
        held = sum(run.seconds <= run.estimate.quantile(q) for run in runs) / len(runs)
        assert held == pytest.approx(q, abs=0.005 + 0.1 * q * (1 - q))


@pytest.mark.parametrize("runs", [0, 1, 10, 300])
def test_cdf_undoes_quantile(runs):
    traffic = Traffic(Predictor())
    traffic.steady(runs)
    estimate = traffic.ask()
    assert [estimate.quantile(q) for q in (0.5, 0.95, 0.99)] == pytest.approx(
        [estimate.p50, estimate.p95, estimate.p99]
    )
    for q in (1e-5, 0.03, 0.42, 0.97, 0.99999):
        assert estimate.cdf(estimate.quantile(q)) == pytest.approx(q)
    assert (estimate.cdf(0), estimate.cdf(inf)) == (0, 1)
    assert 0 < estimate.quantile(0) < estimate.quantile(1) < inf
    with pytest.raises(ValueError, match="q must be"):
        estimate.quantile(95)


def test_profiles_are_kept_by_task_size_class_and_tenant():
    learner = Predictor()
    for index in range(100):
        learner.learn(HistoryRow(START + 60 * index, "scan", 2.0 + index % 2 * 2, tenant="ab"[index % 2], size=12))
    found = {(profile.size_class, profile.tenant): profile for profile in learner.profiles()}
    assert found.keys() == {(sizes, tenant) for sizes in (None, (8, 16)) for tenant in (None, "a", "b")}
    whole = found[None, None]
    assert (whole.task, whole.count, whole.mean, whole.spread, whole.p99) == ("scan", 100, 3, 1, 4)
    assert (found[None, "a"].count, found[None, "a"].p50) == (50, 2)


def test_stored_attempts_teach_what_live_ones_do():
    live, stored = Traffic(Predictor()), Predictor()
    for index, run in enumerate(live.steady(1000, hangs=0.05), 1):
        limit = run.estimate.timeout
        outcome = "timeout" if run.seconds > limit else "ok"
        stored.learn(HistoryRow(START + 600 * index, "tool", min(run.seconds, limit), outcome))
    assert stored.estimate("tool", LIMIT).timeout == pytest.approx(live.ask().timeout, rel=0.1)


@pytest.mark.parametrize("cause", ["parent", "idle", "stalled"])
def test_a_stored_attempt_that_something_else_cut_is_not_its_duration(cause):
    learner = Predictor()
    learner.learn(HistoryRow(START, "tool", 900.0, "timeout", cause=cause))
    assert learner.estimate("tool", LIMIT).timeout == LIMIT.default


def test_stored_retries_tell_false_kills_from_hangs():
    def rate(retry_takes):
        learner, draw = Predictor(), random.Random(0)
        for index in range(600):
            at = START + 600 * index
            if index > 300 and index % 10 == 0:
                learner.learn(HistoryRow(at, "tool", 100.0 + index, "timeout"))
                learner.learn(HistoryRow(at + 100, "tool", retry_takes(100.0 + index), attempt=2))
            else:
                learner.learn(HistoryRow(at, "tool", draw.uniform(8, 12)))
        return learner.false_kill_rate("tool")

    assert rate(lambda cut: 10.0) < 0.01
    assert rate(lambda cut: cut * 1.3) > 0.04


@pytest.mark.parametrize(
    ("inputs", "error", "named"),
    [
        ({"task": ""}, ValueError, "task"),
        ({"task": 7}, TypeError, "task"),
        ({"limit": 60}, TypeError, "learned"),
        ({"size": -1}, ValueError, "size"),
        ({"size": nan}, ValueError, "size"),
        ({"size": inf}, ValueError, "size"),
        ({"size": "big"}, TypeError, "size"),
        ({"tenant": 7}, TypeError, "tenant"),
        ({"features": [1]}, TypeError, "features"),
        ({"features": {1: 1}}, TypeError, "features"),
        ({"features": {"tags": ["a"]}}, TypeError, "tags"),
        ({"features": dict.fromkeys(map(str, range(101)), 1)}, ValueError, "at most 100"),
        ({"at": nan}, ValueError, "at"),
        ({"priority": "high"}, TypeError, "priority"),
        ({"load": -0.1}, ValueError, "load"),
        ({"cut_at": -1}, ValueError, "cut_at"),
    ],
)
def test_a_bad_input_is_refused_by_name(inputs, error, named):
    with pytest.raises(error, match=named):
        Predictor().estimate(**{"task": "tool", "limit": LIMIT, **inputs})


def test_a_bad_result_is_refused_and_not_learned():
    learner = Predictor()
    estimate = learner.estimate("tool", LIMIT)
    for seconds in (-1, nan, inf):
        with pytest.raises(ValueError, match="seconds"):
            learner.observe(estimate, seconds, "ok")
    with pytest.raises(ValueError, match="outcome"):
        learner.observe(estimate, 1, "success")
    with pytest.raises(TypeError, match="estimate"):
        learner.observe("tool", 1, "ok")
    with pytest.raises(ValueError, match="duration"):
        learner.learn(HistoryRow(START, "tool", nan))
    learner.observe(estimate, timedelta(minutes=1), "ok")
    assert [(profile.count, profile.mean) for profile in learner.profiles()] == [(1, 60)]


@pytest.mark.parametrize("seed", range(6))
def test_wild_inputs_always_give_a_sane_estimate(seed, tmp_path):
    learner, draw = Predictor(), random.Random(seed)
    for index in range(2000):
        limit = learned(draw.choice((0.01, 60, 1e6)), false_kill_rate=draw.choice((1e-9, 0.005, 0.5, 0.999)))
        estimate = learner.estimate(
            draw.choice("ab"),
            limit,
            size=draw.choice((None, 0, 5e-324, 1, 50, 1e28)),
            tenant=draw.choice((None, "", "x", "y")),
            features={"a": draw.choice((None, nan, inf, 10**400, True, 3, "", "text"))},
            at=draw.choice((0, -5.0, START + index, 1e28)),
            cut_at=draw.choice((None, None, None, 0, 5, inf)),
        )
        assert limit.min <= estimate.timeout <= limit.max
        assert 0 <= estimate.p50 <= estimate.p95 <= estimate.p99
        assert isfinite(estimate.p99)
        assert 0 <= estimate.cdf(1.0) <= 1
        seconds = draw.choice((0, 1e-12, 1, 1, 2, estimate.timeout, 1e300)[: 2 + seed])
        learner.observe(estimate, seconds, draw.choice(("ok", "ok", "error", "timeout", "cancelled")))
        if index == 1500:
            assert learner.fit()
    learner.export(tmp_path / "model.onnx")
    assert Predictor.load(tmp_path / "model.onnx").profiles() == learner.profiles()


def test_memory_is_bounded_however_many_tasks_and_tenants_come():
    learner = Predictor()
    for index in range(12_000):
        task = "busy" if index % 2 else f"task {index}"
        learner.learn(HistoryRow(START + index, task, 0.5, tenant=f"tenant {index}", size=index % 7))
    profiles = learner.profiles()
    whole = [profile for profile in profiles if profile.tenant is None and profile.size_class is None]
    assert len(whole) == 4096 and 15_000 < len(profiles) - len(whole) <= 20_000
    assert learner.estimate("busy", LIMIT).count == 6000


def test_profiles_need_neither_numpy_nor_an_extra():
    script = """
import sys
sys.modules.update(lightgbm=None, onnx=None)
import agentguard as ag
predictor, limit = ag.Predictor(), ag.learned(60)
def run(count):
    for _ in range(count):
        predictor.observe(predictor.estimate("tool", limit, size=1), 2.0, "ok")
run(50)
assert predictor.fit() is False
predictor.export("profiles.onnx")
assert ag.Predictor.load("profiles.onnx").estimate("tool", limit).source == "profile"
assert not {"numpy", "onnxruntime"} & set(sys.modules)
run(300)
try:
    predictor.fit()
except ImportError as error:
    print(error)
"""
    assert "'train' extra" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
