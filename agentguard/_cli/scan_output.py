"""What ``agentguard scan`` prints: each item's output, a progress bar and the summary."""

import os
import queue
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import click

import agentguard as ag
from agentguard._budgets.timings import show
from agentguard._cli.options import console, plain, print_json

EXIT_FOUND = 3


class Output(NamedTuple):
    returncode: int
    stdout: bytes
    stderr: bytes


Advance = Callable[[int, int | None], None]
Echo = Callable[[Output], None]


def _echo(output: Output) -> None:
    for stream, data in ((sys.stdout, output.stdout), (sys.stderr, output.stderr)):
        # Not through the stream's buffer, whose lock a blocked write would still hold at exit.
        rest = memoryview(data)
        with suppress(BrokenPipeError):  # The reader has seen enough, which is no fault of the item.
            while rest:
                rest = rest[os.write(stream.fileno(), rest) :]


@contextmanager
def in_background(echo: Echo) -> Iterator[Echo]:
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
def progress_bar(scope: ag.Budget) -> Iterator[tuple[Advance | None, Echo]]:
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


def report(run_id: str, items: list[str], result: ag.ScanResult[int, Output], as_json: bool) -> None:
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
