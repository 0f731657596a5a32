"""``agentguard history``: what steps have taken, and how to get that in and out."""

import dataclasses
import gzip
import io
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from typing import IO, Any

import click

from agentguard._cli.files import file_options, print_notes, refuse_to_overwrite_store
from agentguard._cli.options import console, json_option, plain, print_json, store_option
from agentguard._history.arrays import Mask
from agentguard._history.false_kills import list_timeouts, mark_false_kill
from agentguard._history.files.exporting import export_csv
from agentguard._history.files.importing import import_file
from agentguard._history.files.source import HistoryFile
from agentguard._history.summaries import TaskSummary, summarize
from agentguard._history.table import Table
from agentguard._stores.urls import open_store

_EMPTY = (
    "No history in {url} yet. Steps with learned limits and resumable runs record it, "
    "AGENTGUARD_HISTORY=1 records every step, and `agentguard history import FILE` adds yours."
)
_task_option = click.option("--task", metavar="NAME", help="Only this task.")


@click.group()
def history() -> None:
    """Import, show and export how long steps took."""


@history.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@file_options
@store_option
@json_option
def import_(files: tuple[str, ...], store: str | None, as_json: bool, **reading: Any) -> None:
    """Add the runs in files, plain or gzipped.

    A file is CSV with the columns started_at, task and duration_s, JMeter CSV, a GNU parallel job log, JUnit XML, or
    Jaeger, Zipkin or OTLP JSON. Each is added whole or not at all, and no run is added twice.
    """
    results = []
    for file in (HistoryFile(path, **reading) for path in files):
        with console(stderr=True).status("Importing"):
            result = import_file(open_store(store), file)
        print_notes(file)
        results.append(result)
        if not as_json:
            known = f"; {result.known:,} already there" if result.known else ""
            click.echo(f"Added {result.added:,} row{'s' * (result.added != 1)} from {plain(str(file.path))}{known}.")
    surplus = results[-1].surplus
    if as_json:
        print_json({"added": sum(r.added for r in results), "known": sum(r.known for r in results), "surplus": surplus})
    elif surplus:
        click.echo(
            f"History is {surplus:,} rows above its usual bound. A program that records steps will drop those stored "
            "first, unless it raises the bound with configure(history_rows=...).",
            err=True,
        )


@history.command()
@_task_option
@store_option
@json_option
def show(task: str | None, store: str | None, as_json: bool) -> None:
    """Summarize each task. Percentiles are over the runs that finished."""
    table = Table.load(open_store(store))
    summaries = summarize(table, within=_only(table, task))
    if as_json:
        print_json([dataclasses.asdict(summary) for summary in summaries])
    elif not summaries:
        click.echo(_EMPTY.format(url=open_store(store).url))
    else:
        headings = ["task", "count", "p50", "p95", "p99", "limit", "timeouts", "false kills", "drift"]
        _print_table(headings, [_summary_cells(summary) for summary in summaries], text_column=0)


@history.command()
@_task_option
@click.option("-n", "--limit", default=20, show_default=True, type=click.IntRange(min=1), help="How many to list.")
@store_option
@json_option
def timeouts(task: str | None, limit: int, store: str | None, as_json: bool) -> None:
    """List the latest timeouts, with the ids that false-kill takes."""
    table = Table.load(open_store(store))
    found = list_timeouts(table, within=_only(table, task), limit=limit)
    if as_json:
        fields = ("started_at", "task", "tenant", "duration", "cause", "action", "stage", "attempt", "run_id")
        print_json(
            [{"id": t.id, **{name: getattr(t.row, name) for name in fields}, "false_kill": t.false_kill} for t in found]
        )
    elif not found:
        click.echo("No timeouts.")
    else:
        rows = [
            [
                timeout.id,
                f"{datetime.fromtimestamp(timeout.row.started_at):%Y-%m-%d %H:%M:%S}",
                timeout.row.task,
                _seconds(timeout.row.duration),
                "false kill" if timeout.false_kill else timeout.row.action,
            ]
            for timeout in found
        ]
        _print_table(["id", "started", "task", "cut after", "then"], rows, text_column=2)


@history.command("false-kill")
@click.argument("timeout_id", metavar="ID")
@click.option("--took", type=float, metavar="SECONDS", help="What the work needed. [default: 1.5 times what it got]")
@store_option
@json_option
def false_kill(timeout_id: str, took: float | None, store: str | None, as_json: bool) -> None:
    """Mark a timeout as having cut healthy work, so that limits learn from it and the dashboard counts it.

    `agentguard history timeouts` lists the ids.
    """
    marked = mark_false_kill(open_store(store), timeout_id, took=took)
    if as_json:
        print_json({"id": timeout_id, "marked": marked})
    else:
        click.echo(f"Marked {timeout_id} as a false kill." if marked else f"{timeout_id} was marked already.")


@history.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, allow_dash=True))
@click.option("-o", "--out", type=click.Path(dir_okay=False, allow_dash=True), help="The same as FILE.")
@_task_option
@store_option
def export(file: str | None, out: str | None, task: str | None, store: str | None) -> None:
    """Write history as CSV that `import` reads back, to FILE (gzipped if it ends in .gz) or standard output."""
    if file and out:
        raise click.UsageError("give FILE or --out, not both")
    path = file or out or "-"
    if path != "-":
        refuse_to_overwrite_store(path, store)
    table = Table.load(open_store(store))
    _only(table, task)
    with ExitStack() as stack:
        data: IO[bytes] | gzip.GzipFile = sys.stdout.buffer if path == "-" else stack.enter_context(open(path, "wb"))
        if path.endswith(".gz"):
            data = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=data))
        text = io.TextIOWrapper(data, encoding="utf-8", errors="backslashreplace", newline="")
        stack.callback(text.detach)
        count = export_csv(table, text, task=task)
    if path != "-":
        click.echo(f"Wrote {count:,} row{'s' * (count != 1)} to {plain(path)}.")


def _only(table: Table, task: str | None) -> Mask | None:
    if task is None:
        return None
    rows = table.labels("task").among(task)
    if not rows.any():
        raise ValueError(f"history has no task named {task!r}; `agentguard history show` lists them")
    return rows


def _summary_cells(summary: TaskSummary) -> list[str]:
    drift = summary.drift
    return [
        summary.task,
        f"{summary.count:,}",
        *map(_seconds, (summary.p50, summary.p95, summary.p99, summary.limit)),
        f"{summary.timeout_rate:.1%}" if summary.timeouts else "",
        f"{summary.false_kills:,}" if summary.false_kills else "",
        f"{drift.ratio:.1f}x" if drift and drift.drifted else "",
    ]


def _seconds(value: float | None) -> str:
    if value is None:
        return ""
    size, unit = (
        (3600, "h") if value >= 7200 else (60, "m") if value >= 600 else (1, "s") if value >= 1 else (1e-3, "ms")
    )
    return f"{value / size:.3g}{unit}" if value / size < 999 else f"{value / size:.0f}{unit}"


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, text_column: int) -> None:
    from rich import table as rich

    filled = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    table = rich.Table(box=None, header_style="bold", pad_edge=False)
    for index in filled:
        if index == text_column:
            table.add_column(headings[index], overflow="fold", style="cyan")
        else:
            table.add_column(headings[index], justify="left" if index < text_column else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(plain(row[index]) for index in filled))
    console().print(table)
