import asyncio
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import agentguard
from agentguard import sync as ag
from tests.support import eventually, start_script


class Crash(BaseException):
    pass


@pytest.mark.parametrize("order", [("blocking", "async"), ("async", "blocking")])
def test_a_run_begun_in_one_style_resumes_in_the_other(order):
    made = []

    def pay(cents: int) -> str:
        made.append(cents)
        return f"receipt {len(made)}"

    def look(item: int) -> int:
        made.append(item)
        return -item

    def blocking(crash):
        with ag.resumable("order"), ag.budget(60):
            results = [ag.step(pay)(25), ag.scan(ag.step(look, idempotent=True), [1, 2]).done, ag.step(pay)(25)]
            if crash:
                raise Crash
            return [*results, ag.step(pay)(5)]

    async def awaiting(crash):
        step = agentguard.step
        async with agentguard.resumable("order"), agentguard.budget(60):
            results = [await step(pay)(25), (await agentguard.scan(step(look, idempotent=True), [1, 2])).done]
            results.append(await step(pay)(25))
            if crash:
                raise Crash
            return [*results, await step(pay)(5)]

    styles = {"blocking": blocking, "async": lambda crash: asyncio.run(awaiting(crash))}
    with pytest.raises(Crash):
        styles[order[0]](True)
    assert styles[order[1]](False) == ["receipt 1", [(1, -1), (2, -2)], "receipt 4", "receipt 5"]
    assert sorted(made) == [1, 2, 5, 25, 25]


def test_an_effect_called_wrongly_has_not_started():
    pay = ag.step(lambda account, amount: amount, name="pay")
    with ag.resumable("run"), pytest.raises(TypeError, match="amount"):
        pay("a")
    with ag.resumable("run"):
        assert pay("a", 5) == 5


def test_a_blocked_wait_hears_a_signal_and_replays_it():
    def approve():
        eventually(lambda: ag.runs.list_runs(state="waiting"))
        ag.runs.signal("order", "approval", "yes")

    threading.Thread(target=approve).start()
    for _ in range(2):
        with ag.resumable("order"), ag.budget(120):
            assert ag.wait_for("approval") == "yes"


def test_a_run_parks_and_goes_on():
    def order():
        with ag.resumable("order") as run:
            return ag.wait_for("approval", park=True)
        return run.parked and "parked"

    assert order() == "parked"
    ag.runs.signal("order", "approval", 7)
    assert order() == 7


def test_cancelling_a_run_frees_its_blocked_caller():
    release = threading.Event()

    @ag.step(timeout=600, idempotent=True)
    def hang():
        ag.runs.cancel("order")
        release.wait()

    with pytest.raises(ag.RunCancelled), ag.resumable("order"):
        hang()
    release.set()


BLOCKED = """
    import sys, time
    from agentguard import sync as ag

    def hang(item=None):
        ag.run_process("echo $$ > child; sleep 600")

    def nap():
        open("child", "w").write(str(__import__("os").getpid()) + "\\n")
        time.sleep(600)

    calls = {
        "command": hang,
        "command in a step": ag.step(hang, timeout=600),
        "scan": lambda: ag.scan(ag.step(hang, idempotent=True), [1]),
        "isolated": ag.step(nap, isolate="process"),
    }
    if __name__ == "__main__":
        try:
            with ag.resumable("run"):
                calls[sys.argv[1]]()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
            sys.stdin.read()
"""


@pytest.mark.parametrize("call", ["command", "command in a step", "scan", "isolated"])
def test_ctrl_c_ends_a_blocked_call_and_its_child(call):
    child = Path("child")
    with start_script(BLOCKED, call, stdin=subprocess.PIPE) as script:
        pid = int(eventually(lambda: child.exists() and child.read_text().strip()))
        script.send_signal(signal.SIGINT)
        assert script.stdout.readline() == "interrupted\n"
        eventually(lambda: not psutil.pid_exists(pid))  # While the script is still alive.
        script.stdin.close()
    assert script.returncode == 0


def test_the_fixture_gives_each_test_a_store_of_its_own():
    Path("test_mine.py").write_text("""
from agentguard import sync as ag

def test_pays(agentguard_store):
    paid = []
    with ag.resumable("order") as run:
        ag.step(lambda: paid.append(1), name="pay")()
    assert paid == [1] and run.store is agentguard_store
""")
    for _ in range(2):
        done = subprocess.run([sys.executable, "-m", "pytest", "test_mine.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    assert not Path(".agentguard").exists()
