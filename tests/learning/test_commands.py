import csv
import json

import pytest

import agentguard as ag
from agentguard._cli import main
from agentguard._learning import model_store
from agentguard.prediction import live
from agentguard.stores import open_store
from tests.learning.helpers import learnable_rows, seed, steady_rows


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        printed = capsys.readouterr()
        return ended.value.code, printed.out + printed.err

    return run


def write(rows, name="runs.csv"):
    with open(name, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["started_at", "task", "duration_s", "outcome", "f_pages"])
        writer.writerows([r.started_at, r.task, r.duration, r.outcome, (r.features or {}).get("pages")] for r in rows)
    return name


def test_train_stores_a_model_of_the_stores_history_and_exports_it(command):
    seed(learnable_rows(600))
    code, text = command("train", "--out", "model.onnx", "--json")
    report = json.loads(text)
    assert (code, report["outcome"], report["rows"], report["tiers"]) == (0, "trained", 600, {"render": "model"})
    assert len(model_store.keys(open_store())) == 1
    assert ag.Predictor.load("model.onnx").estimate("render", ag.learned(60)).source == "model"


def test_train_from_a_file_to_a_file_leaves_the_store_alone(command, tmp_path):
    code, text = command("train", write(learnable_rows(600)), "--out", "model.onnx")
    assert code == 0 and "600 attempts" in text and "Wrote model.onnx" in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "runs.csv"]


def test_train_from_a_file_serves_the_named_store(command):
    url = "sqlite:///other.db"
    assert command("train", write(learnable_rows(600)), "--store", url)[0] == 0
    command("history", "import", "runs.csv", "--store", url)
    assert live.state(url).tier("render") == "model"


def test_train_on_too_little_data_says_so_and_writes_nothing(command, tmp_path):
    code, text = command("train", write(steady_rows("tool", 10, count=20)), "--out", "model.onnx")
    assert code == 1 and "too little data (20 attempts" in text
    assert not (tmp_path / "model.onnx").exists()


def test_train_on_an_empty_store_says_how_to_get_history(command):
    code, text = command("train")
    assert code == 1 and "history import" in text


@pytest.mark.parametrize("name", ["train", "replay"])
def test_a_bad_row_is_named_by_its_line(command, name):
    rows = steady_rows("tool", 10)
    rows[3] = rows[3]._replace(duration="soon")
    code, text = command(name, write(rows))
    assert code == 2 and "line 5" in text and text.count("\n") == 1


def test_replay_shows_learned_limits_beside_the_fixed_limit_and_the_rules(command, tmp_path):
    file = write(steady_rows("quick", 2, count=500) + steady_rows("slow", 100, count=500))
    code, text = command("replay", file, "--default", "5m", "--no-train", "--json")
    report = json.loads(text)
    assert (code, report["rows"], report["fixed"]["wait"]) == (0, 1000, pytest.approx(300))
    assert report["learned"]["wait"] < 60 and report["learned"]["false_kills"] < 0.02
    assert len(report["rules"]) >= 4

    table = command("replay", file, "--default", "5m", "--no-train")[1]
    (line,) = [line for line in table.splitlines() if line.startswith("learned")]
    assert f"{report['learned']['false_kills']:.2%}" in line and f"{report['learned']['wait']:.3g} s" in line
    assert all(rule["name"] in table for rule in report["rules"])
    assert [path.name for path in tmp_path.iterdir()] == [file]


def test_replay_takes_one_task_and_another_target(command):
    file = write(steady_rows("quick", 2) + steady_rows("扫描", 100))
    report = json.loads(command("replay", file, "--task", "扫描", "--false-kill-rate", "0.05", "--json")[1])
    assert (report["rows"], report["limit"]["false_kill_rate"]) == (150, 0.05)
    assert command("replay", file, "--task", "other") == (2, "agentguard: runs.csv has no task named 'other'\n")


def test_replay_of_too_few_runs_says_how_many_it_needs(command):
    code, text = command("replay", write(steady_rows("tool", 10, count=3)))
    assert code == 2 and "at least 10 runs" in text
