import csv
import subprocess
import sys
import textwrap

from agentguard.prediction.history import History, HistoryRow, Table

START = 1_770_000_000.0


def row(number, task="scan", **fields):
    return HistoryRow(START + number, task, fields.pop("duration", 1.0), **fields)


def record(store, rows):
    history = History(store)
    for each in rows:
        history.add(each)
    assert history.flush()


def stored(store):
    return History(store).recent(10**7)


def count(store):
    return len(Table.load(store))


def numbers(rows):
    return [int(each.started_at - START) for each in rows]


def write_csv(path, records, header=("started_at", "task", "duration_s")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *records])
    return path


def python(source, *arguments):
    """Start a process with ``store`` open on its first argument."""
    prelude = (
        "import os, sys, time\n"
        "from agentguard._history.rows import HistoryRow\n"
        "from agentguard._history.writer import history_for\n"
        "from agentguard.stores import open_store\n"
        "store = open_store(sys.argv[1])\n"
    )
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return out


class Meddled:
    """A real store with a hook before or after some of its methods."""

    def __init__(self, store, **hooks):
        self._store = store
        self.hooks = hooks

    def __getattr__(self, name):
        method = getattr(self._store, name)
        if not callable(method):
            return method

        def call(*args, **kwargs):
            self.hooks.get(f"before_{name}", lambda *_: None)(*args)
            result = method(*args, **kwargs)
            self.hooks.get(f"after_{name}", lambda *_: None)(*args)
            return result

        return call
