"""``agentguard scan``: any scanner over many items, on time and resumable."""

import asyncio
import hashlib
import json
import os
import queue
import shlex
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import click

import agentguard as ag
from agentguard.budgets.timings import show
from agentguard.cli.common import EXIT_INCOMPLETE, Duration, console, json_option, plain, print_json, store_option
from agentguard.prediction.learned import Learned
from agentguard.stores import open_store

EXIT_FOUND = 3
FIRST_TIMEOUT = 600
"""What ``--timeout auto`` allows until it has learned better."""


class Output(NamedTuple):
    returncode: int
    stdout: bytes
    stderr: bytes


_Advance = Callable[[int, int | None], None]
_Echo = Callable[[Output], None]


class _ItemsThenCommand(click.Command):
    """click drops the ``--`` that tells the items from the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = tuple(args[split + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND {}"]


@click.command(cls=_ItemsThenCommand)
@click.argument("items", nargs=-1, metavar="[ITEM]...")
@click.option("--id", "run_id", help="The run's id. A finished run with an id replays.")
@click.option("--budget", type=Duration(), help="Stop after this long, such as 10m. Run it again to go on.")
@click.option("--timeout", default="auto", metavar="DURATION", show_default=True, help="The limit for one item.")
@click.option("-j", "--jobs", type=click.IntRange(1), help="Items at once. [default: the number of cores]")
@click.option("--not-idempotent", is_flag=True, help="The command has effects: never run an item twice.")
@click.option("--fresh", is_flag=True, help="Start over.")
@click.option("--check", is_flag=True, help=f"Exit with {EXIT_FOUND} if the command exited non-zero for any item.")
@click.option("-0", "--null", is_flag=True, help="Items on standard input end with NUL, not with a new line.")
@click.option("--trace", is_flag=True, help="Send spans over OTLP.")
@store_option
@json_option
def scan(items: tuple[str, ...], command: tuple[str, ...], **options: Any) -> int:
    """Run COMMAND for each ITEM, or for each line of standard input.

    {} stands for the item, which is passed as one argument and never through a shell; without {} it comes last.
    A non-zero exit is a result. Without --id, an interrupted scan resumes and a finished one runs afresh.
    """
    if not command:
        raise click.UsageError("give the command after --, as in: agentguard scan *.py -- ruff check {}")
    if "{}" not in command[0] and shutil.which(command[0]) is None:
        raise click.UsageError(f"there is no program {command[0]!r}")
    timeout = ag.learned(FIRST_TIMEOUT) if options["timeout"] == "auto" else Duration()(options["timeout"])
    if not timeout:
        raise click.UsageError("--timeout must be above zero")
    if options["not_idempotent"] and options["timeout"] == "auto":
        timeout = ag.learned(FIRST_TIMEOUT, min=FIRST_TIMEOUT)  # A false kill could not be made good by a retry.
    names = list(items) if items not in ((), ("-",)) else _read_items(b"\0" if options["null"] else None)
    run_id, fresh = options["run_id"], options["fresh"]
    if run_id is None:
        run_id = "scan-" + _digest(os.getcwd(), command, sorted(names))[:12]
        earlier = open_store(options["store"]).entry(run_id)
        fresh = fresh or (earlier is not None and earlier.finished)
    if options["trace"]:
        ag.export_traces(service_name="agentguard scan")

    job = _Job(names, _step_for(command, timeout, not options["not_idempotent"]), not options["as_json"])
    run = ag.resumable(run_id, store=options["store"], fresh=fresh)
    try:
        result = job.run(run, options["budget"], options["jobs"] or os.cpu_count() or 2)
    except KeyboardInterrupt:
        click.echo(f"Interrupted. Run it again to go on (run {plain(run_id)}).", err=True)
        raise
    _report(run_id, names, result, options["as_json"])
    if not result.complete:
        return EXIT_INCOMPLETE
    return EXIT_FOUND if options["check"] and any(output.returncode for _, output in result.done) else 0


def _read_items(separator: bytes | None) -> list[str]:
    if sys.stdin.isatty():
        raise click.UsageError("give the items before --, or on standard input")
    data = sys.stdin.buffer.read()
    return [os.fsdecode(item) for item in (data.split(separator) if separator else data.splitlines()) if item.strip()]


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _file_state(item: str) -> tuple[int, int] | None:
    try:
        status = os.stat(item)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _step_for(command: tuple[str, ...], timeout: Learned | float, idempotent: bool) -> Callable[[str], Any]:
    template = command if any("{}" in word for word in command) else (*command, "{}")

    async def run_command(item: str) -> Output:
        # A file named like an option must not be taken for one.
        argument = os.path.join(".", item) if item.startswith("-") and os.path.lexists(item) else item
        words = [word.replace("{}", argument) for word in template]
        if "{}" in template[0] and shutil.which(words[0]) is None:
            raise ag.NotPerformed(f"there is no program {words[0]!r}")
        done = await ag.run_process(words)
        if done.returncode < 0:
            raise ChildProcessError(f"the command was killed: {signal.strsignal(-done.returncode)}")
        return Output(done.returncode, done.stdout, done.stderr)

    return ag.step(
        run_command,
        # Other arguments take other times, but may hold secrets, so only their digest is in the name.
        name=f"{os.path.basename(command[0])}-{_digest(template)[:6]}",
        timeout=timeout,
        idempotent=idempotent,
        attempts=2 if idempotent and not isinstance(timeout, Learned) else None,
        size=lambda item: (_file_state(item) or (None,))[0],
        # An edited file is scanned again. A command with effects may be what edited it.
        key=lambda item: (item, _file_state(item) if idempotent else None),
    )


@dataclass
class _Job:
    items: list[str]
    step: Callable[[str], Any]
    echoes: bool

    def run(self, run: Any, seconds: float | None, jobs: int) -> ag.ScanResult[int, Output]:
        scope = ag.budget(seconds, name="scan", optional=True)
        with _progress_bar(scope) as (advance, echo), _in_background(echo) as echo_later:
            return asyncio.run(self._scan(run, scope, jobs, advance, echo_later))

    async def _scan(
        self, run: Any, scope: ag.Budget, jobs: int, advance: _Advance | None, echo: _Echo
    ) -> ag.ScanResult[int, Output]:
        waiting: dict[int, Output | None] = {}
        next_to_print = 0

        async def one(index: int) -> Output:
            nonlocal next_to_print
            output = None
            try:
                output = _as_output(await self.step(self.items[index]))
                return output
            finally:
                # In input order, as soon as all the earlier items have ended.
                waiting[index] = output
                while next_to_print in waiting:
                    if (ready := waiting.pop(next_to_print)) and self.echoes and (ready.stdout or ready.stderr):
                        echo(ready)
                    next_to_print += 1

        result: ag.ScanResult[int, Output] = ag.ScanResult([], [], list(range(len(self.items))), not self.items)
        async with run:
            with scope:
                result = await ag.scan(one, range(len(self.items)), concurrency=jobs, on_progress=advance)
        return result


def _as_output(result: object) -> Output:
    """An item that was settled by hand has any JSON value for its result. Text stands for what it printed."""
    if isinstance(result, Output):
        return result
    return Output(0, result.encode(errors="replace") if isinstance(result, str) else b"", b"")


def _echo(output: Output) -> None:
    for stream, data in ((sys.stdout, output.stdout), (sys.stderr, output.stderr)):
        # Not through the stream's buffer, whose lock a blocked write would still hold at exit.
        rest = memoryview(data)
        with suppress(BrokenPipeError):  # The reader has seen enough, which is no fault of the item.
            while rest:
                rest = rest[os.write(stream.fileno(), rest) :]


@contextmanager
def _in_background(echo: _Echo) -> Iterator[_Echo]:
    """A slow reader, such as a pager, must not block the event loop while items use up their limits."""
    outputs: queue.SimpleQueue[Output | None] = queue.SimpleQueue()
    errors: list[OSError] = []

    def work() -> None:
        try:
            while (output := outputs.get()) is not None:
                echo(output)
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=work, name="agentguard-output", daemon=True)
    thread.start()
    patience = None
    try:
        yield outputs.put
    except KeyboardInterrupt:
        patience = 1
        raise
    finally:
        outputs.put(None)
        thread.join(patience)
    if errors:
        raise errors[0]


@contextmanager
def _progress_bar(scope: ag.Budget) -> Iterator[tuple[_Advance | None, _Echo]]:
    if not sys.stderr.isatty():
        yield None, _echo
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=None)

    def advance(ended: int, total: int | None) -> None:
        eta = scope.eta
        text = f"about {show(eta.expected)} to go (up to {show(eta.high)})" if eta else ""
        bar.update(task, completed=ended, total=total, description=text)

    def echo(output: Output) -> None:
        bar.stop()
        _echo(output)
        if not over:
            bar.start()

    over = False
    with bar:
        try:
            yield advance, echo
        finally:
            over = True


def _report(run_id: str, items: list[str], result: ag.ScanResult[int, Output], as_json: bool) -> None:
    def text(data: bytes) -> str:
        return data.decode(errors="replace")

    def item(index: int) -> str:
        return text(os.fsencode(items[index]))

    def why(error: Exception) -> str:
        if not isinstance(error, ag.OutcomeUnknown):
            return str(error)
        settle = shlex.join(["agentguard", "runs", "settle", run_id, error.call_id[:8]])
        return f"its outcome is unknown. Run `{settle}` with --rerun, or with --result null if it did its work."

    if as_json:
        done = [
            {"item": item(index), "returncode": code, "stdout": text(stdout), "stderr": text(stderr)}
            for index, (code, stdout, stderr) in result.done
        ]
        failed = [{"item": item(index), "error": why(error)} for index, error in result.failed]
        pending = list(map(item, result.pending))
        print_json({"id": run_id, "complete": result.complete, "done": done, "failed": failed, "pending": pending})
        return
    for index, error in result.failed:
        click.echo(plain(f"failed: {item(index)}: {why(error)}"), err=True)
    non_zero = sum(output.returncode != 0 for _, output in result.done)
    left = f"{len(result.failed):,} failed, {len(result.pending):,} pending"
    summary = f"{len(result.done):,} done ({non_zero:,} non-zero), {left}."
    click.echo(summary if result.complete else f"{summary} Run it again to go on (run {plain(run_id)}).", err=True)
