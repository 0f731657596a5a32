"""What a period of history says as a whole."""

from dataclasses import asdict

import numpy as np

from agentguard.prediction.history import Labels, Mask, TaskSummary, alert_thresholds, list_timeouts, summarize
from agentguard_dashboard.capacity import load, pools
from agentguard_dashboard.verdicts import Judge
from agentguard_dashboard.window import Json, Window, count, listed

MOST_TASKS = 2000
_MOST_STAGES = 10
_ACTIONS = ("retry", "fallback", "skipped", "raised")


def overview(window: Window) -> Json:
    tasks = sorted(summarize(window.table, within=window.rows, false_kills=window.kills), key=_badness, reverse=True)
    drifts = [(task.drift.ratio, task) for task in tasks if task.drift]
    judge = Judge(window)
    return {
        "start": window.start,
        "end": window.end,
        "step": window.step,
        "times": window.edges[:-1].tolist(),
        "thresholds": alert_thresholds()._asdict(),
        "attempts": count(window.rows),
        "timeouts": count(window.out_of_time),
        "expired": count(window.expired),
        "seconds": float(window.duration.sum(where=window.rows)),
        "lost": float(window.duration.sum(where=window.hung)),
        "series": {
            "attempts": window.series(window.rows).tolist(),
            "timeouts": window.series(window.out_of_time).tolist(),
            "lost": listed(window.series(window.hung, window.duration)),
        },
        "task_count": len(tasks),
        "tasks": [asdict(task) | {"verdict": judge.verdict(task)} for task in tasks[:MOST_TASKS]],
        "drift": [asdict(task) for _, task in sorted(drifts, key=lambda pair: -pair[0])[:10]],
        "drift_count": len(drifts),
        "drifted": sum(bool(task.drift and task.drift.drifted) for task in tasks),
        "stages": _stages(window),
        "saves": _saves(window),
        "false_kills": _false_kills(window),
        "pools": pools(window),
        "pool_count": count(window.table.labels("pool").tally(window.rows & ~window.where("pool", None)) > 0),
        "load": load(window),
    }


def _badness(task: TaskSummary) -> tuple[float, ...]:
    return task.lost, task.timeouts + task.expired, task.cancelled, task.p95 or 0


def _stages(window: Window) -> Json:
    """Where the time went, and what cut work short. What has no stage, such as imported history, goes by task."""
    stages, tasks = window.table.labels("stage"), window.table.labels("task")
    staged = ~stages.among("")
    own_codes = tasks.codes.astype(np.intp) + len(stages.names)
    # The steps inside a plan's node, or inside another step, have its name as their stage. Its own time covers theirs.
    outermost = {
        tasks.names[code]: len(stages.names) + code for code in np.flatnonzero(tasks.tally(window.rows & ~staged))
    }
    stage_codes = np.array([outermost.get(name, code) for code, name in enumerate(stages.names)]).take(stages.codes)
    codes = np.where(staged, stage_codes, own_codes)
    counted = window.rows & ~(staged & (stage_codes >= len(stages.names)))
    labels = Labels(stages.names + tasks.names, codes)
    idle, stalled = window.where("cause", "idle"), window.where("cause", "stalled")
    parent = window.where("cause", "parent")
    causes = {
        "limit": window.timed_out & ~(idle | stalled | parent),
        "parent": parent,
        "idle": idle,
        "stalled": stalled,
        "pool": window.expired,
    }
    cuts = {cause: labels.tally(rows) for cause, rows in causes.items()}
    actions = {action: labels.tally(window.where("action", action)) for action in _ACTIONS}
    attempts = labels.tally(window.rows)
    seconds, lost = (labels.tally(rows, window.duration) for rows in (counted, window.hung))
    lost = np.minimum(lost, seconds)
    all_cuts = np.sum(list(cuts.values()), axis=0)

    def describe(code: int) -> Json:
        return {
            "name": labels.names[code],
            "is_task": bool(code >= len(stages.names)),
            "attempts": int(attempts[code]),
            "seconds": float(seconds[code]),
            "lost": float(lost[code]),
            "causes": {cause: int(tally[code]) for cause, tally in cuts.items()},
            "actions": {action: int(tally[code]) for action, tally in actions.items()},
        }

    return {
        "by": "stage" if (staged & window.rows).any() else "task",
        "count": count(attempts > 0),
        "cut_count": count(all_cuts > 0),
        "longest": [describe(code) for code in np.lexsort([-attempts, -seconds])[:_MOST_STAGES] if attempts[code]],
        "most_cut": [describe(code) for code in np.argsort(-all_cuts)[:_MOST_STAGES] if all_cuts[code]],
    }


def _saves(window: Window) -> Json:
    runs = window.table.labels("run_id")
    in_a_run = np.array([name is not None for name in runs.names], dtype=bool)

    def saved(rows: Mask) -> Json:
        return {"calls": count(rows), "runs": count((runs.tally(rows) > 0) & in_a_run)}

    ok, hedged = window.where("outcome", "ok"), window.table.numbers("hedged") > 0
    attempt = window.table.numbers("attempt")
    retried = window.where("action", "retry") & (attempt == 1) & ~hedged
    return {
        "retry": saved(ok & (attempt > 1) & ~hedged) | {"tried": count(retried)},
        "hedge": saved(ok & hedged) | {"tried": count(window.rows & hedged)},
        "fallback": saved(window.where("action", "fallback")),
        "skipped": saved(window.where("action", "skipped")),
        "raised": saved(window.where("action", "raised")),
    }


def _false_kills(window: Window) -> Json:
    kills = window.kills
    latest = list_timeouts(window.table, within=window.rows, limit=5)
    return {
        "marked": count(kills.marked & window.rows),
        "retried": count(kills.retried & window.rows),
        "shadow": count(kills.shadow & window.rows),
        "timeouts": count(window.timed_out),
        "latest": [
            {"id": timeout.id, "marked": timeout.false_kill}
            | {field: getattr(timeout.row, field) for field in ("task", "started_at", "duration", "action")}
            for timeout in latest
        ],
    }
