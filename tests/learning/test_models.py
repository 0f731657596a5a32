import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import agentguard as ag
from agentguard._budgets.protocols import Work
from agentguard._learning import model_store
from agentguard._learning.live import forecast
from agentguard.prediction import live
from agentguard.stores import open_store
from agentguard.testing import run
from tests.learning.helpers import learnable_rows, python, seed, sleeper, steady_rows
from tests.support import eventually

render = sleeper("render", default=600, features=lambda seconds, pages: {"pages": pages})


def tier(pages=0):
    return forecast(Work("render", features={"pages": pages})).source


def limit(pages):
    return run(lambda: render(1 + 9 * pages, pages=pages))


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    predictor = ag.Predictor()
    for row in learnable_rows():
        predictor.learn(row)
    assert predictor.fit()
    predictor.export(path := tmp_path_factory.mktemp("model") / "model.onnx")
    return path


def test_a_model_is_trained_in_the_background_and_swapped_in(store, eager):
    seed(learnable_rows())
    assert tier() == "profile"
    before = limit(0)
    ag.configure(retrain=True)
    eventually(lambda: tier() == "model")
    assert limit(0) < before / 2 and limit(4) > 37
    assert live.state().trained_at == pytest.approx(time.time(), abs=120)
    assert len(model_store.keys(store)) == 1


def test_a_model_that_another_process_stored_is_picked_up(store, eager):
    seed(learnable_rows())
    assert tier() == "profile"
    python("from agentguard.prediction import live; assert live.update_model().outcome == 'trained'")
    eventually(lambda: tier() == "model")
    fresh = python("""
        import sys
        from agentguard.prediction import live
        print(live.state().tier("render"), "lightgbm" in sys.modules)
    """)
    assert fresh.stdout.split() == ["model", "False"]


def test_a_worse_model_does_not_replace_the_one_that_serves(store):
    seed(learnable_rows())
    trained_at = live.update_model().state.trained_at
    misled = ag.Predictor()
    for row in learnable_rows(seed=1):
        misled.learn(row._replace(features={"pages": 4 - row.features["pages"]}))
    assert misled.fit()
    model_store.publish(store, misled.model_bytes())
    assert live.state().trained_at == trained_at
    assert limit(4) > 37


def test_a_damaged_stored_model_is_logged_once_and_the_one_before_it_serves(store, caplog, model_file):
    seed(learnable_rows())
    model_store.publish(store, ag.Predictor.load(model_file).model_bytes())
    model_store.publish(store, b"not a model")
    store.put_blob(model_store.publish(store, b""), b"torn")
    for _ in range(3):
        assert live.state().tier("render") == "model"
    assert caplog.text.count("cannot be served") == 2


def test_only_the_latest_few_models_are_kept():
    store = open_store()
    keys = [model_store.publish(store, bytes([version])) for version in range(12)]
    assert model_store.keys(store) == keys[-model_store.KEPT :]
    assert model_store.fetch(store, keys[-1]) == bytes([11])


def test_one_of_a_fleet_gets_the_turn_and_a_dead_ones_turn_runs_out(store):
    with ThreadPoolExecutor(8) as fleet:
        turns = list(fleet.map(lambda _: model_store.take_turn(store, model_store.last_turn(store), 0), range(32)))
    assert len(list(filter(None, turns))) == 1
    assert model_store.take_turn(store, model_store.last_turn(store), 0, longest=0).number == 2


SERVER = """
    import sys, time, psutil
    from agentguard._budgets.protocols import Work
    from agentguard._learning.live import forecast
    from agentguard.prediction import live

    from agentguard._learning.intervals import Intervals
    from agentguard._learning.service import LearningService, register
    from agentguard.stores import open_store

    register(LearningService(open_store(), Intervals(tick=0.05, rest=0, warm_up=0)))
    children = set()
    while True:
        estimate = forecast(Work("render", features={"pages": 0}))
        children.update(child.pid for child in psutil.Process().children())
        if (children and sys.argv[1] == "leave") or (estimate and estimate.source == "model"):
            break
        time.sleep(0.02)
    assert "lightgbm" not in sys.modules
    print(*children)
"""


def test_of_two_processes_one_trains_and_both_serve(store):
    seed(learnable_rows())
    with ThreadPoolExecutor() as fleet:
        trainers = [len(done.stdout.split()) for done in fleet.map(python, [SERVER] * 2, ["stay"] * 2)]
    assert sorted(trainers) == [0, 1]


def test_exit_does_not_wait_for_training_and_leaves_no_process(store):
    seed(learnable_rows())
    done = python(SERVER, "leave")

    def gone():
        try:
            return psutil.Process(int(done.stdout)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(gone)
    assert (model_store.keys(store), done.stderr) == ([], "")


def test_the_model_setting_serves_a_file_with_no_history_at_all(model_file):
    ag.configure(model=model_file)
    assert limit(0) < 10 < 37 < limit(4)
    update = live.update_model()
    assert (update.outcome, update.state.tier("render")) == ("pinned", "model")


@pytest.mark.parametrize("content", [None, b"", random.Random(0).randbytes(500)], ids=["missing", "empty", "junk"])
def test_a_bad_model_file_is_one_clear_error_and_profiles_serve_until_it_is_replaced(
    store, tmp_path, caplog, content, model_file
):
    file = tmp_path / "model.onnx"
    if content is not None:
        file.write_bytes(content)
    ag.configure(model=file)
    seed(learnable_rows(500))
    assert limit(0) < 600 and tier() == "profile"
    (error,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert str(file) in error.message
    file.write_bytes(model_file.read_bytes())
    assert live.state().tier("render") == "model"


def test_an_update_says_when_the_data_is_too_little(store):
    seed(steady_rows("tool", 10, count=12))
    update = live.update_model()
    assert (update.outcome, update.state.trained_at) == ("too_little_data", None)
    assert "12 attempts" in str(update)


def test_an_update_names_the_missing_extra_and_profiles_go_on(store):
    seed(learnable_rows())
    done = python("""
        import sys
        sys.modules["lightgbm"] = None
        from agentguard.prediction import live
        update = live.update_model()
        from agentguard._predictor.model import can_train
        print(update.outcome, update.state.tier("render"), can_train(), update)
    """)
    assert done.stdout.startswith("missing_extra profile False") and ".[train]" in done.stdout


@pytest.mark.parametrize("module", ["numpy", "onnxruntime", "psutil"])
def test_a_child_forked_while_the_background_imports_can_import_too(model_file, module):
    code = """
        import importlib, os, signal, sys, threading, time
        from agentguard._budgets.protocols import Work
        from agentguard._learning.live import forecast
        from agentguard.prediction import live

        threading.Thread(target=lambda: (live.load(), forecast(Work("render"))), daemon=True).start()
        while sys.argv[1] not in sys.modules:
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(0 if importlib.import_module(sys.argv[1]).__version__ else 1)
        print(os.wait()[1])
    """
    assert python(code, module, AGENTGUARD_MODEL=str(model_file)).stdout.split() == ["0"]


def test_exit_while_a_model_is_predicting_is_clean(model_file):
    code = """
        import sys, threading, time
        import agentguard as ag

        def predict(predictor):
            while True:
                predictor.estimate("render", ag.learned(60))

        for predictor in [ag.Predictor.load(sys.argv[1]) for _ in range(4)]:
            threading.Thread(target=predict, args=(predictor,), daemon=True).start()
        time.sleep(0.05)
    """
    assert python(code, str(model_file)).stderr == ""


@pytest.mark.parametrize("delay", ["0.01", "0.02", "0.05"])
def test_exit_while_a_model_is_being_opened_is_clean(model_file, delay):
    code = """
        import os, sys, threading, time
        from agentguard.prediction import live

        def reload():
            while True:
                os.utime(os.environ["AGENTGUARD_MODEL"])
                live.refresh()

        live.refresh()
        threading.Thread(target=reload, daemon=True).start()
        time.sleep(float(sys.argv[1]))
    """
    assert python(code, delay, AGENTGUARD_MODEL=str(model_file)).stderr == ""
