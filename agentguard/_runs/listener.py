"""One thread per store listens for all the runs that this process holds there, with one listing per poll."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from agentguard._base.logs import log_once
from agentguard._runs import inbox
from agentguard._runtime.process import on_fork, start_thread
from agentguard._stores.protocol import Store

POLL = 0.25
_SWEEP_EVERY = 5.0
_STALE_BELL = 60.0
_RUNS_PER_POLL = 1000


class LiveRun(Protocol):
    """Its methods block, and are called away from the event loop."""

    def hear(self, kind: str) -> None: ...
    def is_awaiting_signal(self) -> bool: ...
    def tick(self) -> None: ...


class _Listener:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs: dict[str, LiveRun] = {}
        self._others_bells: dict[str, float] = {}
        self._polled_at = self._swept_at = time.monotonic()

    def serve(self) -> None:
        polls = 0
        while True:
            time.sleep(POLL)
            with _lock:
                if not self.runs:
                    del _listeners[self.store]
                    return
            polls += 1
            if polls > len(self.runs) // _RUNS_PER_POLL:
                polls = 0
                for run in list(self.runs.values()):
                    self._attempt(run.tick)
            self._attempt(self._poll)

    def _attempt(self, work: Callable[..., None], *args: str) -> bool:
        try:
            work(*args)
        except Exception as error:
            log_once(f"signals and cancellations in {self.store.url} could not be read; trying again", error)
            return False
        return True

    def _poll(self) -> None:
        now = time.monotonic()
        done, others = [], {}
        for key in self.store.blob_keys(inbox.BELLS):
            address, kind, _ = inbox.parts(key)
            if run := self.runs.get(address):
                if self._attempt(run.hear, kind):
                    done.append(key)
            else:
                others[key] = self._others_bells.get(key, now)
        self._others_bells = others
        # A bell that nobody answers was rung as its owner left. Our own watch times it, since clocks may differ.
        if done := done + [key for key, since in others.items() if now - since > _STALE_BELL]:
            self.store.delete_blobs(done)
        if now - self._polled_at > _STALE_BELL / 2:  # We were cut off for so long that our bells may be gone.
            self._sweep(inbox.CANCELLED, inbox.CANCEL_BELL)
        self._polled_at = now
        if now - self._swept_at > _SWEEP_EVERY:
            self._swept_at = now
            if any(run.is_awaiting_signal() for run in list(self.runs.values())):
                self._sweep(inbox.SIGNALS, inbox.SIGNAL_BELL)  # A sender may have died before it rang.

    def _sweep(self, prefix: str, kind: str) -> None:
        for address in {inbox.parts(key)[0] for key in self.store.blob_keys(prefix)}:
            if run := self.runs.get(address):
                self._attempt(run.hear, kind)


_lock = threading.Lock()
_listeners: dict[Store, _Listener] = {}


def join(store: Store, run_id: str, run: LiveRun) -> None:
    with _lock:
        listener = _listeners.get(store)
        if listener is None:
            listener = _Listener(store)
            start_thread("listener", listener.serve)
            _listeners[store] = listener
        listener.runs[inbox.address(run_id)] = run


def leave(store: Store, run_id: str, run: LiveRun) -> None:
    with _lock:
        if held_here(store, run_id) is run:
            del _listeners[store].runs[inbox.address(run_id)]


def held_here(store: Store, run_id: str) -> LiveRun | None:
    listener = _listeners.get(store)
    return None if listener is None else listener.runs.get(inbox.address(run_id))


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _listeners.clear()


on_fork(in_child=_forget)
