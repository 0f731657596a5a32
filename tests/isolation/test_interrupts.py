"""Ctrl-C in blocking code, which runs commands and isolated steps on a loop in another thread."""

import signal
from pathlib import Path

import pytest

from tests.isolation.processes import pids_in, running, started_script
from tests.support import eventually

HANG = "trap '' TERM INT; setsid sleep 600 & echo $PPID $$ $! > part; mv part pids; wait"
CALLS = {
    "command": "ag.run_process(HANG)",
    "command in a step": "ag.step(lambda: ag.run_process(HANG), timeout=600)()",
    "isolated step": "ag.step(os.system, isolate='process')(HANG)",
    "scan": "ag.scan(ag.step(lambda line: ag.run_process(line)), [HANG])",
}


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_frees_the_caller_and_leaves_no_child(call):
    code = f"""
        from agentguard import sync as ag
        HANG = {HANG!r}
        try:
            {CALLS[call]}
        except KeyboardInterrupt:
            print("interrupted")
            time.sleep(600)  # Its children must not need its exit to end them.
    """
    with started_script(code) as script:
        eventually(lambda: Path("pids").exists() or script.poll() is not None)
        pids = Path("pids").read_bytes()
        assert len(pids_in(pids)) == 3
        script.send_signal(signal.SIGINT)
        assert script.stdout.readline() == b"interrupted\n"
        eventually(lambda: set(running(pids)) <= {script.pid}, seconds=20)
