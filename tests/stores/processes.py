"""Running a few lines of Python in a process of their own."""

import os
import subprocess
import sys
import textwrap


def start(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=os.environ | environment, **pipes)


def finish(process):
    """Return what a process printed, which must end well and without a warning."""
    try:
        output, errors = process.communicate(timeout=150)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), errors
    return output.strip()


def python(code, *arguments, **environment):
    return finish(start(code, *arguments, **environment))
