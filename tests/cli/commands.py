"""Ways to run the ``agentguard`` command, and a scanner for it to run."""

import json
import subprocess
import sys
from pathlib import Path

AGENTGUARD = [sys.executable, "-m", "agentguard"]
# Logs its items. On "slow" it hangs while the file "hang" exists, and on "crash" it kills the scan while "fatal" does.
# It complains about "bad".
SCRIPT = """
for item; do
    echo "$item" >> log
    [ "$item" = slow -a -e hang ] && sleep 600
    [ "$item" = crash -a -e fatal ] && rm fatal && kill -9 $PPID && sleep 600
    echo "saw $item"
    [ "$item" = bad ] && code=1
done
exit ${code:-0}
"""
TOOL = ["sh", "-c", SCRIPT, "-", "{}"]


def cli(*arguments, **options):
    return subprocess.run([*AGENTGUARD, *arguments], capture_output=True, timeout=120, **{"text": True, **options})


def scan(*arguments, tool=TOOL, **options):
    return cli("scan", "-j1", *arguments, "--", *tool, **options)


def report(*arguments, **options):
    return json.loads(scan("--json", *arguments, **options).stdout)


def crash(*arguments, **options):
    """A scan that is killed when it reaches the item "crash"."""
    Path("fatal").touch()
    assert scan(*arguments, **options).returncode == -9
    Path("log").unlink()


def start(*arguments, tool=TOOL, **options):
    return subprocess.Popen([*AGENTGUARD, "scan", *arguments, "--", *tool], **options)


def log():
    return Path("log").read_text().splitlines() if Path("log").exists() else []
