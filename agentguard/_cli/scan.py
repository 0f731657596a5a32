"""``agentguard scan``: any scanner over many items, on time and resumable."""

import asyncio
import hashlib
import json
import os
import shutil
import signal
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

import agentguard as ag
from agentguard._cli.options import EXIT_INCOMPLETE, Duration, json_option, plain, store_option
from agentguard._cli.scan_output import Advance, Echo, Output, in_background, progress_bar, report
from agentguard._predictor.limits import Learned
from agentguard._stores.urls import open_store

EXIT_FOUND = 3
FIRST_TIMEOUT = 600
"""What ``--timeout auto`` allows until it has learned better."""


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
    report(run_id, names, result, options["as_json"])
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
        with progress_bar(scope) as (advance, echo), in_background(echo) as echo_later:
            return asyncio.run(self._scan(run, scope, jobs, advance, echo_later))

    async def _scan(
        self, run: Any, scope: ag.Budget, jobs: int, advance: Advance | None, echo: Echo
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
