"""Trains a model in a process of its own.

Training and conversion would hold the interpreter for seconds, and leave their libraries in memory for good. The
child runs at low priority, and ends when its parent does.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from agentguard._base.errors import ModelError
from agentguard._history.rows import HistoryRow
from agentguard._learning.model_store import TURN_SECONDS
from agentguard._learning.shared import learn_rows
from agentguard._predictor.predictor import Predictor
from agentguard._runtime.process import start_thread

_BATCH = 250


def train_apart(rows: Sequence[HistoryRow], serving: bytes | None) -> bytes | None:
    """Return a new model, unless there is too little data or it is worse than ``serving``. Blocks."""
    if getattr(sys, "frozen", False) or not os.path.basename(sys.executable or "").lower().startswith("py"):
        return _train(rows, serving)  # An embedded interpreter: its executable is the application.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        start_new_session=True,
        # Unbuffered, since a daemon thread that holds a buffer's lock can abort the interpreter at exit.
        bufsize=0,
    ) as child:
        assert child.stdin is not None and child.stdout is not None
        with suppress(BrokenPipeError):
            for message in (serving, *(rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)), None):
                data = memoryview(pickle.dumps(message))
                while data:
                    data = data[child.stdin.write(data) :]
        answer = child.stdout.read()
        if child.wait():
            raise ModelError(f"training ended with status {child.returncode}: {answer[-500:].decode(errors='replace')}")
    return answer or None


def _train(rows: Sequence[HistoryRow], serving: bytes | None) -> bytes | None:
    predictor = Predictor()
    if serving is not None:
        predictor.adopt(serving)
    learn_rows(predictor, rows)
    return predictor.model_bytes() if predictor.fit() else None


def _serve() -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    if hasattr(os, "nice"):
        os.nice(10)
    serving = pickle.load(sys.stdin.buffer)
    rows = [row for batch in iter(lambda: pickle.load(sys.stdin.buffer), None) for row in batch]
    start_thread("parent-watch", _exit_after, lambda: os.read(0, 1))
    start_thread("turn-watch", _exit_after, lambda: time.sleep(TURN_SECONDS))
    status = 0
    try:
        answer.write(_train(rows, serving) or b"")
    except Exception as error:
        answer.write(f"{type(error).__name__}: {error}".encode(errors="replace"))
        status = 1
    answer.flush()
    os._exit(status)


def _exit_after(wait: Callable[[], object]) -> None:
    wait()
    os._exit(3)


if __name__ == "__main__":
    _serve()
