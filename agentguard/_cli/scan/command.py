"""The options of ``agentguard scan``, and its exit code."""

import asyncio
import gc
import math
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress

import click

from agentguard._base.errors import CheckpointError, RunCancelled, RunLocked
from agentguard._base.logs import log
from agentguard._base.settings import settings
from agentguard._cli.options import EXIT_INCOMPLETE, Duration, json_option, plain, print_json, store_option
from agentguard._cli.scan import earlier
from agentguard._cli.scan.inputs import OwnFiles
from agentguard._cli.scan.items import Batch, Template, in_batches, read_input
from agentguard._cli.scan.outputs import database_of
from agentguard._cli.scan.report import ScanReport
from agentguard._cli.scan.runner import Rules
from agentguard._cli.scan.session import Manner, Session
from agentguard._isolation.process.sandbox import Sandbox, find_bubblewrap
from agentguard._learning.cgroups import ControlGroups
from agentguard._stores.urls import open_store
from agentguard._telemetry.events import Event

EXIT_FOUND = 3

_FILES_PER_JOB, _OTHER_FILES = 8, 64


class _ItemsThenCommand(click.Command):
    """click drops the ``--`` that tells the items from the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = tuple(args[split + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND {}"]


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt])(?:i?b)?", text.lower())
    if match is None or not (size := int(float(match[1]) * 1024 ** (1 + "kmgt".index(match[2])))):
        raise ValueError(f"{text!r} is not a size such as 500M or 2G")
    return size


def _limit(ctx: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None or (text == "auto" and option.name == "timeout"):
        return None
    if not (seconds := Duration().convert(text, option, ctx)):
        raise click.UsageError(f"{option.opts[0]} must be above zero")
    return seconds


_PATH = click.Path(exists=True)


@click.command(cls=_ItemsThenCommand)
@click.argument("items", nargs=-1, metavar="[ITEM]...")
@click.option("--id", "run_id", help="The run's id. A finished run with an id replays.")
@click.option("--budget", type=Duration(), help="Stop after this long, such as 10m. Run it again to go on.")
@click.option("--timeout", default="auto", callback=_limit, metavar="DURATION", help="The limit for one item. [auto]")
@click.option("--idle", callback=_limit, metavar="DURATION", help="End an item that prints nothing for this long.")
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Commands at once. [one for each usable core]")
@click.option(
    "-n", "--batch", "--max-args", type=click.IntRange(1), default=1, metavar="N", help="Up to N items in one command."
)
@click.option("--depends", type=_PATH, multiple=True, help="Scan again when this file or folder changes. May repeat.")
@click.option("--not-idempotent", is_flag=True, help="The command has effects: never run an item twice.")
@click.option("--fresh", is_flag=True, help="Start over.")
@click.option("--check", is_flag=True, help=f"Exit with {EXIT_FOUND} if the command exited non-zero for any item.")
@click.option("--halt", is_flag=True, help="Start no more items once one fails or exits non-zero. Implies --check.")
@click.option("--tag", is_flag=True, help="Begin each line of output with its item and a tab.")
@click.option("--unordered", is_flag=True, help="Print each item's output when it ends, not in input order.")
@click.option("--dry-run", is_flag=True, help="Print the commands, and run none.")
@click.option("-0", "--null", is_flag=True, help="Items on standard input end with NUL, not with a new line.")
@click.option("--sandbox", is_flag=True, help="Run each command with read-only files and no network.")
@click.option("--memory", type=_size, metavar="SIZE", help="Sandbox each command, in this much memory, such as 2G.")
@click.option("--cpu", callback=_limit, metavar="DURATION", help="Sandbox each command, with this much CPU time.")
@click.option("--writable", type=_PATH, multiple=True, help="Sandbox each command, and let it change this. May repeat.")
@click.option("--network", is_flag=True, help="Sandbox each command, and let it use the network.")
@click.option("--trace", is_flag=True, help="Send spans over OTLP.")
@store_option
@json_option
def scan(
    *,
    items: tuple[str, ...],
    command: tuple[str, ...],
    run_id: str | None,
    budget: float | None,
    timeout: float | None,
    idle: float | None,
    jobs: int | None,
    batch: int,
    depends: tuple[str, ...],
    not_idempotent: bool,
    fresh: bool,
    check: bool,
    halt: bool,
    tag: bool,
    unordered: bool,
    dry_run: bool,
    null: bool,
    sandbox: bool,
    memory: int | None,
    cpu: float | None,
    writable: tuple[str, ...],
    network: bool,
    trace: bool,
    store: str | None,
    as_json: bool,
) -> int:
    """Run COMMAND for each ITEM, or for each line of standard input.

    {} stands for the item, which is passed as one argument and never through a shell; without {} it comes last.
    A non-zero exit is a result. Without --id, an unfinished scan of the same command in the same folder resumes,
    and a finished one runs afresh.
    """
    template = _template(command, batch)
    if depends and not_idempotent:
        raise click.UsageError("--depends would run items again, which --not-idempotent forbids")
    limits = None
    if sandbox or memory or cpu or writable or network:
        find_bubblewrap()
        limits = Sandbox(memory=memory, cpu_seconds=cpu, network=network, writable=writable)
    request = earlier.Request(open_store(store), command, not_idempotent, fresh)
    own = OwnFiles(database_of(request.store))
    names = _names(items, own, null=null, effects=not_idempotent)
    if dry_run:
        _print_commands(in_batches(names, batch, template), template, as_json)
        return 0
    if trace:
        from agentguard._telemetry.otlp import export_traces  # The OpenTelemetry SDK takes long to load.

        export_traces(service_name="agentguard scan")
    settings.retrain = False  # Training would take a core from the items, for limits that stay above a minute anyway.
    # Events are worded for the author of a step. The scan says itself what was cut.
    log.addFilter(lambda record: not any(isinstance(each, Event) for each in record.args or ()))
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, as a parent can leave it, exit codes are lost.

    rules = Rules(template, not_idempotent, timeout, idle, limits, depends, retries_findings=halt)
    manner = Manner(_room_for(jobs or _cores()), budget, halt, tag, unordered, as_json, batch > 1, bool(run_id), store)
    gc.freeze()  # What has been imported need not be gone through again by each collection.
    report = _run(request, run_id, names, batch, rules, manner, own)
    if not report.complete and (report.failed or not report.halted):
        return EXIT_INCOMPLETE
    return EXIT_FOUND if (check or halt) and report.non_zero else 0


def _template(command: tuple[str, ...], batch: int) -> Template:
    if not command:
        raise click.UsageError("give the command after --, as in: agentguard scan *.py -- ruff check {}")
    if ("{}" not in command[0] or re.match(r"[^/]*\s", command[0])) and shutil.which(command[0]) is None:
        hint = ". Give the command as separate words, or to a shell: sh -c '...' - {}" * (" " in command[0])
        raise click.UsageError(f"there is no program {command[0]!r}{hint}")
    template = Template(command)
    if batch > 1:
        template.check_takes_many()
    return template


def _names(items: tuple[str, ...], own: OwnFiles, *, null: bool, effects: bool) -> Iterable[str]:
    given = items not in ((), ("-",))
    names = (item for item in (items if given else read_input(null=null)) if item not in own)
    if not effects:
        return list(names) if given else names
    unique: dict[str, str] = {}
    every = list(names)
    for item in every:
        unique.setdefault(earlier.plain_name(item), item)
    if repeats := len(every) - len(unique):
        click.echo(f"Left out {repeats:,} repeated item{'s' * (repeats > 1)}.", err=True)
    return list(unique.values())


def _print_commands(batches: Iterable[Batch], template: Template, as_json: bool) -> None:
    if as_json:
        print_json([[os.fsencode(word).decode(errors="replace") for word in template.fill(each)] for each in batches])
        return
    for each in batches:
        line = shlex.join(template.fill(each))
        click.echo(os.fsencode(plain(line) if sys.stdout.isatty() else line))


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 2
    return math.ceil(min(allowed, ControlGroups().cpu_quota()))


def _room_for(jobs: int) -> int:
    """As many of these jobs as there are file descriptors for."""
    if sys.platform == "win32":
        return jobs
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _FILES_PER_JOB * jobs + _OTHER_FILES
    if 0 <= soft < needed:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
        room = max(1, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OTHER_FILES) // _FILES_PER_JOB)
        if room < jobs:
            click.echo(f"Running {room:,} at once, as the limit on open files (ulimit -n) allows no more.", err=True)
            return room
    return jobs


def _run(
    request: earlier.Request,
    run_id: str | None,
    names: Iterable[str],
    size: int,
    rules: Rules,
    manner: Manner,
    own: OwnFiles,
) -> ScanReport:
    taken: set[str] = set()
    while True:
        run, names = earlier.find(request, names, taken) if run_id is None else (earlier.named(request, run_id), names)
        names = run.with_unsettled(list(names)) if rules.effects else names
        batches = in_batches(names, size, rules.template, run.batch_with, effects=rules.effects)
        session = Session(request.store, run, rules, manner, own, list(batches) if isinstance(names, list) else batches)
        try:
            return asyncio.run(session.run())
        except RunLocked:
            if run_id is not None or session.has_begun:
                raise
            if rules.effects:
                raise earlier.beside_another(run.run_id) from None
            taken.add(run.run_id)
        except (CheckpointError, RunCancelled) as error:
            raise click.ClickException(str(error).replace("fresh=True", "--fresh")) from None
        except KeyboardInterrupt:
            click.echo(f"Interrupted. Run it again to go on (run {plain(run.run_id)}).", err=True)
            raise
