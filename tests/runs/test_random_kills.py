"""A short turn of the crash benchmark."""

import json
import subprocess
import sys

import pytest

from benchmarks import programs
from tests.stores.servers import redis_url  # noqa: F401
from tests.support import ROOT, on_virtual_backends


@pytest.mark.parametrize(("kind", "kills"), [("sqlite", 40), ("redis", 15)])
def test_killed_at_random_moments_nothing_is_lost_or_done_twice(kind, kills, request, tmp_path):
    store = request.getfixturevalue("redis_url") if kind == "redis" else f"sqlite:///{tmp_path}/crash.db"
    call = f"crash({store!r}, {kills}, {str(tmp_path)!r})"
    code = f"import json; from benchmarks.crashes import crash; print(json.dumps({call}))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    faults, _, _ = json.loads(done.stdout)
    assert faults == {"finished steps run again": 0, "effects made twice": 0, "results lost or changed": 0}


@on_virtual_backends
def test_crashed_programs_believe_in_just_the_effects_that_they_made(backend):
    found = programs.trials(range(40), backend)
    assert found["wrong"] == {}
    assert len(found["refused"]) <= 1, found["refused"]  # What a crash leaves in the store depends on real timing.


def test_a_locks_holder_does_not_take_the_first_call_of_a_task_that_waits_for_the_lock():
    # trio starts the tasks in a random order, so about one trial in seven reaches the case.
    assert {programs.trial(9821, "trio")[0] for _ in range(40)} == {"right"}


@pytest.mark.parametrize(
    ("seed", "backend"),
    [
        pytest.param(100560, "trio", id="a result saved ahead of the call that it follows"),
        pytest.param(118196, "asyncio", id="a budget that expired after a cancelled call"),
        pytest.param(115000, "asyncio", id="a cancelled call beside a failure that waits its turn"),
        pytest.param(111225, "asyncio", id="a failure that waits its turn inside a short budget"),
    ],
)
def test_a_replay_keeps_the_order_of_a_session_that_had_itself_been_resumed(seed, backend):
    assert {programs.trial(seed, backend)[0] for _ in range(8)} == {"right"}
