import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from agentguard import runs
from tests.agents.provider import Reply, Server
from tests.support import ROOT

AUDIT = [sys.executable, str(ROOT / "docs/examples/audit.py")]


def audit(*arguments):
    return subprocess.run([*AUDIT, *map(str, arguments)], capture_output=True, text=True, check=True)


def report(*arguments):
    return json.loads(audit("--json", *arguments).stdout)


def findings(report):
    return [(Path(each["path"]).name, each["line"], each["rule"]) for each in report["findings"]]


@pytest.fixture
def big_project():
    Path("project").mkdir()
    for number in range(1200):
        Path(f"project/{number}.py").write_text("x = [1, 2, 3]\n" * (number % 30) * 10 + "eval(x)\n")
    return "project"


def test_it_finds_real_problems_and_a_broken_file_is_one_of_them():
    Path("code").mkdir()
    Path("code/a.py").write_text(
        "import subprocess as sp\nfrom requests import get\n"
        "sp.run(c, shell=True)\nget(u)\nget(u, timeout=1)\nmodel.eval()\neval(text)\n"
    )
    Path("code/broken.py").write_text("def (:\n")
    Path("code/deep.py").write_text("x = " + "-" * 100_000 + "1")
    Path("code/latin.py").write_bytes(b"# coding: latin-1\nexec('\xe9')\n")
    Path(os.fsdecode(b"code/\xff.py")).write_bytes(b"\0\xff")
    assert [rule for *_, rule in findings(report("code"))] == [
        *["shell", "no-timeout", "eval"],
        *["unparsable", "unparsable", "exec", "unparsable"],
    ]
    shown = audit("code")
    assert "7 findings in 5 files" in shown.stdout
    assert "└─ report" in shown.stdout
    assert "scanned 5 of 5" in shown.stderr


def test_only_an_edited_file_is_scanned_again():
    Path("code").mkdir()
    for name in "ab":
        Path(f"code/{name}.py").write_text("eval(x)\n")
    report("code")
    Path("code/b.py").write_text("exec(x)\n")
    assert findings(report("code")) == [("a.py", 1, "eval"), ("b.py", 1, "exec")]
    assert len(runs.inspect_run(runs.list_runs()[0].run_id).calls) == 3


def test_a_model_writes_the_summary_once_and_its_failure_costs_no_finding():
    Path("code.py").write_text("eval(x)\n")
    with Server() as server:
        options = ["code.py", "--model-url", f"{server.url}/v1", "--model", "small"]
        server.script = lambda request: Reply("no such model", status=404)
        failed = report(*options)
        server.script = lambda request: Reply("Remove the eval.")
        summaries = [report(*options)["summary"] for _ in range(2)]
    assert findings(failed) == [("code.py", 1, "eval")] and "404" in failed["summary"]
    assert summaries == ["Remove the eval."] * 2
    assert len(server.requests) == 2 and "code.py:1" in str(server.requests[-1].body)


def test_a_missing_path_is_one_line():
    done = subprocess.run([*AUDIT, "nowhere"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "audit: there is no such file or folder: nowhere\n")


def test_short_budgets_a_kill_and_ctrl_c_lead_to_the_same_findings(big_project):
    assert report(big_project, "--budget", 0.001) | {"tier": ""} == {
        "done": 0,
        "pending": 1200,
        "findings": [],
        "tier": "",
        "summary": "",
    }
    for how, code, reached in [(signal.SIGKILL, -9, "250"), (signal.SIGINT, 130, "500")]:
        with subprocess.Popen([*AUDIT, big_project, "--budget", "19"], stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if line.startswith(f"scanned {reached} "))
            process.send_signal(how)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == code
    seconds = 2
    while (latest := report(big_project, "--budget", seconds))["pending"]:
        assert latest["done"] + latest["pending"] == 1200
        seconds *= 1.5  # On a busy machine, starting up can take all of a short budget.
    assert sorted(findings(latest)) == sorted((f"{n}.py", n % 30 * 10 + 1, "eval") for n in range(1200))


def test_a_first_run_reaches_the_onnx_tier(big_project):
    assert report(big_project)["tier"] == "model"
