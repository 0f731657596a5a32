import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("name", ["own_loop", "pydantic_ai_agent", "langchain_agent", "openai_agents_agent"])
def test_an_example_answers_and_exits_although_a_tool_hangs(name):
    script = ROOT / "docs" / "examples" / f"{name}.py"
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=True).stdout
    assert "It is sunny in Oslo." in output and "'traffic' timed out" in output
