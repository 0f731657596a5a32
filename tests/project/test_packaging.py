import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, run_script


def test_the_wheel_has_every_package_typed_and_runs_the_audit_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("installed")
    packages = {"agentguard", *(path.name for path in ROOT.glob("plugins/agentguard_*"))}
    assert {path.parent.name for path in Path("installed").glob("*/py.typed")} == packages

    # A script's own folder comes first on the path, so this one finds the wheel's packages.
    Path("installed/audit.py").write_bytes((ROOT / "docs/examples/audit.py").read_bytes())
    Path("code.py").write_text("eval(text)\n")
    done = subprocess.run([sys.executable, "installed/audit.py", "code.py", "--json"], capture_output=True, check=True)
    assert [finding["rule"] for finding in json.loads(done.stdout)["findings"]] == ["eval"]


@pytest.mark.parametrize(
    ("extra", "hidden", "statement"),
    [
        ("otlp", "opentelemetry.exporter.otlp", "ag.export_traces()"),
        ("redis", "redis", "ag.resumable('run', store='redis://127.0.0.1:1')"),
        ("s3", "aiobotocore", "ag.resumable('run', store='s3://bucket')"),
        ("postgres", "psycopg", "ag.resumable('run', store='postgresql://127.0.0.1:1/db')"),
        ("temporal", "temporalio", "import agentguard_temporal"),
        ("celery", "celery", "import agentguard_celery"),
        ("pydantic-ai", "pydantic_ai", "import agentguard_pydantic_ai"),
        ("langchain", "langchain", "import agentguard_langchain"),
        ("openai-agents", "agents", "import agentguard_openai_agents"),
        ("mcp", "mcp", "import agentguard_mcp"),
    ],
)
def test_a_missing_extra_is_named(extra, hidden, statement):
    script = f"""
        import sys
        import agentguard as ag
        sys.modules[{hidden!r}] = None
        try:
            {statement}
        except ag.MissingExtra as error:
            print(error)
    """
    assert f'".[{extra}]"' in run_script(script)[1]
