"""Runs a command to its end, hands on what it prints, and leaves nothing of it behind."""

import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import anyio.lowlevel

from agentguard._budgets.environment import child_environment
from agentguard._budgets.scope import current_scope
from agentguard._isolation.process import priority
from agentguard._isolation.process.child import Child, popen, see_through
from agentguard._isolation.process.environment import Variables, environment, find_program, native, without_deadline
from agentguard._isolation.process.pipes import Ends, PipeWatch, Reader, Writer
from agentguard._isolation.process.sandbox import Container, Sandbox, StrPath
from agentguard._isolation.process.spawning import CAN_SPAWN, Process, Spawned
from agentguard._isolation.process.stalls import watch_for_stall
from agentguard._runtime.loop import Loop, running_loop
from agentguard._runtime.process import start_thread

LINGER = 0.1
"""How long a command's children may go on writing to its pipes after it has exited."""
UNWATCHED = 0.003
"""For this long its pipes hold a command's output. A quick one has ended by then, and they need never be watched."""

Sink = Callable[[bytes, bool], object]
"""Takes each piece of output, and whether it is from stderr. It is called on the event loop, and must not raise."""

_UNBUFFERED = native("PYTHONUNBUFFERED"), native("1")


async def execute(
    command: str | list[str],
    sink: Sink,
    *,
    input: bytes | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    stall: float | None = None,
    sandbox: Sandbox | None = None,
    light: bool = False,
) -> int:
    """Return the exit code. ``stall`` expires the current scope, which must be reschedulable.

    ``light``, for a call with no ``input``, ``cwd`` or ``env``, starts the command as ``Spawned`` does.
    """
    loop, scope = running_loop(), current_scope()
    await anyio.lowlevel.checkpoint_if_cancelled()
    variables = _variables(env)
    niced = priority.is_low(scope)
    with ExitStack() as stack:
        ends = Ends()
        stack.callback(ends.close)
        container = None
        if sandbox is not None or niced:
            command = ["/bin/sh", "-c", command] if isinstance(command, str) else command
            # Behind a wrapper, a missing program would show only as an exit code.
            program = find_program(command[0], cwd, variables)
            if sandbox is not None:
                container = Container(sandbox, ends, sink)
                command, sink = container.wrap(program, command, cwd, variables), container.receive
            if niced:
                command = priority.niced(command)
        inherited = ends.theirs.copy()
        (out, stdout), (err, stderr) = ends.open(we_write=False), ends.open(we_write=False)
        feed, stdin = (-1, subprocess.DEVNULL) if input is None else ends.open(we_write=True)
        start: Callable[[Variables], Process]
        if light and CAN_SPAWN and isinstance(command, list) and container is None:
            start = partial(Spawned, command, stdout=stdout, stderr=stderr)
        else:
            start = partial(popen, command, stdin=stdin, stdout=stdout, stderr=stderr, cwd=cwd, pass_fds=inherited)
        running = _Command(loop, Child(start, variables), sink)
        stack.callback(running.let_go)
        running.attend(ends, out, err, feed, input)
        if niced:
            priority.lower_session(running.child.process.pid)
        if container is not None:
            stack.callback(container.close)
            container.hold_to_limits(running.child.process)
        if stall is not None and scope is not None:
            stack.callback(watch_for_stall(running.child.tree, scope, stall).set)
        code = await running.finish()
        return code if container is None else container.outcome(code)


def _variables(env: Mapping[str, str] | None) -> Variables:
    variables = environment() if env is None else {native(name): native(value) for name, value in env.items()}
    without_deadline(variables)
    # Into a pipe, Python holds its prints back, so they would be no sign of life and be lost at a timeout.
    variables.setdefault(*_UNBUFFERED)
    for name, value in child_environment().items():
        variables[native(name)] = native(value)
    return variables


class _Command:
    """A started command."""

    def __init__(self, loop: Loop, child: Child[Process], sink: Sink) -> None:
        self._loop, self.child, self._sink = loop, child, sink
        self._changed = loop.flag()
        self._seen_to = False
        self._undo: list[Callable[[], object]] = []

    def attend(self, ends: Ends, out: int, err: int, feed: int, input: bytes | None) -> None:
        loop = self._loop
        ends.close_theirs()
        self._exit = self._watch_exit(ends)
        self._readers = (
            Reader(loop, out, partial(self._receive, False), later=True),
            Reader(loop, err, partial(self._receive, True), later=True),
        )
        self._undo += (reader.stop for reader in self._readers)
        if loop.virtual or input is not None:
            self._watch_output()
        else:
            self._undo.append(loop.call_at(loop.now() + UNWATCHED, self._watch_output).cancel)
        if input is not None:
            writer = Writer(loop, feed, lambda: ends.close_one(feed))
            self._undo.append(writer.stop)
            writer.send(bytes(input))

    def _watch_output(self) -> None:
        for reader in self._readers:
            reader.watch()

    def _watch_exit(self, ends: Ends) -> PipeWatch | None:
        process = self.child.process
        try:
            ends.ours.append(exit_fd := os.pidfd_open(process.pid))
        except (AttributeError, OSError):  # Only Linux has it, and not in every build of Python.

            def wait() -> None:
                process.wait()
                self._loop.call_soon(self._look)

            start_thread("exit", wait)
            return None
        watch = PipeWatch(self._loop, exit_fd, self._look)
        self._undo.append(watch.stop)
        return watch

    def _receive(self, is_error: bool, data: bytes) -> None:
        if data:
            self._sink(data, is_error)
        else:
            self._look()

    def _look(self) -> None:
        if self.child.process.poll() is not None:
            if self._exit is not None:
                self._exit.stop()
            self._changed.set()

    def _pipes_are_open(self) -> bool:
        return not (self._readers[0].ended and self._readers[1].ended)

    async def finish(self) -> int:
        loop, child = self._loop, self.child
        try:
            with loop.real_work():
                await self._changed.wait()
                self._drain()
                if self._pipes_are_open():
                    self._watch_output()
                    until = loop.now() + LINGER
                    while self._pipes_are_open() and loop.now() < until:
                        self._changed = loop.flag()
                        await loop.wait(self._changed, until - loop.now())
        except GeneratorExit:
            raise
        except BaseException:
            await self._end(escaped=True)
            raise
        # A daemon that has left the session and let go of the pipes was meant to stay.
        held = self._pipes_are_open()
        if held or child.tree.outlives_its_root():
            await self._end(escaped=held)
        else:
            self._seen_to = True
            child.release()
        return child.process.wait()

    async def _end(self, *, escaped: bool) -> None:
        self._seen_to = True
        await see_through(self._loop, lambda: self.child.close(escaped=escaped))
        self._drain()

    def _drain(self) -> None:
        for reader in self._readers:
            reader.drain()

    def let_go(self) -> None:
        for undo in self._undo:
            undo()
        if not self._seen_to:  # A way out on which nothing can be awaited, such as a closed loop.
            self.child.close()
