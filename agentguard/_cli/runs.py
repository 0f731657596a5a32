"""``agentguard runs``: look into resumable runs, settle them and remove them."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict
from datetime import datetime
from typing import Any

import click

from agentguard import runs as manage
from agentguard._budgets.timings import show as show_seconds
from agentguard._cli.options import Duration, console, json_option, plain, print_json, store_option

ALIKE_SHOWN = 5
"""Calls of one step in one place beyond this many are summed up, the slowest and the troubled ones apart."""
_COLOURS = {"ok": "green", "settled": "green", "running": "cyan", "degraded": "yellow", "cancelled": "yellow"}


@click.group()
def runs() -> None:
    """List, show, settle, delete and prune resumable runs."""


def _when(moment: float) -> str:
    return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M:%S")


def _state(finished: bool, owner: str | None) -> str:
    return "running" if owner else "finished" if finished else "unfinished"


@runs.command("list")
@store_option
@json_option
def list_(store: str | None, as_json: bool) -> None:
    """List the runs, the most recent first."""
    entries = manage.list_runs(store=store)
    if as_json:
        print_json(
            [{"id": each.run_id, "state": _state(each.finished, each.owner), **asdict(each)} for each in entries]
        )
    elif not entries:
        click.echo("There are no runs. One starts with `async with agentguard.resumable(id)` or `agentguard scan`.")
    else:
        from rich.table import Column, Table

        table = Table(Column("Run", overflow="fold"), "State", "Last entered or left", box=None, pad_edge=False)
        for each in entries:
            table.add_row(plain(each.run_id), _state(each.finished, each.owner), _when(each.updated_at))
        console().print(table)


@runs.command()
@click.argument("run_id")
@click.option("--all", "everything", is_flag=True, help="Show every call, instead of summing up those alike.")
@store_option
@json_option
def show(run_id: str, everything: bool, store: str | None, as_json: bool) -> None:
    """Draw a run's tree, with times and outcomes."""
    info = manage.inspect_run(run_id, store=store)
    if as_json:
        print_json(json.loads(json.dumps(asdict(info), default=str), parse_constant=lambda _: None))
        return
    from rich.text import Text
    from rich.tree import Tree

    tree = Tree(Text(f"{plain(info.id)}  {_state(info.finished, info.owner)}", "bold"))
    calls: dict[str | None, list[manage.CallInfo]] = defaultdict(list)
    known = {call.id for call in info.calls}
    for call in info.calls:
        calls[call.parent if call.parent in known else None].append(call)
    _draw(tree, None, "", calls, everything)
    out = console()
    out.print(tree)
    for number, session in enumerate(info.sessions, 1):
        took = "" if session.ended_at is None else f" after {show_seconds(session.ended_at - session.started_at)}"
        trace = f", trace {session.trace_id}" if session.trace_id else ""
        out.print(f"Session {number}: {_when(session.started_at)}, {session.outcome}{took}{trace}", soft_wrap=True)
    for call in info.unsettled:
        out.print(
            f"Unsettled: {plain(call.name)}, call {call.id}, idempotency key {call.idempotency_key}", soft_wrap=True
        )


def _draw(
    tree: Any, parent: str | None, path: str, calls: dict[str | None, list[manage.CallInfo]], everything: bool
) -> None:
    from rich.text import Text

    groups: dict[tuple[str, str], list[manage.CallInfo]] = defaultdict(list)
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


def _summary(name: str, alike: list[manage.CallInfo]) -> str:
    outcomes = ", ".join(
        f"{count:,} {outcome}" for outcome, count in Counter(call.outcome for call in alike).most_common()
    )
    seconds = show_seconds(sum(call.seconds or 0 for call in alike))
    return f"{plain(name)}  {len(alike):,} calls, {seconds} in all: {outcomes}. The most notable:"


def _label(call: manage.CallInfo) -> Any:
    from rich.text import Text

    notes = [
        call.error_type,
        call.attempts > 1 and f"{call.attempts} attempts",
        call.session > 0 and f"session {call.session + 1}",
        call.unsettled and f"outcome unknown: settle {call.id[:8]}",
    ]
    return Text.assemble(
        plain(call.name),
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
        unsettled = manage.inspect_run(run_id, store=store).unsettled
        if len(unsettled) != 1:
            raise click.UsageError(f"run {run_id!r} has {len(unsettled)} unsettled calls: see `agentguard runs show`")
        call_id = unsettled[0].id
    try:
        decision: dict[str, Any] = {"rerun": True} if result is None else {"result": json.loads(result)}
    except ValueError as error:
        raise click.UsageError(f"--result is not JSON (text needs its quotes, as in '\"paid\"'): {error}") from None
    manage.settle(run_id, call_id, store=store, **decision)
    _done(as_json, {"settled": call_id}, f"Settled {call_id}.")


@runs.command()
@click.argument("run_id")
@store_option
@json_option
def delete(run_id: str, store: str | None, as_json: bool) -> None:
    """Forget a run, so that its id starts over."""
    manage.delete_run(run_id, store=store)
    _done(as_json, {"deleted": [run_id]}, f"Deleted {run_id}.")


@runs.command()
@click.option("--older-than", type=Duration(), default="7d", show_default=True)
@click.option("--unfinished", is_flag=True, help="Delete unfinished runs of that age too.")
@store_option
@json_option
def prune(older_than: float, unfinished: bool, store: str | None, as_json: bool) -> None:
    """Delete old finished runs."""
    deleted = manage.prune_runs(older_than=older_than, unfinished=unfinished, store=store)
    _done(as_json, {"deleted": deleted}, f"Deleted {len(deleted):,} run{'s' * (len(deleted) != 1)}.")


def _done(as_json: bool, facts: object, line: str) -> None:
    if as_json:
        print_json(facts)
    else:
        click.echo(plain(line))
