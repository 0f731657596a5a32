import socket
import threading
import time

import pytest

import agentguard as ag
from tests.isolation.processes import python, running

pytestmark = pytest.mark.anyio


async def test_a_tree_that_does_nothing_is_ended():
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(60, name="build"):
        await ag.run_process("sleep 60 & echo $$ $!; wait", stall=0.3)
    assert (caught.value.reason, caught.value.path) == ("stalled", "build")
    assert running(caught.value.partial) == []


@pytest.mark.parametrize("work", ["pass", "time.sleep(0.1); os.write(file, b'x')"], ids=["cpu", "io"])
async def test_a_silent_grandchild_at_work_keeps_it_alive(work):
    code = f"""
        import os, time
        if os.fork():
            os.wait()
        else:
            file, until = os.open("log", os.O_WRONLY | os.O_CREAT), time.time() + 1.5
            while time.time() < until: {work}
    """
    assert (await ag.run_process(python(code), stall=0.6)).returncode == 0


async def test_a_slow_download_is_not_a_stall_but_a_silent_server_is():
    def trickle():
        with server.accept()[0] as client:
            for _ in range(15):
                client.send(b"x")
                time.sleep(0.1)
            client.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=trickle, daemon=True).start()
        code = f"""
            import socket
            link = socket.create_connection({server.getsockname()})
            for _ in range(15): link.recv(1)
            print("all", flush=True)
            link.recv(1)
        """
        with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(60):
            await ag.run_process(python(code), stall=0.6)
    assert (caught.value.reason, caught.value.partial) == ("stalled", b"all\n")


async def test_gpu_use_keeps_it_alive():
    ag.configure(gpu_probe=lambda: 0.8)
    assert (await ag.run_process(["sleep", "0.8"], stall=0.2)).returncode == 0
    ag.configure(gpu_probe=lambda: 0.0)
    with pytest.raises(ag.BudgetExceeded, match="stalled"):
        await ag.run_process(["sleep", "60"], stall=0.2)


async def test_a_deadlocked_isolated_step_stalls_and_falls_back():
    @ag.step(isolate="process", stall=0.3, timeout=60, fallback=lambda error: (error.reason, error.path))
    def deadlock():
        lock = threading.Lock()
        with lock, lock:
            pass

    assert await deadlock() == ("stalled", "deadlock")
