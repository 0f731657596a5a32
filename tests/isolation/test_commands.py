import asyncio
import logging
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import psutil
import pytest

import agentguard as ag
from agentguard import OutputTooLarge
from agentguard._budgets.handle import scope_of
from tests.isolation.processes import (
    budget_until,
    is_running,
    pids_in,
    python,
    running,
    started_script,
    until_ready,
)
from tests.support import eventually

pytestmark = pytest.mark.anyio

# Each prints the ids of its processes, then "ready", and hangs.
TREES = {
    "grandchild": "echo $$; sh -c 'sleep 60 & echo $$ $! ready; wait' & wait",
    "pipeline": "sh -c 'echo $$; exec sleep 60' | sh -c 'read pid; echo $pid $$ ready; exec cat'",
    "ignores TERM": "trap '' TERM; sleep 60 & echo $$ $! ready; wait",
    "own group": "timeout 60 sh -c 'echo $PPID $$ ready; exec sleep 60'; :",
    "own session": "setsid sh -c 'echo $$ ready; exec sleep 60' & wait",
    "orphan in its own session": "(setsid sh -c 'sleep 0.1; echo $$ ready; exec sleep 60' &); sleep 60",
    "own session, no environment": "setsid env -i sh -c \"trap '' TERM; echo \\$\\$ ready; sleep 60\" & wait",
    "stopped": "sleep 60 & kill -STOP $!; echo $! ready; wait",
}


def test_it_returns_the_code_and_both_streams(every_loop):
    async def main():
        return await ag.run_process("echo out; echo err >&2; echo more; exit 3")

    done = every_loop(main)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"out\nmore\n", b"err\n")


async def test_arguments_in_a_sequence_stay_text():
    done = await ag.run_process(["echo", "$HOME; true", Path("a b")])
    assert done.stdout == b"$HOME; true a b\n"


async def test_check_raises_with_the_output():
    with pytest.raises(subprocess.CalledProcessError) as caught:
        await ag.run_process("echo why >&2; exit 2", check=True)
    assert (caught.value.returncode, caught.value.stderr) == (2, b"why\n")


async def test_cwd_and_env_are_used(tmp_path, monkeypatch):
    monkeypatch.setenv("OURS", "1")
    (tmp_path / "inner").mkdir()
    assert (await ag.run_process("echo $OURS")).stdout == b"1\n"
    done = await ag.run_process("echo $OURS $GIVEN; pwd", cwd=tmp_path / "inner", env={"GIVEN": "2"})
    assert done.stdout.decode().split() == ["2", str(tmp_path / "inner")]


def test_large_input_and_output_flow_at_once(every_loop):
    data = random.Random(1).randbytes(3_000_000)

    async def main():
        return await ag.run_process(["cat"], input=data)

    assert every_loop(main).stdout == data


@pytest.mark.parametrize(("command", "input"), [("cat", None), ("cat", b""), ("true", bytes(1_000_000))], ids=range(3))
async def test_absent_or_unread_input_holds_nothing_up(command, input):
    assert (await ag.run_process([command], input=input)).returncode == 0


async def test_streams_are_told_apart_however_they_interleave():
    chance = random.Random(2)
    writes = [(chance.choice([1, 2]), chance.randbytes(chance.choice([1, 50, 4000]))) for _ in range(200)]
    code = "import os, sys, time\nfor fd, data in eval(sys.stdin.read()): os.write(fd, data); time.sleep(0.0002)"
    done = await ag.run_process(python(code), input=repr(writes).encode())
    assert [done.stdout, done.stderr] == [b"".join(data for fd, data in writes if fd == each) for each in (1, 2)]


@pytest.mark.parametrize(
    ("command", "options", "error", "cause"),
    [
        ([], {}, ValueError, "command"),
        (None, {}, TypeError, "command"),
        (["echo", 1], {}, TypeError, "command"),
        (["cat"], {"input": "text"}, TypeError, "input"),
        (["true"], {"stall": 0}, ValueError, "stall"),
        (["true"], {"max_output": -1}, ValueError, "max_output"),
        (["true"], {"env": {"PORT": 80}}, TypeError, "PORT"),
        (["no-such-program"], {}, FileNotFoundError, "no-such-program"),
        (["true"], {"cwd": "no-such-folder"}, FileNotFoundError, "no-such-folder"),
    ],
)
async def test_bad_input_names_its_cause(command, options, error, cause):
    with pytest.raises(error, match=cause):
        await ag.run_process(command, **options)


async def test_it_does_not_start_once_time_is_up():
    with pytest.raises(ag.BudgetExceeded), ag.budget(0.01), anyio.CancelScope(shield=True):
        await anyio.sleep(0.03)
        await ag.run_process(["touch", "started"])
    assert not Path("started").exists()


@pytest.mark.parametrize("tree", TREES)
def test_expiry_ends_the_whole_tree(tree, every_loop, program):
    program("setsid")

    async def main():
        with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
            await ag.run_process(TREES[tree])
        assert running(caught.value.partial) == []

    every_loop(main)


async def test_many_trees_that_expire_together_are_all_ended():
    printed = set()
    with pytest.raises(ag.BudgetExceeded), budget_until(lambda partial: printed.add(partial) or len(printed) == 40):
        async with anyio.create_task_group() as group:
            for _ in range(40):
                group.start_soon(ag.run_process, TREES["own session"])
    assert running(b" ".join(printed)) == []


async def test_the_first_process_is_reaped():
    with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
        await ag.run_process("echo $$ ready; exec sleep 60")
    assert not psutil.pid_exists(*pids_in(caught.value.partial))


async def test_term_comes_first_and_what_it_prints_is_kept():
    with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
        await ag.run_process("trap 'echo tidied; exit' TERM; echo ready; while :; do sleep 0.01 & wait; done")
    assert caught.value.partial == b"ready\ntidied\n"


async def test_ending_one_tree_harms_no_other():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as bystander:
        other = asyncio.create_task(ag.run_process("until [ -e go ]; do sleep 0.01; done; echo fine"))
        with until_ready(optional=True):
            await ag.run_process(TREES["own session"])
        Path("go").touch()
        survived = bystander.poll() is None
        bystander.kill()
    assert survived
    assert (await other).stdout == b"fine\n"


async def test_a_command_that_prints_three_lines_and_hangs_times_out_with_them():
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(1, name="outer"), ag.budget(30, name="inner"):
        await ag.run_process("echo one; echo two; echo three >&2; sleep 60")
    assert caught.value.path == "outer"
    assert sorted(caught.value.partial.split()) == [b"one", b"three", b"two"]
    assert type(caught.value.partial) is bytes


async def test_the_partial_reaches_a_budget_in_another_task_which_still_binds_the_command():
    with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
        task = asyncio.create_task(ag.run_process(TREES["grandchild"]))
        await asyncio.sleep(60)
    assert caught.value.partial.endswith(b"ready\n")
    with pytest.raises(ag.BudgetExceeded):
        await task
    assert running(caught.value.partial) == []


async def test_output_is_not_the_steps_last_partial():
    seen = []

    @ag.step(idempotent=True, attempts=2, backoff=0)
    async def work():
        seen.append(ag.last_partial())
        ag.heartbeat(partial="mine")
        await ag.run_process(["echo", "its"])
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await work()
    assert seen == [None, "mine"]


@pytest.mark.parametrize("times", [1, 2])
async def test_native_cancellation_ends_the_tree(times):
    with scope_of(ag.budget()) as scope:
        task = asyncio.create_task(ag.run_process(TREES["ignores TERM"]))
        while not scope.partial:
            await asyncio.sleep(0.01)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0.01)
        with pytest.raises(asyncio.CancelledError):
            await task
    eventually(lambda: not running(scope.partial), seconds=0 if times == 1 else 20)


@pytest.mark.parametrize(
    "rest", ["sleep 60", "setsid sleep 60", "sleep 60 >/dev/null 2>&1", "timeout 60 sleep 60 >&- 2>&-"]
)
async def test_a_background_child_neither_hangs_the_call_nor_leaks(rest):
    with ag.budget(30):
        done = await ag.run_process(f"{rest} & echo $!; sleep 0.05")
    assert done.returncode == 0
    assert running(done.stdout) == []


async def test_a_true_daemon_outlives_a_command_that_finished():
    done = await ag.run_process(
        "setsid sh -c 'touch up; exec sleep 60' >&- 2>&- & until [ -e up ]; do :; done; echo $!"
    )
    [pid] = running(done.stdout)
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_trees_die_with_our_process(sent):
    command = "trap '' TERM; sleep 60 & a=$!; setsid sleep 60 & echo $$ $a $! > part; mv part pids; wait"
    with started_script(f"asyncio.run(ag.run_process({command!r}))") as script:
        eventually(Path("pids").exists)
        family = [child.pid for child in psutil.Process(script.pid).children(recursive=True)]
        assert set(pids_in(Path("pids").read_bytes())) < set(family)
        script.send_signal(sent)
        eventually(lambda: not any(map(is_running, family)))


def test_a_tree_dies_even_if_we_are_killed_as_it_starts():
    with started_script("asyncio.run(ag.run_process('kill -9 $PPID; echo $$ > pid; exec sleep 60'))") as script:
        script.wait()
        folder = os.getcwd()

        def is_ours(process):
            return process.info["cwd"] == folder and process.info["name"] in ("sh", "sleep")

        eventually(lambda: not any(map(is_ours, psutil.process_iter(["cwd", "name"]))))


def test_one_watcher_serves_all_commands_and_is_replaced_if_killed():
    code = """
        async def main():
            await asyncio.gather(*(ag.run_process("echo $$ >> pids; exec sleep 60") for _ in range(3)))
        asyncio.run(main())
    """
    with started_script(code) as script:
        eventually(lambda: Path("pids").exists() and len(Path("pids").read_bytes().split()) == 3)
        commands = pids_in(Path("pids").read_bytes())

        def watchers():
            return {child.pid for child in psutil.Process(script.pid).children()} - set(commands)

        [first] = watchers()
        os.kill(first, signal.SIGKILL)
        [second] = eventually(lambda: watchers() - {first})
        # It is told what to watch long before it has started up and waits for more.
        eventually(lambda: psutil.Process(second).status() == psutil.STATUS_SLEEPING)
    eventually(lambda: not any(map(is_running, commands)))


def test_a_fork_of_ours_does_not_keep_trees_alive():
    code = """
        async def main():
            task = asyncio.create_task(ag.run_process("echo $$ > part; mv part pid; exec sleep 60"))
            while not os.path.exists("pid"):
                await asyncio.sleep(0.01)
            if not (fork := os.fork()):
                time.sleep(60)
                os._exit(0)
            print(fork)
            await task
        asyncio.run(main())
    """
    with started_script(code) as script:
        fork = int(script.stdout.readline())
        script.kill()
        try:
            eventually(lambda: not running(Path("pid").read_bytes()))
        finally:
            os.kill(fork, signal.SIGKILL)


async def test_output_is_a_heartbeat_and_silence_is_not():
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(60, idle=1):
        await ag.run_process("for i in 1 2 3 4 5 6; do echo $i; sleep 0.25; done; sleep 60")
    assert (caught.value.reason, caught.value.partial.split()[-1]) == ("idle", b"6")


async def test_passing_the_cap_is_an_error_after_the_command_has_finished(caplog):
    assert len((await ag.run_process("head -c 1000 /dev/zero", max_output=1000)).stdout) == 1000
    with pytest.raises(OutputTooLarge, match=r"500,000 bytes.*max_output") as caught:
        await ag.run_process("head -c 500000 /dev/zero; touch finished", max_output=1000)
    assert caught.value.completed.stdout == bytes(1000)
    assert Path("finished").exists()
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_flood_of_output_neither_delays_expiry_nor_grows(every_loop):
    async def main():
        with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0.5):
            await ag.run_process(["yes"], max_output=200_000)
        assert caught.value.partial == b"y\n" * 100_000

    every_loop(main)


@pytest.mark.parametrize("env", [None, {"AGENTGUARD_DEADLINE": "1"}])
async def test_a_child_inherits_the_time_left_and_no_stale_deadline(env, monkeypatch):
    monkeypatch.setenv("AGENTGUARD_DEADLINE", "1")
    command = [sys.executable, "-c", "import agentguard; print(agentguard.remaining())"]
    with ag.budget(5000):
        assert 4900 < float((await ag.run_process(command, env=env)).stdout) < 5000
    assert (await ag.run_process(command, env=env)).stdout == b"inf\n"


def test_the_virtual_clock_waits_for_a_command():
    async def main():
        with ag.budget(60) as scope:
            return (await ag.run_process("sleep 0.1; echo done")).stdout, scope.elapsed

    assert ag.testing.run(main) == (b"done\n", 0)


@pytest.mark.parametrize("env", [None, {"PATH": os.defpath}])
async def test_what_a_python_child_prints_arrives_at_once(env, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
        await ag.run_process(python("import time; print('found', end=' ready'); time.sleep(600)"), env=env)
    assert caught.value.partial.startswith(b"found")


async def test_a_caller_can_keep_python_buffered():
    done = await ag.run_process(python("import sys; print(sys.stdout.write_through)"), env={"PYTHONUNBUFFERED": ""})
    assert done.stdout == b"False\n"


def test_commands_work_where_an_exit_has_no_descriptor(every_loop, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)

    async def main():
        done = await ag.run_process("exec >&- 2>&-; sleep 0.05; exit 7")
        with pytest.raises(ag.BudgetExceeded) as caught, until_ready():
            await ag.run_process("echo $$ ready; exec sleep 600")
        return done.returncode, running(caught.value.partial)

    assert every_loop(main) == (7, [])


def test_without_that_descriptor_the_virtual_clock_is_not_polled(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)

    async def main():
        with ag.budget(60) as scope:
            await ag.run_process(["sleep", "0.05"])
            return scope.elapsed

    assert ag.testing.run(main) % 0.25 == 0  # Real work counts in quarters of a second, and a poll in milliseconds.
