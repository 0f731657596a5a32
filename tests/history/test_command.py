import json
import subprocess
import sys
from pathlib import Path

import pytest

from agentguard._cli import main
from agentguard.stores import open_store
from tests.history.helpers import START, write_csv

HEADER = ("started_at", "task", "duration_s", "outcome")
NAME = "[red]扫描\x1b[2J"


@pytest.fixture
def history(capfd):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(["history", *arguments])
        out, errors = capfd.readouterr()
        assert stopped.value.code == code, errors
        return errors if code else json.loads(out) if "--json" in arguments else out

    write_csv("runs.csv", [(START + n, NAME, n, "ok" if n < 101 else "timeout") for n in range(102)], HEADER)
    return run


def test_import_then_show(history):
    assert history("import", "runs.csv") == "Added 102 rows from runs.csv.\n"
    assert history("import", "runs.csv", "--json") == {"added": 0, "known": 102, "surplus": 0}
    (task,) = history("show", "--json")
    assert [task[key] for key in ("task", "count", "p50", "p95", "p99")] == [NAME, 102, 50, 95, 99]
    assert history("show").splitlines()[1].split() == ["[red]扫描\\x1b[2J", "102", "50s", "95s", "99s", "1.0%"]


def test_an_empty_store_says_how_to_get_data_in(history):
    assert "history import FILE" in history("show")
    assert history("show", "--json") == history("timeouts", "--json") == []
    assert len(history("export").splitlines()) == 1


def test_bad_input_is_one_line(history):
    write_csv("bad.csv", [(START, "scan", "x")])
    assert history("import", "bad.csv", code=2).startswith("agentguard: bad.csv: line 2: duration_s is 'x'")
    assert "no task named 'scna'" in history("show", "--task", "scna", code=2)
    assert "no timeout has the id" in history("false-kill", "abc", code=2)


@pytest.mark.parametrize("target", [[], ["copy.csv"], ["--out", "copy.csv.gz"]])
def test_marks_survive_an_export(history, target):
    history("import", "runs.csv")
    (timeout,) = history("timeouts", "--json")
    assert timeout["id"] in history("timeouts")
    assert history("false-kill", timeout["id"], "--took", "130", "--json")["marked"]
    printed = history("export", *target)
    if not target:
        Path("printed.csv").write_text(printed, encoding="utf-8")
    other = ["--store", "sqlite:///other.db"]
    history("import", target[-1] if target else "printed.csv", *other)
    assert history("show", "--json", *other) == history("show", "--json")
    assert history("timeouts", "--json", *other) == [timeout | {"false_kill": True}]


@pytest.mark.parametrize("command", [["history", "export"], ["report", "--out"], ["train", "--out"]])
@pytest.mark.parametrize("target", ["own.db", "own.db-wal", "other.db", "link"])
def test_no_command_writes_over_a_store(history, capfd, command, target):
    for name in ("own", "other"):
        history("import", "runs.csv", "--store", f"sqlite:///{name}.db")
        open_store(f"sqlite:///{name}.db").close()
    Path("link").symlink_to("own.db")
    with pytest.raises(SystemExit, match="2"):
        main([*command, target, "--store", "sqlite:///own.db"])
    assert "belongs to a store" in capfd.readouterr().err
    assert [history("show", "--json", "--store", f"sqlite:///{name}.db")[0]["count"] for name in ("own", "other")] == [
        102
    ] * 2


@pytest.mark.parametrize("command", [["history", "import"], ["replay", "--no-train"], ["train"]])
def test_every_command_takes_the_options_and_names_unused_columns(capfd, command):
    write_csv(
        "runs.csv", [(f"01/02/2026 10:{n:02}", "scan", 900 + n, "x") for n in range(60)], ("At", "task", "Ms", "Note")
    )
    with pytest.raises(SystemExit, match=r"[01]"):
        main([*command, "runs.csv", "--column", "started_at=At", "--column", "duration_ms=Ms", "--date-order", "dmy"])
    assert "runs.csv: columns not used: Note" in capfd.readouterr().err


def test_a_pipe_is_read_like_a_file():
    command = [sys.executable, "-m", "agentguard", "history", "import", "/dev/stdin"]
    text = "started_at,task,duration_s\n01/02/2026,café,1\n13/02/2026,café,1\n"
    assert b"Added 2 rows" in subprocess.run(command, input=text.encode("cp1252"), capture_output=True).stdout
