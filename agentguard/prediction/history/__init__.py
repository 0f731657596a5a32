"""The history of attempts: recording, reading, importing and exporting it. Names load on first use."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentguard.prediction.history.arrays import Floats, Indexes, Labels, Mask
    from agentguard.prediction.history.drift import Drift, measure_drift
    from agentguard.prediction.history.exporting import export_csv
    from agentguard.prediction.history.false_kills import (
        FalseKills,
        Timeout,
        find_false_kills,
        list_timeouts,
        mark_false_kill,
    )
    from agentguard.prediction.history.files import read_rows
    from agentguard.prediction.history.following import Follower
    from agentguard.prediction.history.importing import Imported, import_file
    from agentguard.prediction.history.log import History, flush_all, history_for
    from agentguard.prediction.history.rows import HistoryRow
    from agentguard.prediction.history.summaries import TaskSummary, alert_thresholds, attempts, summarize
    from agentguard.prediction.history.table import Table

_HOMES = {
    "arrays": ("Floats", "Indexes", "Labels", "Mask"),
    "drift": ("Drift", "measure_drift"),
    "exporting": ("export_csv",),
    "false_kills": ("FalseKills", "Timeout", "find_false_kills", "list_timeouts", "mark_false_kill"),
    "files": ("read_rows",),
    "following": ("Follower",),
    "importing": ("Imported", "import_file"),
    "log": ("History", "flush_all", "history_for"),
    "rows": ("HistoryRow",),
    "summaries": ("TaskSummary", "alert_thresholds", "attempts", "summarize"),
    "table": ("Table",),
}

__all__ = [
    "Drift",
    "FalseKills",
    "Floats",
    "Follower",
    "History",
    "HistoryRow",
    "Imported",
    "Indexes",
    "Labels",
    "Mask",
    "Table",
    "TaskSummary",
    "Timeout",
    "alert_thresholds",
    "attempts",
    "export_csv",
    "find_false_kills",
    "flush_all",
    "history_for",
    "import_file",
    "list_timeouts",
    "mark_false_kill",
    "measure_drift",
    "read_rows",
    "summarize",
]


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
