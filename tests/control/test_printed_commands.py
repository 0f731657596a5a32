"""The command that an error names works as it is printed."""

import re
import shlex

import pytest

import agentguard as ag
from agentguard import runs
from agentguard._cli import main

anywhere = pytest.mark.parametrize(
    ("run_id", "store"), [("order", None), ("order 41", "sqlite:///my runs.db"), ("-41", "sqlite:///runs.db")]
)


def follow(error):
    _, *arguments = shlex.split(re.search("`(agentguard runs [^`]*)`", str(error))[1])
    with pytest.raises(SystemExit) as ended:
        main(arguments)
    assert ended.value.code == 0


@anywhere
def test_after_a_divergence(run_id, store):
    @ag.step
    async def send(stamp: int) -> int:
        return stamp

    async def enter(stamp):
        async with ag.resumable(run_id, store=store):
            return await send(stamp)

    ag.testing.run(enter, 1)
    with pytest.raises(ag.CheckpointError) as refusal:
        ag.testing.run(enter, 2)
    follow(refusal.value)
    assert ag.testing.run(enter, 2) == 1


@anywhere
def test_after_a_wait_timed_out(run_id, store):
    async def enter():
        async with ag.resumable(run_id, store=store):
            return await ag.wait_for("approval", timeout=5)

    with pytest.raises(ag.BudgetExceeded) as timeout:
        ag.testing.run(enter)
    runs.signal(run_id, "approval", "yes", store=store)
    follow(timeout.value)
    assert ag.testing.run(enter) == "yes"
