"""Runs a command inside the current budget, and leaves nothing of it behind."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import anyio.lowlevel

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import OutputTooLarge
from agentguard._budgets.environment import child_environment
from agentguard._budgets.scope import Scope
from agentguard._isolation.output import Output
from agentguard._isolation.process.child import Child, see_through
from agentguard._isolation.process.environment import environment, native, without_deadline
from agentguard._isolation.process.pipes import Ends, Reader, Watch, Writer
from agentguard._isolation.process.stalls import watch_for_stall
from agentguard._runtime.loop import Loop, running_loop

MAX_OUTPUT = 64 << 20
LINGER = 0.1
"""How long a command's children may go on writing to its pipes after it has exited."""

StrPath = str | os.PathLike[str]


async def run_process(
    command: StrPath | Sequence[StrPath],
    *,
    input: bytes | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    check: bool = False,
    stall: Seconds | None = None,
    max_output: int = MAX_OUTPUT,
) -> subprocess.CompletedProcess[bytes]:
    """Run a program with its arguments, or a string as a shell command line, and capture what it prints.

    On expiry or cancellation its whole process tree is ended, and the output so far is the partial result. ``stall``
    ends a tree that uses no CPU and does no I/O for that long. A command that prints more than ``max_output`` bytes
    runs to its end, and then raises ``OutputTooLarge``.
    """
    arguments = _arguments(command)
    if input is not None and not isinstance(input, bytes | bytearray | memoryview):
        raise TypeError(f"input must be bytes, not {type(input).__name__}")
    if env is not None and not isinstance(env, Mapping):
        raise TypeError(f"env must be a mapping, not {type(env).__name__}")
    checks.flag("check", check)
    checks.count("max_output", max_output)
    stall = None if stall is None else checks.positive_seconds("stall", stall)
    clock = running_loop()
    await anyio.lowlevel.checkpoint_if_cancelled()

    # A budget of its own holds it to the deadline in any task.
    scope = Scope()
    scope.reschedulable = stall is not None
    with scope, ExitStack() as stack:
        output = Output(clock, scope, max_output)
        stack.callback(output.offer)
        running = _Command(clock, stack, output, arguments, input, cwd, _variables(env))
        if stall is not None:
            stack.callback(watch_for_stall(running.child.tree, scope, stall).set)
        code = await running.finish()

    completed = subprocess.CompletedProcess(command, code, *output.streams())
    if output.dropped:
        raise OutputTooLarge(
            f"the command exited with code {code} after printing {max_output + output.dropped:,} bytes, and max_output "
            f"is {max_output:,}: raise it, or send the output to a file",
            completed=completed,
        )
    if check:
        completed.check_returncode()
    return completed


def _arguments(command: object) -> str | list[Any]:
    if isinstance(command, os.PathLike):
        return [command]
    if isinstance(command, bytes) or not isinstance(command, Sequence):
        raise TypeError(f"command must be a string or a sequence of strings and paths, not {type(command).__name__}")
    if not command:
        raise ValueError("command must not be empty")
    if isinstance(command, str):
        return command
    for argument in command:
        if not isinstance(argument, str | bytes | os.PathLike):
            raise TypeError(f"command must hold strings and paths, not {type(argument).__name__}")
    return list(command)


def _variables(env: Mapping[str, str] | None) -> dict[Any, Any]:
    variables = environment() if env is None else {}
    for name, value in (env or {}).items():
        if not isinstance(value, str | bytes | os.PathLike):
            raise TypeError(f"env[{name!r}] must be a string, not {type(value).__name__}")
        variables[native(name)] = value
    without_deadline(variables)
    variables.update({native(name): value for name, value in child_environment().items()})
    return variables


class _Command:
    """A started command. What it holds is given back when ``stack`` closes."""

    def __init__(
        self,
        clock: Loop,
        stack: ExitStack,
        output: Output,
        arguments: str | list[Any],
        input: bytes | None,
        cwd: StrPath | None,
        env: dict[Any, Any],
    ) -> None:
        self._clock, self._output = clock, output
        self._changed = clock.flag()
        ends = Ends()
        stack.callback(ends.close)
        out, stdout = ends.open(we_write=False)
        err, stderr = ends.open(we_write=False)
        feed, stdin = (-1, subprocess.DEVNULL) if input is None else ends.open(we_write=True)
        shell = isinstance(arguments, str)
        self.child = Child(arguments, env, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, shell=shell)
        self._seen_to = False
        stack.callback(self._end_if_forgotten)
        ends.close_theirs()

        exit_fd = None
        with suppress(AttributeError, OSError):  # Linux alone can report an exit through a descriptor.
            exit_fd = os.pidfd_open(self.child.process.pid)
            ends.ours.append(exit_fd)
        self._exit = Watch(clock, exit_fd, self._look)
        self._readers = (
            Reader(clock, out, lambda data: self._receive(data, False)),
            Reader(clock, err, lambda data: self._receive(data, True)),
        )
        for each in (self._exit, *self._readers):
            stack.callback(each.stop)
        if input is not None:
            writer = Writer(clock, feed, lambda: ends.close_one(feed))
            stack.callback(writer.stop)
            writer.send(bytes(input))

    def _receive(self, data: bytes, is_error: bool) -> None:
        if data:
            self._output.add(data, is_error=is_error)
        else:
            self._look()

    def _look(self) -> None:
        if self.child.process.poll() is not None:
            self._exit.stop()
            self._changed.set()

    def _pipes_are_open(self) -> bool:
        return not all(reader.ended for reader in self._readers)

    async def finish(self) -> int:
        clock, child = self._clock, self.child
        try:
            with clock.real_work():
                await self._changed.wait()
                self._drain()
                if self._pipes_are_open():
                    with clock.scope(deadline=clock.now() + LINGER):
                        while self._pipes_are_open():
                            self._changed = clock.flag()
                            await self._changed.wait()
        except GeneratorExit:
            raise
        except BaseException:
            await self._end(escaped=True)
            raise
        # A daemon that has left the session and let go of the pipes was meant to stay.
        held = self._pipes_are_open()
        if held or child.tree.members(escaped=False):
            await self._end(escaped=held)
        else:
            self._seen_to = True
            child.release()
        return child.process.returncode

    async def _end(self, *, escaped: bool) -> None:
        self._seen_to = True
        await see_through(self._clock, lambda: self.child.close(escaped=escaped))
        self._drain()

    def _end_if_forgotten(self) -> None:
        """For the ways out on which nothing can be awaited, such as a closed loop."""
        if not self._seen_to:
            self.child.close()

    def _drain(self) -> None:
        for reader in self._readers:
            reader.drain()
