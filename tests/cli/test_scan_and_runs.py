import asyncio
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest

import agentguard as ag
from agentguard._cli.options import Duration
from tests.support import eventually

AGENTGUARD = [sys.executable, "-m", "agentguard"]
# Logs its item, hangs on "slow" while the file "hang" exists, and complains about "bad".
TOOL = [
    "sh",
    "-c",
    'echo "$1" >> log; [ "$1" = slow -a -e hang ] && sleep 600; echo "saw $1"; [ "$1" != bad ]',
    "-",
    "{}",
]


def cli(*arguments, **options):
    return subprocess.run([*AGENTGUARD, *arguments], capture_output=True, text=True, **options)


def log():
    return Path("log").read_text().splitlines() if Path("log").exists() else []


def test_items_stay_text_output_is_in_order_and_a_non_zero_exit_is_a_result():
    items = ["a b", "bad", "$(touch hacked); *"]
    done = cli("scan", "--", *TOOL, input="\r\n".join([*items, "", ""]))
    assert (done.returncode, done.stdout) == (0, "".join(f"saw {item}\n" for item in items))
    assert "3 done (1 non-zero)" in done.stderr
    assert not Path("hacked").exists()
    assert cli("scan", "--check", "bad", "--", *TOOL).returncode == 3


def test_a_file_named_like_an_option_is_passed_as_a_path():
    Path("--help").write_text("content")
    assert cli("scan", "-0", "--", "cat", input="--help\0").stdout == "content"


def test_a_finished_scan_runs_afresh_unless_it_has_an_id_and_an_edited_file_is_scanned_again():
    Path("file").write_text("1")
    for _ in range(2):
        cli("scan", "one", "--", *TOOL)
    outputs = [cli("scan", "--id", "named", "two", "file", "-j1", "--", *TOOL).stdout for _ in range(2)]
    Path("file").write_text("22")
    cli("scan", "--id", "named", "two", "file", "--", *TOOL)
    assert outputs == ["saw two\nsaw file\n"] * 2
    assert log() == ["one", "one", "two", "file", "file"]


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_scan_resumes(how, code):
    Path("hang").touch()
    command = ["scan", "-j1", "--json", "first", "slow", "last", "--", *TOOL]
    with subprocess.Popen([*AGENTGUARD, *command]) as process:
        eventually(lambda: "slow" in log())
        process.send_signal(how)
    assert process.returncode == code
    Path("hang").unlink()
    report = json.loads(cli(*command).stdout)
    assert [each["stdout"] for each in report["done"]] == ["saw first\n", "saw slow\n", "saw last\n"]
    assert log() == ["first", "slow", "slow", "last"]


def test_an_item_with_effects_that_timed_out_waits_to_be_settled():
    Path("hang").touch()
    command = ["scan", "--id", "mail", "--not-idempotent", "--timeout", "2s", "--json", "slow", "--", *TOOL]
    assert "timed out" in json.loads(cli(*command).stdout)["failed"][0]["error"]
    Path("hang").unlink()
    assert (cli(*command).returncode, log()) == (1, ["slow"])
    assert "outcome unknown" in cli("runs", "show", "mail").stdout
    assert cli("runs", "settle", "mail", "--rerun").returncode == 0
    assert (cli(*command).returncode, log()) == (0, ["slow", "slow"])


def test_a_budget_leaves_items_pending():
    Path("hang").touch()
    done = cli("scan", "--budget", "1s", "-j1", "--json", "slow", "last", "--", *TOOL)
    assert (done.returncode, json.loads(done.stdout)["pending"]) == (1, ["slow", "last"])


def test_a_terminal_gets_a_progress_bar_with_an_eta():
    reader, terminal = pty.openpty()
    command = [*AGENTGUARD, "scan", "-j1", *["0.1"] * 8, "--", "sleep"]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert b"8/8" in shown
    assert b"to go" in shown


def test_runs_are_listed_shown_settled_and_removed():
    @ag.step(name="[red]pay\x1b")
    async def pay():
        raise ConnectionError

    @ag.step(idempotent=True, attempts=1)
    async def checkout():
        return await pay()

    async def main():
        async with ag.resumable("order"), ag.budget(name="billing"):
            return await checkout()

    with pytest.raises(ConnectionError):
        asyncio.run(main())
    assert [(run["id"], run["state"]) for run in json.loads(cli("runs", "list", "--json").stdout)] == [
        ("order", "unsettled")
    ]
    lines = cli("runs", "show", "order").stdout.splitlines()
    assert [line.split()[1] for line in lines[1:4]] == ["billing", "checkout", "[red]pay\\x1b"]
    assert len(json.loads(cli("runs", "show", "order", "--json").stdout)["calls"]) == 2
    cli("runs", "settle", "order", "--result", '{"id": 7}')
    assert asyncio.run(main()) == {"id": 7}
    assert json.loads(cli("runs", "prune", "--json").stdout) == {"deleted": []}
    assert cli("runs", "delete", "order").returncode == 0
    assert "no runs" in cli("runs", "list").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scan", "a"], "after --"),
        (["scan", "a", "--", "no-such-program"], "no-such-program"),
        (["scan", "--budget", "soon", "a", "--", "true"], "soon"),
        (["scan", "--timeout", "1x", "a", "--", "true"], "1x"),
        (["runs", "show", "missing"], "missing"),
        (["runs", "list", "--store", "ftp://x"], "ftp"),
        (["nonsense"], "nonsense"),
    ],
)
def test_mistakes_are_one_line(arguments, cause):
    done = cli(*arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def test_durations():
    assert [Duration()(text) for text in ("90", "500ms", "1h30m", "1.5 M", "7d")] == [90, 0.5, 5400, 90, 604_800]
    for text in ("", "-1", "1h30", "m"):
        with pytest.raises(click.BadParameter):
            Duration()(text)


@pytest.mark.parametrize(("result", "printed"), [("null", ""), ('"sent"', "sent"), ('{"id": 7}', "")])
def test_an_item_can_be_settled_as_done_by_the_command_that_its_error_gives(result, printed):
    command = ["scan", "--id", "my mail", "--not-idempotent", "--timeout", "1s", "600", "--", "sleep"]
    cli(*command)
    advice = shlex.split(cli(*command).stderr.split("`")[1])
    assert cli(*advice[1:], "--result", result).returncode == 0
    done = cli(*command)
    assert (done.returncode, done.stdout) == (0, printed)


def test_a_timeout_of_zero_is_refused():
    done = cli("scan", "--timeout", "0", "item", "--", "echo")
    assert (done.returncode, done.stderr) == (2, "agentguard: --timeout must be above zero\n")


def test_a_program_that_is_missing_has_had_no_effect():
    command = ["scan", "--not-idempotent", "./job", "--", "{}"]
    assert "no program './job'" in cli(*command).stderr
    Path("job").write_text("#!/bin/sh\necho ran")
    Path("job").chmod(0o700)
    assert cli(*command).stdout == "ran\n"


@pytest.mark.parametrize("then", ["reads", "leaves", "interrupts"])
def test_a_reader_that_stalls_neither_holds_up_nor_fails_the_items(then):
    command = ["scan", "-j1", "a", "b", "--", "sh", "-c", 'seq 100000; echo "$0" >> log']
    with subprocess.Popen([*AGENTGUARD, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        eventually(lambda: log() == ["a", "b"])
        if then == "reads":
            assert len(process.stdout.readlines()) == 200_000
        elif then == "leaves":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == (130 if then == "interrupts" else 0)


def test_output_that_cannot_be_written_is_an_error():
    Path("read-only").touch()
    with open("read-only") as file:
        done = subprocess.run([*AGENTGUARD, "scan", "a", "--", "echo"], stdout=file, stderr=subprocess.PIPE)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_report_can_go_to_standard_output():
    assert cli("report", "--out", "-").stdout.rstrip().endswith("</html>")
    assert not Path("-").exists()
