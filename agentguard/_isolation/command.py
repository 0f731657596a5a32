"""``run_process``: a command inside the current budget, with what it prints kept in memory."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import OutputTooLarge
from agentguard._base.logs import log
from agentguard._budgets.api import beat
from agentguard._budgets.scope import Scope
from agentguard._isolation.process.execution import execute
from agentguard._isolation.process.sandbox import Sandbox, StrPath
from agentguard._runtime.loop import Loop, Timer, running_loop

MAX_OUTPUT = 64 << 20

_ALWAYS_COPIED = 1 << 16
_COPIED_PER_SECOND = 100e6


async def run_process(
    command: StrPath | Sequence[StrPath],
    *,
    input: bytes | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    check: bool = False,
    stall: Seconds | None = None,
    max_output: int = MAX_OUTPUT,
    sandbox: Sandbox | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run a command within the current budget, and capture what it prints.

    On expiry or cancellation the command's whole process tree is ended, and its output so far is the partial result.

    Args:
        command: A program and its arguments, or a string to run as a shell command line.
        input: What the command reads from standard input. Without it, standard input is empty.
        cwd: The command's working folder.
        env: Its environment variables, in place of this process's.
        check: Raise if it exits with a code other than 0.
        stall: End it once its tree has used no CPU and done no I/O for this many seconds.
        max_output: The most bytes to keep, of stdout and stderr together.
        sandbox: Limits on what it may use and change.

    Returns:
        Its exit code, stdout and stderr.

    Raises:
        BudgetExceeded: Time ran out, or the command stalled.
        OutputTooLarge: It ran to its end, and printed more than ``max_output``.
        subprocess.CalledProcessError: It failed, and ``check`` is set.
        OSError: It, or its sandbox, could not be started.
    """
    arguments = _arguments(command)
    if input is not None and not isinstance(input, bytes | bytearray | memoryview):
        raise TypeError(f"input must be bytes, not {type(input).__name__}")
    if env is not None and not isinstance(env, Mapping):
        raise TypeError(f"env must be a mapping, not {type(env).__name__}")
    for name, value in (env or {}).items():
        if not isinstance(value, str | bytes | os.PathLike):
            raise TypeError(f"env[{name!r}] must be a string, not {type(value).__name__}")
    if sandbox is not None and not isinstance(sandbox, Sandbox):
        raise TypeError(f"sandbox must be an agentguard.Sandbox, not {type(sandbox).__name__}")
    checks.flag("check", check)
    checks.count("max_output", max_output)
    stall = None if stall is None else checks.positive_seconds("stall", stall)

    # A budget of its own holds it to the deadline in any task.
    scope = Scope()
    scope.reschedulable = stall is not None
    capture = _Capture(running_loop(), scope, max_output)
    with scope:
        try:
            code = await execute(arguments, capture.add, input=input, cwd=cwd, env=env, stall=stall, sandbox=sandbox)
        finally:
            capture.offer()

    completed = subprocess.CompletedProcess(command, code, *capture.streams())
    if capture.dropped:
        raise OutputTooLarge(
            f"the command exited with code {code} after printing {max_output + capture.dropped:,} bytes, and "
            f"max_output is {max_output:,}: raise it, or send the output to a file",
            completed=completed,
        )
    if check:
        completed.check_returncode()
    return completed


def _arguments(command: object) -> str | list[str]:
    if isinstance(command, os.PathLike):
        return [os.fsdecode(command)]
    if isinstance(command, bytes) or not isinstance(command, Sequence):
        raise TypeError(f"command must be a string or a sequence of strings and paths, not {type(command).__name__}")
    if not command:
        raise ValueError("command must not be empty")
    if isinstance(command, str):
        return command
    for argument in command:
        if not isinstance(argument, str | bytes | os.PathLike):
            raise TypeError(f"command must hold strings and paths, not {type(argument).__name__}")
    return [os.fsdecode(argument) for argument in command]


class _Capture:
    """What a command has printed, kept up to a cap and offered as the partial result."""

    def __init__(self, loop: Loop, scope: Scope, cap: int) -> None:
        self._loop, self._scope, self._cap = loop, scope, cap
        self._both = bytearray()
        self._errors: list[list[int]] = []
        """Where in ``_both`` each run of stderr starts and ends."""
        self._offered = b""
        self._timer: Timer | None = None
        self.dropped = 0

    def add(self, data: bytes, is_error: bool) -> None:
        start = len(self._both)
        kept = data[: self._cap - start]
        if len(kept) < len(data) and not self.dropped:
            log.warning(
                "a command in %r passed max_output (%d bytes): the rest is dropped", self._scope.path, self._cap
            )
        self.dropped += len(data) - len(kept)
        self._both += kept
        size = len(self._both)
        if is_error and kept:
            if not self._errors or self._errors[-1][1] != start:
                self._errors.append([start, size])
            self._errors[-1][1] = size
        if size <= _ALWAYS_COPIED:
            self.offer()
            return
        beat(self._scope)
        # Each offer is a copy, so they come less often as the output grows.
        if kept and self._timer is None:
            self._timer = self._loop.call_at(self._loop.now() + 0.002 + size / _COPIED_PER_SECOND, self.offer)

    def offer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if len(self._offered) != len(self._both):
            self._offered = bytes(self._both)
        # Silence does not replace a result that other work has offered.
        if self._offered or (self._scope.expired and all(each.partial is None for each in self._scope.lineage())):
            beat(self._scope, partial=self._offered)

    def streams(self) -> tuple[bytes, bytes]:
        """stdout and stderr, as of the last offer."""
        if not self._errors:
            return self._offered, b""
        both = memoryview(self._offered)
        edges = [0, *(edge for run in self._errors for edge in run), len(both)]
        runs = [both[edges[index] : edges[index + 1]] for index in range(len(edges) - 1)]
        return b"".join(runs[::2]), b"".join(runs[1::2])
