"""Agent runs that a released version stored."""

import asyncio
import shutil
from pathlib import Path

import pytest

from tests.agents.fixtures import program


@pytest.mark.parametrize("stored", sorted(Path(program.__file__).parent.glob("*.db")), ids=lambda path: path.stem)
def test_an_interrupted_agent_resumes_with_no_call_made_again(stored):
    shutil.copy(stored, "copy.db")
    name = stored.stem.split("-")[0]

    program.ran.clear()
    answer = asyncio.run(program.session(name, "sqlite:///copy.db"))
    assert program.ran == [5]  # No tool, and only the request that follows the interrupted one.
    quote, slow, pay, refund, ship = answer.split(" | ")
    assert "tea" in quote and "'slow' timed out" in slow and (pay, refund) == ("paid 25", "refunded")
    assert "'ship' was interrupted and has an unknown outcome" in ship

    assert asyncio.run(program.session(name, "sqlite:///copy.db")) == answer
    assert program.ran == [5]
