"""Runs the command for one batch, unless a saved result still holds."""

import errno
import itertools
import os
import shutil
import signal
import stat
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from agentguard._base.errors import BudgetExceeded, NotPerformed
from agentguard._budgets.api import beat, budget, check
from agentguard._budgets.scope import current_scope
from agentguard._budgets.timings import show
from agentguard._cli.scan import inputs
from agentguard._cli.scan.earlier import Earlier
from agentguard._cli.scan.inputs import OwnFiles
from agentguard._cli.scan.items import Batch, Template, label_of
from agentguard._cli.scan.outputs import Kept, Output, OutputFiles, Spool
from agentguard._isolation.process.execution import execute
from agentguard._isolation.process.sandbox import Sandbox
from agentguard._isolation.threads import run_in_thread
from agentguard._learning.limit import learned
from agentguard._steps.decorator import step

Key = tuple[object, ...]

LEAST_LIMIT, FIRST_LIMIT, MOST_IN_ALL = 60.0, 600.0, 1800.0
"""Of ``--timeout auto``: the floor, the limit until one is learned, and all attempts of one item together."""

_LOST = b"agentguard: the output of this item was lost\n"


@dataclass(frozen=True, slots=True)
class Rules:
    """How each command is run."""

    template: Template
    effects: bool = False
    timeout: float | None = None
    """None is ``auto``."""
    idle: float | None = None
    sandbox: Sandbox | None = None
    depends: tuple[str, ...] = ()
    retries_findings: bool = False
    """Whether a saved non-zero exit is run again."""

    @property
    def learns(self) -> bool:
        """An effect's limit is not learned, since no retry could make good a false kill."""
        return self.timeout is None and not self.effects


@dataclass(slots=True)
class Task:
    """One batch on its way."""

    batch: Batch
    output: Output | None = None
    ran: bool = False
    """Whether its command was started in this session."""
    cuts: tuple[float, ...] = ()
    """How long each attempt ran that was cut and made again."""
    is_done: bool = False
    """Whether ``output`` is its result, and not just what it had printed when it was ended."""
    error: Exception | None = None
    seconds: float = 0.0
    statuses: Sequence[os.stat_result | None] = ()
    content: bytes = b""


def _step_for(
    name: str, rules: Rules, work: Callable[[int], Awaitable[Output]]
) -> Callable[[Key, int, int | None], Awaitable[object]]:
    # Saved as a plain tuple, which is quicker to encode. 0.1.0 saved the class.
    async def run_command(key: Key, number: int, size: int | None) -> Output | tuple[object, ...]:
        return tuple(await work(number))

    learns = rules.learns
    return step(
        run_command,
        name=name,
        timeout=learned(FIRST_LIMIT, min=LEAST_LIMIT, max=MOST_IN_ALL) if learns else rules.timeout or MOST_IN_ALL,
        idle=rules.idle,
        idempotent=not rules.effects,
        attempts=None if learns else 1,
        retry_on=(lambda error: isinstance(error, BudgetExceeded) and error.reason == "deadline") if learns else None,
        size=lambda key, number, size: size,
        key=lambda key, number, size: key,
    )


class Runner:
    def __init__(
        self,
        rules: Rules,
        earlier: Earlier,
        files: OutputFiles,
        own: OwnFiles,
        say: Callable[[str], object],
        launch: Callable[..., Awaitable[int]] = execute,
    ) -> None:
        self._launch = launch
        self._rules, self._earlier, self._files, self._own, self._say = rules, earlier, files, own, say
        self._step = _step_for(earlier.step, rules, self._attempt)
        self._tasks: dict[int, Task] = {}
        self._scanner_files = [] if rules.effects else [*inputs.scanner_files(rules.template), *rules.depends]
        self._scanner = inputs.digest_of(self._scanner_files, own) + repr(rules.sandbox).encode()
        self._built_words = [word for word in rules.template.words if "{}" in word and word != "{}"]
        self.disk_is_full = False

    async def run(self, number: int, task: Task) -> None:
        """Set ``task.output`` to the result, or raise."""
        self._tasks[number] = task
        try:
            await (self._run_once if self._rules.effects else self._run_if_changed)(number, task)
        finally:
            del self._tasks[number]
            task.statuses = ()

    async def _call(self, key: Key, number: int, size: int | None) -> Output:
        return _as_output(await self._step(key, number, size))

    async def _run_once(self, number: int, task: Task) -> None:
        key = (task.batch[0] if len(task.batch) == 1 else task.batch), None
        output = await self._call(key, number, None)
        whole = task.ran or await self._is_whole(output)
        task.output = output if whole else Output(output.returncode, b"", _LOST)

    async def _run_if_changed(self, number: int, task: Task) -> None:
        batch = task.batch
        task.statuses = statuses = [inputs.status_of(item) for item in batch]
        task.content = await self._digest(list(batch), statuses)
        sizes = [each.st_size for each in statuses if each is not None and stat.S_ISREG(each.st_mode)]
        size = sum(sizes) if sizes else None
        if len(batch) == 1 and (released := self._earlier.released_call(batch[0])):
            key, started = released
            paths = [*batch, *self._scanner_files, *self._paths_built_from(batch)]
            if not await run_in_thread(inputs.changed_since, started, paths, self._own):
                output = await self._call(key, number, size)
                if task.ran or not (output.returncode and self._rules.retries_findings):
                    task.output = output
                    return
        # A saved result that no longer holds stays in the journal, so its successor needs another key.
        for generation in itertools.count():
            output = await self._call((batch, task.content, self._scanner, generation), number, size)
            if task.ran or await self._holds(task, output):
                task.output = output
                return

    async def _holds(self, task: Task, output: Output) -> bool:
        if output.returncode and self._rules.retries_findings:
            return False
        return output.files_after == await self._files_after(task) and await self._is_whole(output)

    async def _is_whole(self, output: Output) -> bool:
        streams = output.stdout, output.stderr
        if all(isinstance(kept, bytes) for kept in streams):
            return True
        return bool(await run_in_thread(lambda: all(map(self._files.recover, streams))))

    def _paths_built_from(self, batch: Batch) -> list[str]:
        """Such as ``logs/{}.txt`` and ``--input={}.json``."""
        return [word.rpartition("=")[2].replace("{}", item) for word in self._built_words for item in batch]

    async def _files_after(self, task: Task) -> bytes:
        """The command may read or write the paths built from its items, so they count as it left them.

        A file that was edited while it ran counts too, since the result may be of either content.
        """
        built = self._paths_built_from(task.batch)
        if "{}" in self._rules.template.words[0]:
            built.append(shutil.which(self._rules.template.fill(task.batch)[0]) or "")
        digest = await self._digest(built, [inputs.status_of(path) for path in built])
        if task.ran and any(task.statuses):
            now = [inputs.status_of(item) for item in task.batch]
            if list(map(_stamp, now)) != list(map(_stamp, task.statuses)):
                return digest if await self._digest(list(task.batch), now) == task.content else b"edited"
        return digest

    async def _digest(self, paths: list[str], statuses: list[os.stat_result | None]) -> bytes:
        if not any(statuses):
            return b""
        if inputs.is_quick(statuses):
            return inputs.digest_of(paths, self._own)
        return bytes(await run_in_thread(inputs.digest_of, paths, self._own, check))

    async def _attempt(self, number: int) -> Output:
        task, rules, scope = self._tasks[number], self._rules, current_scope()
        assert scope is not None and scope.call is not None
        if task.output is not None:
            task.cuts += (task.seconds,)
            self._say(f"cut: {label_of(task.batch)}: no result after {show(task.seconds)}; trying with a longer limit")
            self._files.discard(task.output.stdout)
            self._files.discard(task.output.stderr)
        spools = Spool(self._files), Spool(self._files)

        def receive(data: bytes, is_error: bool) -> None:
            spools[is_error].add(data)
            if rules.idle is not None:
                beat(scope)

        left = MOST_IN_ALL - sum(task.cuts)
        is_last = rules.learns and left <= scope.remaining + 1
        if is_last:
            scope.call.forbid_retry()
        words, started = rules.template.fill(task.batch), scope.now()
        task.ran = True
        try:
            with budget(left) if is_last else nullcontext():
                code = await self._launch(words, receive, sandbox=rules.sandbox, light=True)
        except BudgetExceeded:  # Which is an OSError too.
            raise
        except OSError as error:
            raise NotPerformed(_why_not_started(words[0], error)) from None
        finally:
            task.seconds = scope.now() - started
            stdout, stderr = spools[0].close(), spools[1].close()
            task.output = Output(0, stdout, stderr)
        if rules.sandbox is not None and 128 < code < 128 + signal.SIGRTMIN:
            code = 128 - code  # So bubblewrap reports a signal.
        if code < 0:
            raise ChildProcessError(f"the command was killed: {signal.strsignal(-code)}")
        if unwritten := spools[0].error or spools[1].error:
            self.disk_is_full = True
            if not rules.effects:
                raise OSError(f"its output cannot be kept: {unwritten.strerror}")
            stderr = _LOST
        return await self._saved_form(task, code, stdout, stderr)

    async def _saved_form(self, task: Task, code: int, stdout: Kept, stderr: Kept) -> Output:
        if self._files.is_remote and not (isinstance(stdout, bytes) and isinstance(stderr, bytes)):
            await run_in_thread(self._files.upload, stdout, stderr)
        return Output(code, stdout, stderr, b"" if self._rules.effects else await self._files_after(task))


def _why_not_started(program: str, error: OSError) -> str:
    if isinstance(error, FileNotFoundError) and shutil.which(program) is None:
        return f"there is no program {program!r}"
    hint = ". A script needs a first line such as #!/bin/sh" if error.errno in (errno.ENOEXEC, errno.ENOENT) else ""
    return f"not started: {error}{hint}"


def _stamp(status: os.stat_result | None) -> tuple[int, ...] | None:
    is_file = status is not None and stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status and is_file else None


def _as_output(result: object) -> Output:
    """An item that was settled by hand has any JSON value for its result. Text stands for what it printed."""
    if isinstance(result, Output):
        return result
    if isinstance(result, tuple):
        return Output(*result)
    return Output(0, result.encode(errors="replace") if isinstance(result, str) else b"", b"")
