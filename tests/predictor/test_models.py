import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

from agentguard import ModelError, Predictor, learned
from agentguard._predictor.model import file as model_file
from agentguard._predictor.model import train
from agentguard.prediction.history.rows import HistoryRow
from tests.predictor.traffic import LIMIT, START, Traffic, false_kills, wait


def by_region(traffic, count, slow="far"):
    regions = traffic.random.choices(["near", "far"], k=count)
    return [traffic.call(traffic.around(40 if one == slow else 5), features={"region": one}) for one in regions]


@pytest.fixture
def trained():
    traffic = Traffic(Predictor())
    by_region(traffic, 1000)
    assert traffic.predictor.fit()
    return traffic


def test_fit_does_nothing_with_too_little_data():
    traffic = Traffic(Predictor())
    traffic.steady(100)
    assert not traffic.predictor.fit()
    assert (traffic.ask().source, traffic.predictor.trained_at, traffic.predictor.model_bytes()) == (
        "profile", None, None,
    )  # fmt: skip


@pytest.mark.parametrize("spread", [0, 0.2])
def test_a_few_hundred_runs_reach_the_model_for_the_tasks_it_knows(spread):
    traffic = Traffic(Predictor())
    traffic.steady(250, spread=spread)
    assert traffic.predictor.fit()
    traffic.steady(20, task="later")
    assert [traffic.ask(task).source for task in ("tool", "later", "unseen")] == ["model", "profile", "default"]
    assert traffic.predictor.trained_at == pytest.approx(time.time(), abs=120)


@pytest.mark.parametrize(
    ("quick", "slow"),
    [
        ({"features": {"region": "eu"}}, {"features": {"region": "apac"}}),
        ({"features": {"pages": 3}}, {"features": {"pages": 80.5}}),
        ({"features": {"deep": False}}, {"features": {"deep": True}}),
        ({"features": {}}, {"features": {"pages": 1}}),
        ({"load": 0.1}, {"load": 0.9}),
        ({"priority": 5}, {"priority": -1}),
        ({"at": START + 3 * 3600}, {"at": START + 15 * 3600}),
    ],
)
def test_the_model_learns_from_each_kind_of_input(quick, slow):
    traffic = Traffic(Predictor())

    def run(count):
        kinds = traffic.random.choices([(5, quick), (40, slow)], k=count)
        return [traffic.call(traffic.around(seconds), **inputs) for seconds, inputs in kinds]

    run(1500)
    traffic.predictor.fit()
    assert traffic.ask(**quick).p50 == pytest.approx(5, rel=0.3)
    assert traffic.ask(**slow).p50 == pytest.approx(40, rel=0.3)
    runs = run(1000)
    assert wait([run for run in runs if run.inputs == quick]) < 20
    assert false_kills(runs) < 0.01


def test_features_that_the_model_never_saw_are_harmless(trained):
    for features in (None, {"region": "moon"}, {"region": 4}, {"other": "x"}):
        assert 4 < trained.ask(features=features).timeout < 150


@pytest.mark.parametrize("fitted", [False, True])
def test_a_loaded_predictor_estimates_and_learns_as_the_exported_one(fitted):
    traffic = Traffic(Predictor())
    traffic.sized(400, tenant="shop", features={"region": "eu"})
    if fitted:
        traffic.predictor.fit()
    traffic.steady(77, hangs=0.1, task="other")
    before = traffic.ask(size=50, tenant="shop")
    traffic.predictor.export("model.onnx")
    onnx.checker.check_model("model.onnx")

    loaded = Traffic(Predictor.load("model.onnx"))
    loaded.now = traffic.now
    loaded.random.setstate(traffic.random.getstate())
    assert loaded.ask(size=50, tenant="shop") == before
    assert loaded.sized(200, tenant="shop") == traffic.sized(200, tenant="shop")
    assert loaded.predictor.model_bytes() == traffic.predictor.model_bytes()
    assert os.listdir() == ["model.onnx"]


def test_the_export_carries_its_schema(trained):
    trained.predictor.export("model.onnx")
    about = json.loads({entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}["agentguard.model"])
    assert "minute_of_day" in about["inputs"]
    assert about["strings"]["region"].keys() == {"near", "far"}


def resealed(old, new):
    return lambda data: model_file.seal(model_file.unseal(data).replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "not an agentguard model"),
        (lambda data: b"not a model", "not an agentguard model"),
        (lambda data: model_file.EMPTY_GRAPH, "not an agentguard model|damaged"),
        (lambda data: data[:-500], "damaged"),
        (lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:], "damaged"),
        (resealed(b'"format": 1', b'"format": 2'), "format 2"),
        (resealed(b"minute_of_day", b"second_of_day"), "other inputs"),
        (resealed(b'"numbers": []', b'"numbers":[7]'), "cannot be served"),
    ],
)
def test_a_bad_or_mismatched_model_is_refused(trained, tmp_path, spoil, message):
    path, before = tmp_path / "model.onnx", trained.ask()
    trained.predictor.export(path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ModelError, match=f"model.onnx: .*({message})"):
        Predictor.load(path)
    with pytest.raises(ModelError, match=message):
        trained.predictor.adopt(spoil(trained.predictor.model_bytes()))
    assert trained.ask() == before


def test_a_file_cannot_name_a_class_of_its_own(trained, tmp_path):
    path = tmp_path / "model.onnx"
    trained.predictor.export(path)
    path.write_bytes(resealed(b'"Window"', b'"Popen_"')(path.read_bytes()))
    with pytest.raises(ModelError, match="do not match"):
        Predictor.load(path)


def test_a_conversion_that_changes_predictions_is_caught(trained, monkeypatch):
    convert = train.to_onnx
    monkeypatch.setattr(train, "to_onnx", lambda heads, width: convert(heads[::-1], width))
    with pytest.raises(ModelError, match="does not give the predictions"):
        trained.predictor.fit()


def test_a_snapshot_trains_in_another_thread_while_the_predictor_serves(trained):
    first = trained.predictor.trained_at
    by_region(trained, 500)
    with ThreadPoolExecutor(1) as pool:
        candidate = pool.submit(trained.predictor.snapshot().train)
        by_region(trained, 500)
    assert trained.predictor.trained_at == first
    assert trained.predictor.adopt(candidate.result())
    assert trained.predictor.trained_at > first


def test_a_worse_model_is_not_adopted(trained):
    backwards = Traffic(Predictor())
    by_region(backwards, 1000, slow="near")
    backwards.predictor.fit()
    serving = trained.predictor.model_bytes()
    assert not trained.predictor.adopt(backwards.predictor.model_bytes())
    assert trained.predictor.model_bytes() == serving


def test_retraining_follows_a_change_in_what_is_slow(trained):
    for _ in range(6):
        by_region(trained, 500, slow="near")
        trained.predictor.fit()
    assert trained.ask(features={"region": "near"}).p50 > 3 * trained.ask(features={"region": "far"}).p50


@pytest.mark.parametrize("model_first", [False, True])
def test_another_process_serves_the_model_from_its_bytes_and_history(model_first):
    maker, follower = Traffic(Predictor()), Traffic(Predictor())
    runs = by_region(maker, 1000)
    maker.predictor.fit()
    if model_first:
        assert follower.predictor.adopt(maker.predictor.model_bytes())
    for index, run in enumerate(runs, 1):
        follower.predictor.learn(HistoryRow(START + 600 * index, "tool", run.seconds, **run.inputs))
    if not model_first:
        assert follower.predictor.adopt(maker.predictor.model_bytes())
    ours, theirs = (side.ask(features={"region": "near"}, at=maker.now) for side in (follower, maker))
    assert ours.source == "model"
    assert ours.timeout == pytest.approx(theirs.timeout, rel=0.15)


def test_serving_needs_no_extra_and_turns_telemetry_off_and_starts_no_thread(trained):
    trained.predictor.export("model.onnx")
    script = f"""
import os, sys
sys.modules.update(lightgbm=None, onnx=None)
import agentguard as ag, psutil
print(ag.Predictor.load("model.onnx").estimate("tool", ag.learned({LIMIT.default})).source)
print(os.environ["ORT_DISABLE_TELEMETRY"])
threads = psutil.Process().num_threads()
again = ag.Predictor.load("model.onnx")
print(psutil.Process().num_threads() - threads)
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment, check=True)
    assert done.stdout.split() == ["model", "1", "0"]


def test_a_model_file_of_release_0_1_0_predicts_as_it_did_and_goes_on_learning():
    predictor = Predictor.load(Path(__file__).with_name("fixtures") / "model-0.1.0.onnx")
    estimate = predictor.estimate("scan", learned(300), tenant="a", features={"n": 5}, at=1.7e9)
    assert (estimate.source, estimate.timeout, estimate.p50) == (
        "model", pytest.approx(20.512, abs=0.01), pytest.approx(12.426, abs=0.01),
    )  # fmt: skip
    predictor.observe(estimate, 0.1, "error")
    assert predictor.profiles()[0].count == 401
