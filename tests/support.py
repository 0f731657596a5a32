"""Ways to run an async test."""

import functools
import inspect
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import anyio
import pytest
import trio.testing

import agentguard as ag

ROOT = Path(__file__).parent.parent
run_main = ag.testing.run
"""both_styles.py replaces it, to run the same test as blocking code."""


def virtual(test):
    """Run an async test under the virtual clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        return run_main(lambda: test(*args, **kwargs))

    run.is_virtual = True
    return run


def virtual_blocking(test):
    """Run a plain test under the virtual clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        return ag.testing.run_blocking(lambda: test(*args, **kwargs))

    return run


def run_virtually(backend, main):
    if backend == "asyncio":
        return ag.testing.run(main)
    return anyio.run(main, backend="trio", backend_options={"clock": trio.testing.MockClock(autojump_threshold=0)})


def run_really(backend, main):
    if backend == "uvloop":
        return anyio.run(main, backend_options={"use_uvloop": True})
    return anyio.run(main, backend=backend)


on_virtual_backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])
on_real_backends = pytest.mark.parametrize("backend", ["asyncio", "uvloop", "trio"])


def start_script(source, *args, **options):
    Path("script.py").write_text(textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, "script.py", *map(str, args)], stdout=subprocess.PIPE, text=True, **options
    )


def run_script(source, *args):
    with start_script(source, *args) as process:
        output = process.communicate(timeout=60)[0]
    return process.returncode, output


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"after {seconds} s, still {result!r}: {inspect.getsource(condition)}"
        time.sleep(0.01)
    return result


def kinds(events):
    return [event.kind for event in events]
