"""The history of attempts: recording, reading, importing and exporting it."""

from agentguard._history.arrays import Floats, Indexes, Labels, Mask
from agentguard._history.drift import DriftMeasure, measure_drift
from agentguard._history.false_kills import (
    FalseKills,
    RecordedTimeout,
    find_false_kills,
    list_timeouts,
    mark_false_kill,
)
from agentguard._history.files.exporting import export_csv
from agentguard._history.files.importing import Imported, import_file
from agentguard._history.files.read import read_rows
from agentguard._history.files.source import HistoryFile
from agentguard._history.pools import PoolState, pool_states
from agentguard._history.reader import Follower
from agentguard._history.rows import HistoryRow
from agentguard._history.summaries import TaskSummary, alert_thresholds, attempts, summarize
from agentguard._history.table import Table
from agentguard._history.writer import History, flush_all, history_for

__all__ = [
    "DriftMeasure",
    "FalseKills",
    "Floats",
    "Follower",
    "History",
    "HistoryFile",
    "HistoryRow",
    "Imported",
    "Indexes",
    "Labels",
    "Mask",
    "PoolState",
    "RecordedTimeout",
    "Table",
    "TaskSummary",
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
    "pool_states",
    "read_rows",
    "summarize",
]
