"""``agentguard runs``: look into resumable runs, and steer them."""

import json
import math
import time
from collections import Counter, defaultdict
from dataclasses import asdict, fields, is_dataclass
from datetime import datetime
from typing import Any

import click

from agentguard._budgets.timings import show as show_seconds
from agentguard._cli.options import EXIT_INCOMPLETE, Duration, console, json_option, plain, print_json, store_option
from agentguard._cli.scan.outputs import remove_orphans
from agentguard._runs import admin
from agentguard._runs.inspection import CallInfo, RunInfo, find_run, inspect_run
from agentguard._runs.states import STATES
from agentguard._stores.urls import open_store

ALIKE_SHOWN = 5
"""Calls of one step in one place beyond this many are summed up, the slowest and the troubled ones apart."""
_ITEM_WIDTH = 60
_WATCH_EVERY = 0.25
_COLOURS = {
    "ok": "green",
    "settled": "green",
    "running": "cyan",
    "waiting": "cyan",
    "degraded": "yellow",
    "cancelled": "yellow",
}


@click.group()
def runs() -> None:
    """Look into resumable runs, and steer them."""


def _when(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M:%S")


@runs.command("list")
@click.option(
    "--state", "states", type=click.Choice(STATES), multiple=True, help="Only runs in this state. Repeatable."
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the N most recent.")
@store_option
@json_option
def list_(states: tuple[str, ...], limit: int | None, store: str | None, as_json: bool) -> None:
    """List the runs, the most recent first."""
    entries = admin.list_runs(state=states or None, limit=limit, store=store)
    if as_json:
        print_json([{"id": each.run_id, **asdict(each)} for each in entries])
    elif not entries and states:
        click.echo(f"No run is {' or '.join(states)}.")
    elif not entries:
        click.echo("There are no runs. One starts with `async with agentguard.resumable(id)` or `agentguard scan`.")
    else:
        from rich.table import Column, Table

        table = Table(Column("Run", overflow="fold"), "State", "Last entered or left", box=None, pad_edge=False)
        for each in entries:
            table.add_row(plain(each.run_id), each.state, _when(each.updated_at))
        console().print(table)


@runs.command()
@click.argument("run_id")
@click.option("--all", "everything", is_flag=True, help="Show every call, instead of summing up those alike.")
@store_option
@json_option
def show(run_id: str, everything: bool, store: str | None, as_json: bool) -> None:
    """Draw a run's tree, with times and outcomes."""
    info = inspect_run(run_id, store=store)
    if as_json:
        print_json(_for_json(info))
        return
    from rich.text import Text
    from rich.tree import Tree

    tree = Tree(Text(f"{plain(info.id)}  {info.state}", "bold"))
    calls: dict[str | None, list[CallInfo]] = defaultdict(list)
    known = {call.id for call in info.calls}
    for call in info.calls:
        calls[call.parent if call.parent in known else None].append(call)
    _draw(tree, None, "", calls, everything)
    out = console()
    out.print(tree)
    facts = {
        "Reason": info.reason,
        "Progress": _progress(info),
        "Spent": info.spent,
        "Inputs": info.inputs is not None and repr(info.inputs),
    }
    for title, fact in facts.items():
        if fact:
            out.print(f"{title}: {plain(str(fact))}", soft_wrap=True)
    for cap in info.caps:
        units = [
            f"{cap.spent.tokens:,.0f} of {cap.limit.tokens:,.0f} tokens" if cap.limit.tokens != math.inf else "",
            f"${cap.spent.dollars:,.4f} of ${cap.limit.dollars:,.4f}" if cap.limit.dollars != math.inf else "",
        ]
        out.print(f"Cap {plain(cap.path) or '(unnamed)'}: {', '.join(filter(None, units))}", soft_wrap=True)
    for number, session in enumerate(info.sessions, 1):
        took = "" if session.ended_at is None else f" after {show_seconds(session.ended_at - session.started_at)}"
        trace = f", trace {session.trace_id}" if session.trace_id else ""
        out.print(f"Session {number}: {_when(session.started_at)}, {session.outcome}{took}{trace}", soft_wrap=True)
    for call in info.unsettled:
        out.print(
            f"Unsettled: {_name(call, None)}, call {call.id}, idempotency key {call.idempotency_key}", soft_wrap=True
        )


def _for_json(value: object) -> object:
    """Inputs and notes may hold what JSON cannot."""
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: _for_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_for_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bool | int | float | None):
        return value
    return str(value).encode(errors="backslashreplace").decode()


def _progress(info: RunInfo) -> str | None:
    progress = info.progress
    if progress is None:
        return None
    total = "" if progress.total is None else f" of {progress.total:,.10g}"
    eta = f", about {show_seconds(progress.eta)} left" if progress.eta else ""
    return f"{progress.done or 0:,.10g}{total}{eta}"


def _name(call: CallInfo, width: int | None) -> str:
    item = call.item or ""
    if width is not None and len(item) > width:
        item = f"{item[: width // 2 - 2]}...{item[-width // 2 + 1 :]}"
    return plain(f"{call.name} {item}" if item else call.name)


def _draw(tree: Any, parent: str | None, path: str, calls: dict[str | None, list[CallInfo]], everything: bool) -> None:
    from rich.text import Text

    groups: dict[tuple[str, str], list[CallInfo]] = defaultdict(list)
    for call in calls.get(parent, ()):
        groups[call.stage, call.name].append(call)
    stages = {path: tree}
    for (stage, name), alike in groups.items():
        if stage not in stages:
            stages[stage] = tree.add(Text(plain(stage.removeprefix(f"{path}/")), "bold"))
        node = stages[stage]
        if len(alike) > ALIKE_SHOWN and not everything:
            node = node.add(_summary(name, alike))
            alike = sorted(alike, key=lambda call: (not call.unsettled, call.outcome == "ok", -(call.seconds or 0)))
            alike = alike[:ALIKE_SHOWN]
        for call in alike:
            _draw(node.add(_label(call)), call.id, "/".join(filter(None, (stage, name))), calls, everything)


def _summary(name: str, alike: list[CallInfo]) -> str:
    outcomes = ", ".join(
        f"{count:,} {outcome}" for outcome, count in Counter(call.outcome for call in alike).most_common()
    )
    seconds = show_seconds(sum(call.seconds or 0 for call in alike))
    return f"{plain(name)}  {len(alike):,} calls, {seconds} in all: {outcomes}. The most notable:"


def _label(call: CallInfo) -> Any:
    from rich.text import Text

    notes = [
        call.error_type,
        call.attempts > 1 and f"{call.attempts} attempts",
        call.session > 0 and f"session {call.session + 1}",
        call.unsettled and f"outcome unknown: settle {call.id[:8]}",
    ]
    return Text.assemble(
        _name(call, _ITEM_WIDTH),
        "" if call.seconds is None else f"  {show_seconds(call.seconds)}",
        (f"  {call.outcome}", _COLOURS.get(call.outcome, "red")),
        ("".join(f"  {plain(note)}" for note in notes if isinstance(note, str)), "dim"),
    )


@runs.command()
@click.argument("run_id")
@click.argument("call_id", required=False)
@click.option("--result", metavar="JSON", help="The effect happened, and this is what the step would have returned.")
@click.option("--rerun", is_flag=True, help="The effect did not happen: let the step run again.")
@store_option
@json_option
def settle(run_id: str, call_id: str | None, result: str | None, rerun: bool, store: str | None, as_json: bool) -> None:
    """Say what became of a call whose outcome is unknown. CALL_ID may be left out if there is only one."""
    if rerun == (result is not None):
        raise click.UsageError("give either --result JSON or --rerun")
    if call_id is None:
        unsettled = inspect_run(run_id, store=store).unsettled
        if len(unsettled) != 1:
            raise click.UsageError(f"run {run_id!r} has {len(unsettled)} unsettled calls: see `agentguard runs show`")
        call_id = unsettled[0].id
    decision: dict[str, Any] = {"rerun": True} if result is None else {"result": _parse("--result", result)}
    admin.settle(run_id, call_id, store=store, **decision)
    _done(as_json, {"settled": call_id}, f"Settled {call_id}.")


def _parse(what: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{what} is not JSON (text needs its quotes, as in '\"paid\"'): {error}") from None


@runs.command()
@click.argument("run_id")
@store_option
@json_option
def watch(run_id: str, store: str | None, as_json: bool) -> int:
    """Print a run's state and progress as they change, until no process holds it. Exits with 1 unless it finished."""
    shown = None
    while True:
        started = time.monotonic()
        info = inspect_run(run_id, store=store)
        news = info.state, info.reason, info.progress and (info.progress.done, info.progress.total)
        if news != shown and as_json:
            facts = {"id": run_id, "state": info.state, "reason": info.reason, "progress": info.progress}
            click.echo(json.dumps(_for_json(facts), ensure_ascii=False))
        elif news != shown:
            click.echo(plain("  ".join(filter(None, (_when(time.time()), info.state, _progress(info), info.reason)))))
        shown = news
        if info.owner is None:
            return 0 if info.finished else EXIT_INCOMPLETE
        time.sleep(max(_WATCH_EVERY, 4 * (time.monotonic() - started)))  # A long journal takes a while to read.


@runs.command()
@click.argument("run_id")
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@store_option
@json_option
def signal(run_id: str, name: str, value: str, store: str | None, as_json: bool) -> None:
    """Send the signal NAME to a run, with a value in JSON."""
    admin.signal(run_id, name, _parse("the value", value), store=store)
    known = open_store(store).entry(run_id) is not None
    line = f"Sent {name} to {run_id}." + ("" if known else " There is no such run yet: the signal is kept for it.")
    _done(as_json, {"signalled": run_id, "name": name, "run_exists": known}, line)


@runs.command()
@click.argument("run_id")
@click.option("--reason", metavar="TEXT", help="Why, for the run's error and for `runs show`.")
@store_option
@json_option
def cancel(run_id: str, reason: str | None, store: str | None, as_json: bool) -> None:
    """End a run's live work, and refuse to resume it."""
    find_run(open_store(store), run_id)  # At a shell, an unknown id is most likely mistyped.
    if admin.cancel(run_id, reason=reason, store=store):
        _done(as_json, {"cancelled": [run_id]}, f"Cancelled {run_id}.")
    else:
        _done(as_json, {"cancelled": []}, f"{run_id} has already finished.")


@runs.command()
@click.argument("run_id")
@store_option
@json_option
def retry(run_id: str, store: str | None, as_json: bool) -> None:
    """Let a run's next entry try again what failed. Saved effects still replay."""
    admin.retry(run_id, store=store)
    _done(as_json, {"retried": run_id}, f"{run_id} will try its failures again when it is next entered.")


@runs.command()
@click.argument("run_id")
@click.argument("call_id")
@store_option
@json_option
def match(run_id: str, call_id: str, store: str | None, as_json: bool) -> None:
    """Go on with a run that has diverged: the saved calls of CALL_ID's step replay, whatever their arguments."""
    admin.match(run_id, call_id, store=store)
    _done(as_json, {"matched": call_id}, f"The saved calls of that step will replay when {run_id} is next entered.")


@runs.command()
@click.argument("run_id")
@store_option
@json_option
def delete(run_id: str, store: str | None, as_json: bool) -> None:
    """Delete a run. If it made effects, its id then needs a fresh start."""
    admin.delete_run(run_id, store=store)
    remove_orphans(open_store(store))
    _done(as_json, {"deleted": [run_id]}, f"Deleted {run_id}.")


@runs.command()
@click.option("--older-than", type=Duration(), default="7d", show_default=True)
@click.option("--unfinished", is_flag=True, help="Delete unfinished runs of that age too, unless they are unsettled.")
@store_option
@json_option
def prune(older_than: float, unfinished: bool, store: str | None, as_json: bool) -> None:
    """Delete old finished runs."""
    deleted, unsettled = admin.prune(open_store(store), older_than, unfinished)
    remove_orphans(open_store(store))
    line = f"Deleted {len(deleted):,} run{'s' * (len(deleted) != 1)}."
    notice = f" {admin.unsettled_notice(unsettled)}." if unsettled else ""
    _done(as_json, {"deleted": deleted} | ({"unsettled": unsettled} if unsettled else {}), line + notice)


def _done(as_json: bool, facts: object, line: str) -> None:
    if as_json:
        print_json(facts)
    else:
        click.echo(plain(line))
