import csv
import json

import pytest

import agentguard as ag
from agentguard.cli import main
from agentguard.prediction import live
from agentguard.prediction.live import models
from agentguard.stores import open_store
from tests.live.helpers import learnable_rows, seed, steady_rows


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
    assert len(models.keys(open_store())) == 1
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


@pytest.mark.parametrize("name", ["train"])
def test_a_bad_row_is_named_by_its_line(command, name):
    rows = steady_rows("tool", 10)
    rows[3] = rows[3]._replace(duration="soon")
    code, text = command(name, write(rows))
    assert code == 2 and "line 5" in text and text.count("\n") == 1
