import os

import pytest

import agentguard as ag
from agentguard._isolation.process.priority import NICENESS

pytestmark = pytest.mark.anyio

NORMAL = os.nice(0)
LOW = min(19, NORMAL + NICENESS)


@pytest.mark.parametrize(("priority", "niceness"), [(-1, LOW), (0, NORMAL), (1, NORMAL)])
@pytest.mark.parametrize("command", ["nice", ["nice"]])
async def test_commands_of_low_priority_run_niced(priority, niceness, command):
    done = await ag.step(ag.run_process, priority=priority)(command)
    assert (int(done.stdout), os.nice(0)) == (niceness, NORMAL)


async def test_a_step_inside_one_of_low_priority_is_low_too():
    @ag.step(priority=-1)
    async def outer():
        return await ag.step(ag.run_process)(["nice"])

    assert int((await outer()).stdout) == LOW


async def test_a_niced_worker_serves_only_steps_of_low_priority():
    found = [await ag.step(os.nice, isolate="process", priority=priority)(0) for priority in (0, -1, 0, -1)]
    assert found == [NORMAL, LOW, NORMAL, LOW]


async def test_a_missing_program_is_an_error_at_any_priority():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        await ag.step(ag.run_process, priority=-1)(["no-such-program"])
