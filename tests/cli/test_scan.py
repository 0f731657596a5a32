import json
import os
import pty
import re
import resource
import select
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import click
import pytest

from agentguard._cli.options import Duration
from tests.cli.commands import AGENTGUARD, TOOL, cli, log, report, scan, start
from tests.support import eventually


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


def on_a_terminal(*arguments, tool, stdout=None):
    reader, terminal = pty.openpty()
    with start(*arguments, tool=tool, stdout=stdout or terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
        os.close(terminal)
        sent = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                sent += chunk
    os.close(reader)
    return sent.decode()


def screen(sent):
    """What is left to read once the terminal has moved back and erased as it was told."""
    text, *rest = re.split(r"\x1b\[(\d+)D\x1b\[K", sent)
    for back, more in zip(rest[::2], rest[1::2], strict=True):
        text = text[: max(len(text) - int(back), text.rfind("\n") + 1)] + more
    return text.splitlines()


def test_a_terminal_gets_a_progress_bar_with_an_eta_that_erases_nothing():
    sent = on_a_terminal("-j1", *"abcdef", tool=["sh", "-c", "sleep 0.12; printf no-newline-$0"])
    assert "6/6" in sent
    assert "to go" in sent
    *output, summary = screen(sent)
    assert "".join(output) == "".join(f"no-newline-{item}" for item in "abcdef")
    assert summary == "6 done (0 non-zero), 0 failed, 0 pending."


def test_the_bar_gives_way_to_a_reader_that_may_share_its_terminal():
    sent = on_a_terminal("-j1", "a", "b", tool=["sh", "-c", "echo $0; sleep 0.15"], stdout=subprocess.PIPE)
    assert "2/2" not in sent


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scan", "a"], "after --"),
        (["scan", "a", "--", "no-such-program"], "no-such-program"),
        (["scan", "--budget", "soon", "a", "--", "true"], "soon"),
        (["scan", "--timeout", "1x", "a", "--", "true"], "1x"),
        (["scan", "--idle", "0", "a", "--", "true"], "--idle"),
        (["scan", "--memory", "500", "a", "--", "true"], "500M"),
        (["scan", "--depends", "no-rules", "a", "--", "true"], "no-rules"),
        (["scan", "-n2", "a", "--", "sh", "-c", "echo {}"], "--batch"),
        (["scan", "a", "--", "echo {}"], "separate words"),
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


@pytest.mark.parametrize("as_json", [False, True])
def test_what_a_crashed_or_timed_out_item_printed_is_shown(as_json):
    tool = ["sh", "-c", "printf out-$0; echo err-$0 >&2; [ $0 = dies ] && kill -SEGV $$; sleep 600"]
    done = scan("--idle", "1s", *["--json"] * as_json, "dies", "hangs", tool=tool)
    assert done.returncode == 1
    if as_json:
        failed = json.loads(done.stdout)["failed"]
        assert [(each["stdout"], each["stderr"]) for each in failed] == [
            ("out-dies", "err-dies\n"),
            ("out-hangs", "err-hangs\n"),
        ]
    else:
        assert done.stdout == "out-dies\nout-hangs\n"
        assert done.stderr.startswith("err-dies\nerr-hangs\nfailed: dies: the command was killed: Segmentation")


def test_output_keeps_an_item_from_being_idle():
    done = scan("--idle", "1.5s", "a", tool=["sh", "-c", "for n in $(seq 20); do echo; sleep 0.1; done"])
    assert (done.returncode, done.stdout) == (0, "\n" * 20)


@pytest.mark.parametrize("how", [[], ["--json"]])
def test_memory_does_not_grow_with_the_output(how):
    def peak(size):
        tool = ["sh", "-c", f"yes 0123456789 | head -c {size}"]
        with open("out", "wb") as out, start(*how, "a", tool=tool, stdout=out) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert (status, os.path.getsize("out") >= size) == (0, True)
        return usage.ru_maxrss << 10

    assert peak(70 << 20) < peak(1) + (25 << 20)
    assert not list(Path(".agentguard").glob("*-output/*"))


def test_json_keeps_characters_whole_across_the_pieces_of_a_long_output():
    Path("text").write_bytes(b"a" + ('é"\n' * 400_000).encode() + b"\xff")
    assert report("text", tool=["cat"])["done"][0]["stdout"] == "a" + 'é"\n' * 400_000 + "\ufffd"


def test_items_start_while_the_input_is_still_being_read():
    with start(stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"first\nsec")
        assert process.stdout.readline() == b"saw first\n"
        assert process.communicate(b"ond")[0] == b"saw second\n"


def test_a_budget_ends_a_scan_whose_input_never_does():
    with start("--budget", "1s", stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"first\n")
        assert process.wait(60) == 1
        assert b"or more pending" in process.stderr.read()


@pytest.mark.parametrize("null", [False, True])
def test_odd_names_reach_the_command_unchanged_and_resume(null):
    names = [b"caf\xe9 \xff", b"it's", b"{}", b"\x1b[2J", *([b"two\nlines", b" "] if null else [])]
    options = {"input": (b"\0" if null else b"\n").join(names), "text": False}
    for note in (b"0 pending.\n", b"came from earlier.\n"):
        done = scan("--id", "odd", *["-0"] * null, tool=["printf", "<%s>"], **options)
        assert done.stdout == b"".join(b"<%b>" % name for name in names)
        assert done.stderr.endswith(note)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"a\0b\0", b"-0"), ("a\n".encode("utf-16"), b"UTF-16"), (b"a" * 200_000, b"longer")],
    ids=["NUL", "UTF-16", "long"],
)
def test_input_that_cannot_be_items_is_refused(data, cause):
    done = scan(input=data, text=False)
    assert (done.returncode, cause in done.stderr, log()) == (2, True, [])


def test_a_byte_order_mark_is_no_part_of_the_first_item():
    assert scan(input="a\r\nb".encode("utf-8-sig"), text=False).stdout == b"saw a\nsaw b\n"


def test_jobs_follow_the_cores_that_the_process_may_use():
    one_core = {min(os.sched_getaffinity(0))}
    tool = ["sh", "-c", "mkdir busy && sleep 0.1 && rmdir busy"]
    done = cli("scan", "--check", *"abc", "--", *tool, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    assert done.returncode == 0


def test_jobs_stay_within_the_limit_on_open_files():
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    done = cli("scan", "-j50", *["0.01"] * 50, "--", "sleep", preexec_fn=limit)
    assert (done.returncode, "ulimit" in done.stderr) == (0, True)


def test_batches_put_several_items_in_one_command():
    assert scan("-n2", *"abc", tool=["echo", "-f={}", "end"]).stdout == "-f=a -f=b end\n-f=c end\n"
    assert [each["items"] for each in report("-n2", *"abc")["done"]] == [["a", "b"], ["c"]]


def test_a_batch_is_never_too_long_for_the_system():
    items = [f"{number:01000}" for number in range(3000)]
    assert scan("-n", "5000", tool=["echo"], input="\n".join(items)).stdout.split() == items


def test_halting_starts_nothing_after_a_finding_and_tries_it_again_next_time():
    for _ in range(2):
        done = scan("--halt", "good", "bad", "later")
        assert (done.returncode, done.stdout) == (3, "saw good\nsaw bad\n")
        assert "1 pending" in done.stderr
    assert log() == ["good", "bad", "bad"]


def test_a_halted_scan_with_effects_goes_on_without_repeating_any():
    codes = [scan("--halt", "--not-idempotent", "good", "bad", "later").returncode for _ in range(2)]
    assert (codes, log()) == ([3, 3], ["good", "bad", "later"])


def test_tags_begin_every_line():
    done = scan("--tag", "a", "b\nc", tool=["sh", "-c", "printf '1\\n\\n2'; echo 3 >&2"])
    assert done.stdout == "a\t1\na\t\na\t2\nb\\nc\t1\nb\\nc\t\nb\\nc\t2\n"
    assert done.stderr.startswith("a\t3\nb\\nc\t3\n")


def test_unordered_output_does_not_wait_for_earlier_items():
    tool = ["sh", "-c", "[ $0 = first ] && until [ -e go ]; do sleep 0.01; done; echo $0"]
    with start("-j2", "--unordered", "first", "second", tool=tool, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            assert select.select([process.stdout], [], [], 60)[0]
        finally:
            Path("go").touch()
        assert process.stdout.read() == b"second\nfirst\n"


def test_a_dry_run_prints_the_commands_and_touches_nothing():
    done = scan("--dry-run", "-n2", "a b", "c", "d", tool=["touch"])
    assert (done.returncode, done.stdout, os.listdir()) == (0, "touch 'a b' c\ntouch d\n", [])


def test_output_that_finds_no_room_fails_its_item_and_stops_the_scan():
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))

    tool = ["sh", "-c", "echo $0 >> log; head -c $0 /dev/zero"]
    done = scan("1", "2000000", "2", tool=tool, preexec_fn=small_files)
    assert (done.returncode, done.stdout) == (1, "\0")
    assert "failed: 2000000: its output cannot be kept" in done.stderr
    assert len(scan("1", "2000000", "2", tool=tool).stdout) == 2_000_003
    assert log() == ["1", "2000000", "2000000", "2"]


def test_commands_can_run_in_a_sandbox(program):
    program("bwrap")
    Path("out").mkdir()
    tool = ["sh", "-c", "[ $0 = spins ] && while :; do :; done; [ $0 = dies ] && kill -SEGV $$; touch $0"]
    found = report("--writable", "out", "--cpu", "0.2s", "--memory", "1G", "out/a", "b", "spins", "dies", tool=tool)
    assert [(each["item"], each["returncode"]) for each in found["done"]] == [("out/a", 0), ("b", 1)]
    assert [each["item"] for each in found["failed"]] == ["spins", "dies"]
    assert "CPU limit" in found["failed"][0]["stderr"]
    assert (Path("out/a").exists(), Path("b").exists()) == (True, False)


def test_closed_streams_are_no_error():
    done = scan("a", "b", tool=["sh", "-c", "echo $0 | tee -a log /dev/stderr"], preexec_fn=lambda: os.closerange(0, 3))
    assert (done.returncode, log()) == (0, ["a", "b"])
