"""Helpers that wait for what a process does, so that no test depends on how fast the machine is."""

import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import psutil

import agentguard as ag
from agentguard._budgets.context import NOTHING
from agentguard._budgets.handle import scope_of


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids_in(output):
    pids = [int(pid) for pid in re.findall(rb"\d+", output)]
    assert pids
    return pids


def running(output):
    return [pid for pid in pids_in(output) if is_running(pid)]


def budget_until(condition, **options):
    """A budget that expires when a partial result meets ``condition``."""
    scope = scope_of(ag.budget(60, idle=60, **options))

    def on_beat(done, total, partial):
        if partial is not NOTHING and condition(partial):
            scope.expire()

    scope.on_beat = on_beat
    return scope


def until_ready(**options):
    return budget_until(lambda partial: b"ready" in partial, **options)


def python(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def _script(code):
    Path("script.py").write_text("import asyncio, os, sys, time\nimport agentguard as ag\n" + textwrap.dedent(code))
    return [sys.executable, "-u", "-W", "default", "script.py"]


def run_script(code):
    done = subprocess.run(_script(code), capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


@contextmanager
def started_script(code):
    with subprocess.Popen(_script(code), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()
