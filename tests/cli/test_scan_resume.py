"""Which results a scan takes from earlier, and which items it never runs twice."""

import os
import random
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from agentguard import runs
from agentguard._cli.scan.items import Template, batch_of, in_batches, label_of
from agentguard._cli.scan.outputs import OutputFiles, Spool, remove_orphans
from agentguard.stores import open_store
from tests.cli.commands import SCRIPT, TOOL, cli, crash, log, report, scan, start
from tests.support import eventually


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_an_unfinished_scan_resumes_whatever_items_have_come_or_gone():
    crash("gone", "kept", "crash")
    done = scan(input="new\nkept\ncrash")
    assert (log(), done.stdout) == (["new", "crash"], "saw new\nsaw kept\nsaw crash\n")
    assert "1 result came from earlier" in done.stderr
    assert report("kept")["earlier"] == 0


def test_another_folder_has_a_scan_of_its_own_in_a_shared_store(monkeypatch):
    store = ["--store", f"sqlite:///{os.getcwd()}/shared.db"]
    for folder in ("one", "two"):
        Path(folder).mkdir()
    monkeypatch.chdir("one")
    crash(*store, "a", "crash")
    monkeypatch.chdir("../two")
    assert report(*store, "a", "crash")["earlier"] == 0


def test_scans_run_side_by_side_and_each_goes_back_to_its_own_run():
    Path("hang").touch()
    with start("-j1", "a", "slow") as one, start("-j1", "b", "slow") as other:
        try:
            eventually(lambda: log().count("slow") == 2)
        finally:
            one.kill()
            other.kill()
    Path("hang").unlink()
    assert [report(item, "slow")["earlier"] for item in "ab"] == [1, 1]


@pytest.mark.parametrize("store", [[], ["--store", "sqlite:///data/own.db"]])
def test_our_own_store_is_never_an_item_nor_part_of_one(store):
    write({"data/own.db.txt": ""})
    tool = ["sh", "-c", "head -c 99999 /dev/zero"]
    scan(*store, "--id", "x", "data", ".", tool=tool)
    files = "\n".join(str(path) for path in Path().rglob("*") if path.is_file())
    assert files.count("\n") > 1
    assert [each["item"] for each in report(*store, input=files, tool=["true"])["done"]] == ["data/own.db.txt"]
    assert report(*store, "--id", "x", "data", ".", tool=tool)["earlier"] == 2


def test_a_result_holds_while_the_content_does_also_in_a_fresh_checkout(monkeypatch):
    names = ["same", "edited", "folder", "deep", "renamed", "linked"]
    files = ["same", "edited", "folder/a", "deep/er/a", "renamed/a", "target"]
    write({f"old/{name}": "1" for name in files})
    monkeypatch.chdir("old")
    os.mkdir("linked")
    os.symlink("../target", "linked/a")
    crash(*names, "crash")
    shutil.copytree(".", "../new", symlinks=True, copy_function=shutil.copyfile)
    monkeypatch.chdir("../new")
    before = os.stat("../old/edited")
    write({"edited": "2", "deep/er/a": "2", "target": "2"})
    os.utime("edited", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.rename("renamed/a", "renamed/b")
    scan(*names, "crash")
    assert log() == ["edited", "deep", "renamed", "linked", "crash"]


@pytest.mark.parametrize(
    ("options", "tool", "edited"),
    [
        ([], ["./tool"], "tool"),
        ([], ["sh", "script"], "script"),
        ([], ["sh", "-c", 'sh lib/check.sh "$0"'], "lib/check.sh"),
        (["--depends", "rules"], TOOL, "rules/a"),
        ([], ["sh", "-c", 'echo "$0" >> log', "{}", "--input=in/{}.txt"], "in/a.txt"),
    ],
    ids=["program", "script", "script in a shell line", "--depends", "path built from the item"],
)
def test_a_result_holds_while_the_scanner_is_the_same(options, tool, edited):
    write(dict.fromkeys(["tool", "script", "lib/check.sh", "rules/a", "in/a.txt"], f"#!/bin/sh\n{SCRIPT}"))
    Path("tool").chmod(0o700)
    for change in ("", "", "# changed"):
        with open(edited, "a") as file:
            file.write(change)
        scan("--id", "x", *options, "a", tool=tool)
    assert log() == ["a", "a"]


def test_files_that_the_command_writes_do_not_spoil_its_results():
    write({"log": "", "a": "1"})
    for _ in range(2):
        scan("--id", "x", "a", tool=["sh", "-c", 'cp "$1" "$2"; echo "$1" >> "$0"', "log", "{}", "{}.out"])
    assert log() == ["a"]


def test_a_file_that_was_edited_while_it_was_scanned_is_scanned_again():
    for _ in range(2):
        write({"file": "before"})
        scan("--id", "x", "file", tool=["sh", "-c", "echo after > $0; echo $0 >> log"])
    assert log() == ["file", "file"]


def test_a_pipe_is_left_for_the_command_to_read():
    os.mkdir("folder")
    os.mkfifo("folder/pipe")
    assert scan("folder", "folder/pipe", tool=["ls"]).stdout == "pipe\nfolder/pipe\n"


LOUD = ["sh", "-c", "echo $0 >> log; seq 20000"]


@pytest.mark.parametrize("effects", [False, True])
def test_long_output_replays_and_is_never_printed_damaged(effects):
    options = ["--id", "x", *["--not-idempotent"] * effects, "a"]
    first, second = (scan(*options, tool=LOUD).stdout for _ in range(2))
    assert (second, len(first.split()), log()) == (first, 20000, ["a"])
    [file] = Path(".agentguard").glob("*-output/*/*")
    file.write_bytes(file.read_bytes().replace(b"1", b"7"))
    done = scan(*options, tool=LOUD)
    assert (done.stdout, log()) == (("", ["a"]) if effects else (first, ["a", "a"]))
    assert ("was lost" in done.stderr) == effects


def test_output_goes_with_its_run():
    scan("--id", "x", "a", tool=LOUD)
    cli("runs", "delete", "x")
    scan("a")
    assert not list(Path(".agentguard").glob("*-output/*"))


def test_a_store_on_another_machine_carries_the_output():
    store, data = open_store("memory://scan-output"), os.urandom(5 << 20)
    with ExitStack() as stack:
        spool = Spool(files := OutputFiles(store, "run", stack))
        spool.add(data)
        files.upload(kept := spool.close())
    with ExitStack() as stack:
        files = OutputFiles(store, "run", stack)
        assert files.recover(kept)
        assert b"".join(files.chunks(kept)) == data
    remove_orphans(store)
    assert store.blob_keys("") == []


def test_saved_batches_are_found_again_among_other_items():
    crash("-n2", "a", "b", "c", "gone", "crash")
    assert scan("-n3", "new", "a", "b", "c", "crash").returncode == 0
    assert sorted(log()) == ["c", "crash", "new"]


def test_every_item_lands_in_exactly_one_batch():
    for seed in range(300):
        draw = random.Random(seed)
        effects, names = draw.random() < 0.5, [*"abcdefg", "it's", "a b", "", "x\ny"]
        old = list(in_batches(draw.sample(names, 7), draw.randint(1, 4), Template(("tool",))))
        saved = {item: batch_of(label_of(batch)) for batch in old for item in batch}
        items = draw.sample(names, 8) if effects else draw.choices(names, k=12)
        new = list(in_batches(items, draw.randint(1, 4), Template(("tool",)), saved.get, effects=effects))
        if effects:
            run = [item for batch in new if batch not in old for item in batch]
            assert sorted(run) == sorted(set(items) - saved.keys()), seed
        else:
            assert sorted(item for batch in new for item in batch) == sorted(items), seed


def test_runs_show_names_the_items():
    crash("--id", "x", "--not-idempotent", "first-item", "crash")
    shown = cli("runs", "show", "x").stdout
    assert "first-item" in shown
    assert [call.item for call in runs.inspect_run("x").unsettled] == ["crash"]


# With effects


def test_no_edit_makes_an_item_with_effects_run_twice():
    write({"a": "1", "b": "1", "script": SCRIPT})
    crash("--not-idempotent", "a", "b", "crash", tool=["sh", "script"])
    write({"a": "edited", "script": SCRIPT + "# edited"})
    os.remove("b")
    done = scan("--not-idempotent", "new", "./a", "b", "crash", "new", tool=["sh", "script"])
    assert (done.returncode, log()) == (1, ["new"])
    assert "1 repeated item" in done.stderr


def test_with_an_id_even_another_command_does_not_run_an_item_twice():
    scan("--id", "mail", "--not-idempotent", "a")
    done = scan("--id", "mail", "--not-idempotent", "a", "b", tool=["env", *TOOL])
    assert (log(), "another command" in done.stderr) == (["a", "b"], True)


def test_other_batches_do_not_run_an_item_twice():
    crash("--not-idempotent", "-n2", "a", "b", "c", "crash", "d")
    found = report("--not-idempotent", "-n3", "new", "b", "c", "d")
    assert (log(), found["failed"][0]["items"]) == (["new", "d"], ["c", "crash"])


def test_an_unknown_outcome_is_named_also_when_its_item_has_gone():
    crash("--not-idempotent", "a", "crash")
    done = scan("--not-idempotent", "a", "b")
    assert (done.returncode, log()) == (1, ["b"])
    assert "failed: crash: its outcome is unknown" in done.stderr


def test_with_effects_nothing_starts_until_all_input_is_read():
    with start("--not-idempotent", stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"first\n" + b"\n" * 500_000)  # More than a pipe holds, so the first has been read.
        process.communicate(b"\0")
    assert (process.returncode, log()) == (2, [])


@pytest.mark.parametrize("second", [["--not-idempotent"], [], ["--not-idempotent", "--fresh"]])
def test_a_scan_beside_one_with_effects_is_refused(second):
    Path("hang").touch()
    with start("--not-idempotent", "slow") as first:
        try:
            eventually(log)
            done = scan(*second, "other")
        finally:
            first.kill()
    assert (done.returncode, "another scan" in done.stderr, log()) == (2, True, ["slow"])


def test_forgetting_not_idempotent_repeats_nothing_and_fresh_starts_over():
    crash("--not-idempotent", "a", "crash")
    done = scan("a", "crash")
    assert (done.returncode, "--not-idempotent" in done.stderr, log()) == (2, True, [])
    assert (scan("--fresh", "a", "crash").returncode, log()) == (0, ["a", "crash"])
    assert [run.finished for run in runs.list_runs()] == [True]


def test_with_effects_a_failure_does_not_stick_because_other_items_went_on():
    Path("hang").touch()
    write({"works": f"#!/bin/sh\n{SCRIPT}"})
    Path("works").chmod(0o700)
    options = ["--not-idempotent", "--budget", "2s", "./missing", "./works"]
    tool = ["{}", "{}", "slow"]
    assert [each["item"] for each in report(*options, tool=tool)["failed"]] == ["./missing", "./works"]
    Path("hang").unlink()
    shutil.copy("works", "missing")
    [run] = runs.list_runs()
    assert cli("runs", "settle", run.run_id, "--rerun").returncode == 0
    assert report(*options[:1], *options[3:], tool=tool)["complete"]
    assert runs.inspect_run(run.run_id).finished


def test_the_output_of_a_failed_item_is_not_kept():
    assert len(scan("a", tool=["sh", "-c", "seq 20000; kill -9 $$"]).stdout.split()) == 20000
    assert not list(Path(".agentguard").glob("*-output/*/*"))
