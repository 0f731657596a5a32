"""The public face as type checkers see it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

ASYNC = """
from collections.abc import AsyncIterator
from typing import assert_type
import agentguard as ag

@ag.step(timeout=ag.learned(5), idempotent=True)
async def fetch(url: str) -> bytes: return b""

@ag.step
def parse(page: bytes) -> int: return 0

class Client:
    @ag.step(idle=1)
    async def words(self, count: int) -> AsyncIterator[str]: yield ""

async def main() -> None:
    assert_type(await parse(await fetch.with_options(timeout=1)("a")), int)
    assert_type((await ag.scan(fetch, ["a"])).done, list[tuple[str, bytes]])
    async for word in Client().words(3):
        assert_type(word, str)
    await fetch(1)  # type: ignore[arg-type]
    ag.step(timout=1)  # type: ignore[call-overload]
"""

BLOCKING = """
from collections.abc import Iterator
from subprocess import CompletedProcess
from typing import assert_type
from agentguard import sync as ag
from agentguard.sync.agents import AgentGuard, NoResult, Turn

@ag.step(timeout=ag.learned(5), idempotent=True, isolate="inline")
def fetch(url: str) -> bytes: return b""

@ag.step
def words(count: int) -> Iterator[str]: yield ""

class Client:
    @ag.step(idle=1)
    def name(self, number: int) -> str: return ""

@ag.budget(5)
def double(number: int) -> int: return number * 2

def ask(turn: Turn) -> str: return ""

with ag.resumable("run") as run, ag.budget(5) as scope:
    assert_type(run.resumed, bool)
    assert_type(scope.remaining, float)
assert_type(fetch.with_options(timeout=1)("a"), bytes)
assert_type(ag.scan(fetch, ["a"]).done, list[tuple[str, bytes]])
assert_type(Client().name(3), str)
assert_type(next(words(3)), str)
assert_type(double(1), int)
assert_type(ag.run_process("ls"), CompletedProcess[bytes])
assert_type(ag.sleep(1), None)
assert_type(AgentGuard().call_model(ask, []), str)
assert_type(AgentGuard().call_tool("fetch", fetch, {}), bytes | NoResult)
assert_type(ag.scheduling.Plan().run().complete, bool)
fetch(1)  # type: ignore[arg-type]
ag.step(timout=1)  # type: ignore[call-overload]
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_steps_keep_their_types_in_both_styles(checker, program):
    Path("awaiting.py").write_text(ASYNC)
    Path("blocking.py").write_text(BLOCKING)
    if checker == "pyright":
        program("node")
        Path("pyrightconfig.json").write_text(
            f'{{"extraPaths": ["{ROOT}"], "reportUnnecessaryTypeIgnoreComment": true}}'
        )
    options = ["--strict", "--follow-imports=silent"] if checker == "mypy" else ["--pythonpath", sys.executable]
    command = [sys.executable, "-m", checker, *options, "awaiting.py", "blocking.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
