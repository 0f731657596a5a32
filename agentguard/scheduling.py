"""Which work goes first, and when it will end.

Inside ``resumable()``, a plan leaves a note for ``runs.inspect_run`` and the dashboard when it starts, and replaces
it when it ends. The first plan of a session writes the note ``"plan"``, any other ``"plan:<name>"``. Times are
seconds from ``started_at``, and what is not known is ``None``::

    {
        "format": 1,
        "name": "ingest",
        "stage": "audit",               # the path of the enclosing budget
        "state": "running",             # then "complete" or "incomplete"
        "started_at": 1767225600.0,     # Unix time
        "seconds": None,                # how long it took
        "slots": 4,
        "deadline": 58.0,
        "promise": {"expected": 41.0, "p5": 33.0, "p95": 56.0, "chance": 0.96},     # as made at the start
        "critical_path": ["fetch", "report"],       # as predicted
        "nodes": [                                  # each after those that it depends on
            {
                "name": "report",
                "after": ["fetch"],
                "optional": False,
                "predicted": 12.0,
                "source": "history",    # or "expected", or None
                "state": "pending",     # then "done", "failed", "skipped", "dropped" or still "pending"
                "replayed": False,      # finished in an earlier session, so it has no times
                "started": None,
                "seconds": None,
                "error_type": None,
            },
        ],
    }
"""

from agentguard._predictor.simulation import Promise
from agentguard._scheduling.plan import Plan, PlanResult
from agentguard._scheduling.pool import Pool
from agentguard._scheduling.promises import current_promise, promise, promise_scan

__all__ = ["Plan", "PlanResult", "Pool", "Promise", "current_promise", "promise", "promise_scan"]
