"""The event loops behind blocking calls."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import sniffio

import agentguard
from agentguard import sync as ag
from agentguard._blocking import hosts
from tests.support import eventually, on_real_backends, run_really, run_script


@ag.step
async def loop_thread():
    return threading.current_thread()


def test_calls_in_a_row_share_a_loop_which_ends_when_none_follows(monkeypatch):
    with monkeypatch.context() as patient:
        patient.setattr(hosts, "IDLE_SECONDS", 2.0)
        threads = [loop_thread() for _ in range(20)]
    assert len(set(threads)) <= 2  # The first may be one that was about to end.
    eventually(lambda: not threads[-1].is_alive())
    assert loop_thread() not in threads


def test_a_task_that_a_call_leaves_behind_is_ended_and_not_handed_to_the_next_call():
    ended, tasks = threading.Event(), []

    async def linger():
        try:
            await asyncio.sleep(3600)
        finally:
            ended.set()

    @ag.step
    async def careless():
        tasks.append(asyncio.create_task(linger()))
        await asyncio.sleep(0)
        return threading.current_thread()

    assert careless() is not loop_thread()
    assert ended.wait(60)


def test_calls_at_the_same_time_never_share_a_loop():
    together = threading.Barrier(4)

    @ag.step
    async def block_the_loop(_):
        together.wait(60)
        return threading.current_thread()

    with ThreadPoolExecutor(4) as pool:
        for _ in range(3):
            assert len(set(pool.map(block_the_loop, range(4)))) == 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_its_parent_both_go_on():
    source = """
        import os
        from agentguard import sync as ag

        @ag.step(timeout=30)
        async def pid():
            return os.getpid()

        pid()
        if not (child := os.fork()):
            os._exit(pid() != os.getpid())
        print(os.waitpid(child, 0)[1], pid() == os.getpid())
    """
    code, output = run_script(source)
    assert (code, output.splitlines()[-1]) == (0, "0 True")


async def own_library():
    await anyio.sleep(0)
    return sniffio.current_async_library()


@on_real_backends
@pytest.mark.parametrize(
    "start",
    [
        lambda: asyncio.run(own_library()),
        lambda: anyio.run(own_library),
        lambda: ag.step(own_library)(),
        lambda: agentguard.testing.run(own_library),
    ],
    ids=["asyncio.run", "anyio.run", "a blocking step", "the virtual clock"],
)
def test_a_plain_step_can_start_a_loop_of_its_own(backend, start):
    assert run_really(backend, agentguard.step(start)) == "asyncio"


@pytest.mark.parametrize("start", [lambda: ag.step(own_library)(), lambda: agentguard.testing.run(own_library)])
def test_a_loop_that_is_started_from_a_trio_task_is_not_taken_for_trio(start):
    async def main():
        return start()

    assert run_really("trio", main) == "asyncio"


@on_real_backends
def test_a_blocking_budgets_idle_limit_reaches_the_steps_of_a_loop_inside_it(backend):
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(name="crawl", idle=0.3):
        run_really(backend, agentguard.step(anyio.sleep_forever))
    assert (caught.value.path, caught.value.reason) == ("crawl", "idle")
