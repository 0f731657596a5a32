"""Steering runs with ``agentguard runs``."""

import asyncio
import json
import threading

import pytest

import agentguard as ag
from agentguard._cli import main
from tests.support import eventually


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["runs", *arguments])
        return ended.value.code, "".join(capsys.readouterr())

    return run


async def order(park=True):
    async with ag.resumable("-order", inputs={("a", 1): {b"x"}, "note": "\x1b[31m"}):
        ag.heartbeat(1, 4)
        return await ag.wait_for("approval", park=park)


def test_a_parked_run_is_listed_shown_and_signalled(command):
    asyncio.run(order())
    assert [run["id"] for run in json.loads(command("list", "--state", "waiting", "--json")[1])] == ["-order"]
    assert command("list", "--state", "failed", "--state", "running") == (0, "No run is failed or running.\n")
    shown = command("show", "--", "-order")[1]
    assert "Reason: waiting for the signal 'approval'\nProgress: 1 of 4\nInputs: " in shown and "\x1b" not in shown
    assert json.loads(command("show", "--json", "--", "-order")[1])["waits"][0]["name"] == "approval"
    assert command("watch", "--", "-order")[0] == 1
    code, complaint = command("signal", "--", "-order", "approval", "yes")
    assert code == 2 and "not JSON" in complaint
    assert command("signal", "--", "-order", "approval", '{"by": "Ada"}') == (0, "Sent approval to -order.\n")
    assert asyncio.run(order()) == {"by": "Ada"}


def test_watching_follows_a_live_run_to_its_end(command):
    worker = threading.Thread(target=asyncio.run, args=(order(park=False),))
    worker.start()
    eventually(lambda: ag.runs.list_runs(state="waiting"))
    threading.Timer(0.3, ag.runs.signal, ("-order", "approval")).start()
    code, output = command("watch", "--json", "--", "-order")
    worker.join()
    assert (code, json.loads(output.splitlines()[-1])["state"]) == (0, "finished")


def test_cancelling_takes_a_reason_and_refuses_an_unknown_id(command):
    asyncio.run(order())
    assert command("cancel", "typo")[0] == 2
    assert command("cancel", "--reason", "withdrawn", "--", "-order") == (0, "Cancelled -order.\n")
    code, complaint = command("retry", "--", "-order")
    assert code == 2 and "is cancelled: withdrawn" in complaint


def test_a_scans_items_and_the_spend_are_shown(command):
    @ag.step(idempotent=False)
    async def upload(path: str) -> None:
        ag.spend(tokens=100, dollars=0.25)
        raise ConnectionResetError

    async def main():
        async with ag.resumable("r"):
            with ag.budget(dollars=2, name="uploads"):
                await ag.scan(upload, ["caf\udce9\n.py"], label=str)

    asyncio.run(main())
    shown = command("show", "r")[1]
    assert r"Unsettled: upload caf\udce9\n.py, call" in shown
    assert "Spent: " in shown and "Cap uploads: $0.2500 of $2.0000" in shown
    facts = json.loads(command("show", "r", "--json")[1])
    assert (facts["spent"], facts["caps"][0]["limit"]) == (
        {"tokens": 100, "dollars": 0.25},
        {"tokens": None, "dollars": 2},
    )
