"""A run's plans, from the notes that ``agentguard.scheduling`` leaves with it."""

from collections import Counter

from agentguard.runs import RunInfo
from agentguard_dashboard.timeline import RunClock, plan_notes
from agentguard_dashboard.window import Json

MOST_NODES = 80
_MOST_PLANS = 10
_STATES = {"ok": "done", "degraded": "done", "settled": "done", "error": "failed", "timeout": "failed"}


def plans_of(run: RunInfo, clock: RunClock) -> list[Json]:
    return [_plan(note, run, clock) for note in plan_notes(run)[:_MOST_PLANS]]


def _plan(note: Json, run: RunInfo, clock: RunClock) -> Json:
    nodes = {node["name"]: dict(node) for node in note["nodes"]}
    state, seconds = note["state"], note["seconds"]
    if state == "running":
        session = clock.session_at(note["started_at"])
        seconds = clock.offsets[session + 1] - clock.at(note["started_at"])
        state = "running" if run.sessions[session].outcome == "running" else "interrupted"
        _follow_calls(nodes, note, run, seconds)
    _place(nodes, seconds if state == "running" else 0.0)
    path = _actual_path(nodes) if state in ("complete", "incomplete") else set()
    critical = path or set(note["critical_path"])
    told = sorted(nodes.values(), key=lambda node: (node["state"] != "failed", node["name"] not in critical))
    shown = sorted(told[:MOST_NODES], key=lambda node: (not node["replayed"], node["start"]))
    return {field: note[field] for field in ("name", "slots", "deadline", "promise", "started_at")} | {
        "state": state,
        "seconds": seconds,
        "path_is_predicted": not path,
        "states": Counter(node["state"] for node in nodes.values()),
        "nodes": [node | {"critical": node["name"] in critical, "after": node["after"][:10]} for node in shown],
    }


def _follow_calls(nodes: dict[str, Json], note: Json, run: RunInfo, elapsed: float) -> None:
    """The note is written only at a plan's start and end. In between, its nodes are calls in the journal."""
    for call in run.calls:
        node, started = nodes.get(call.name), call.started_at - note["started_at"]
        if node and call.stage == note["stage"] and started >= 0 and not node["replayed"]:
            seconds = max(0.0, elapsed - started) if call.seconds is None else call.seconds
            node.update(state=_STATES.get(call.outcome, call.outcome), started=started, seconds=seconds)


def _place(nodes: dict[str, Json], now: float) -> None:
    """Give each node its start: the real one, or else the earliest that those before it allow."""
    for node in nodes.values():
        start = node["started"]
        if start is None:
            start = 0.0 if node["replayed"] else max([now, *(nodes[name]["end"] for name in node["after"])])
        length = node["seconds"] or 0.0
        if node["state"] == "running" or (node["state"] == "pending" and not node["optional"]):
            length = max(length, node["predicted"] or 0.0)
        node.update(start=start, end=start + length)


def _actual_path(nodes: dict[str, Json]) -> set[str]:
    """Go back from the node that ended last, each time to the dependency that ended last."""
    path = set()
    choices = list(nodes)
    while ran := [nodes[name] for name in choices if nodes[name]["started"] is not None]:
        last = max(ran, key=lambda node: node["end"])
        path.add(last["name"])
        choices = last["after"]
    return path
