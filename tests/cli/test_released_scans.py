"""Scans that 0.1.0 left unfinished."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from agentguard import runs
from tests.cli.fixtures import scans

RELEASED = Path(scans.__file__).with_name("scans-0.1.0.db")


@pytest.fixture(autouse=True)
def as_it_was_left(own_folder_and_settings):
    scans.lay_out()
    shutil.copy(RELEASED, "store.db")


def ran():
    return Path("log").read_text().split()


@pytest.mark.parametrize("name", ["named", "unnamed"])
def test_it_resumes_and_prints_the_earlier_output(name):
    done = scans.run(name, "--check")
    assert (done.returncode, done.stdout) == (3, "".join(f"saw {item}\n" for item in scans.ITEMS))
    assert "about file" in done.stderr
    assert ran() == ["third", "last"]


@pytest.mark.parametrize("name", ["named-effects", "unnamed-effects"])
def test_with_effects_the_item_that_was_cut_off_waits_to_be_settled(name):
    report = json.loads(scans.run(name, "--json").stdout)
    assert [each["item"] for each in report["done"]] == ["file", "folder", "last"]
    assert [each["item"] for each in report["failed"]] == ["third"]

    [call] = runs.inspect_run(report["id"], store="sqlite:///store.db").unsettled
    runs.settle(report["id"], call.id, rerun=True, store="sqlite:///store.db")
    assert scans.run(name).returncode == 0
    assert ran() == ["last", "third"]


@pytest.mark.parametrize(("edited", "again"), [("folder/inner", ["folder"]), ("bin/scanner", ["file", "folder"])])
def test_what_has_changed_since_is_scanned_again(edited, again):
    later = runs.inspect_run("named", store="sqlite:///store.db").calls[-1].started_at + 60
    os.utime(edited, (later, later))
    scans.run("named")
    assert ran() == [*again, "third", "last"]


@pytest.mark.parametrize("name", ["unnamed", "unnamed-effects"])
def test_in_the_default_store_it_is_found_with_other_items_and_in_batches(name):
    Path(".agentguard").mkdir()
    Path("store.db").rename(".agentguard/store.db")
    Path("file").unlink()  # The root folder, where it ran, had no such file.
    scans.run(name, "-n2", items=["new", "file"], store=None, cwd=".")
    assert ran() == ["new"]


def test_in_a_shared_store_a_scan_with_effects_and_other_items_must_be_named():
    done = scans.run("unnamed-effects", items=["file", "new"])
    assert done.returncode == 2
    scans.run("unnamed-effects", "--id", re.search(r"--id (\S+)", done.stderr)[1], items=["file", "new"])
    assert ran() == ["new"]
