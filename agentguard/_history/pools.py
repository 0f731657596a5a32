"""How full pools are now. A row of history is written only when a call has ended, so it cannot say who still waits."""

import hashlib
import json
import os
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from agentguard._stores.protocol import Store
from agentguard._telemetry.metrics import GaugedPool

_PREFIX = "pools/1/"
_REPEAT = 10
"""A busy pool says so at least this often, in seconds. After three such silences its process is taken to be gone."""


class WatchedPool(GaugedPool, Protocol):
    @property
    def shared(self) -> bool: ...


@dataclass(frozen=True, slots=True)
class PoolState:
    """The pools of one name, over all processes.

    Attributes:
        name: The pool's name.
        slots: Its size: in all processes together if ``shared``, else in each.
        shared: Whether processes share its slots through a store.
        busy: How many pools of this name, such as one in each process, have work now.
        in_use: The slots that are taken now.
        waiting: The calls that wait for a slot now.
    """

    name: str
    slots: int
    shared: bool
    busy: int
    in_use: int
    waiting: int


class PoolReporter:
    """Keeps one small blob for each pool of this process. Its key holds the time, so that old ones need no reading."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.pools: weakref.WeakValueDictionary[int, WatchedPool] = weakref.WeakValueDictionary()
        self._told: dict[int, tuple[str, tuple[str, int, bool, int, int], float]] = {}

    def report(self) -> bool:
        """Store what has changed, and say whether any pool has work."""
        states = {key: (*state[:3], 0, 0) for key, (_, state, _) in self._told.items()}  # for those that have gone
        for reference in self.pools.valuerefs():
            if pool := reference():
                states[id(pool)] = pool.name, pool.slots, pool.shared, pool.in_use, pool.waiting
        now = time.time()
        for key, state in states.items():
            old, told, at = self._told.get(key, ("", None, 0))
            if state != told or (any(state[3:]) and now - at > _REPEAT):
                folder = f"{_PREFIX}{hashlib.blake2b(ascii(state[0]).encode(), digest_size=8).hexdigest()}/"
                stale = [old] if old else [each for each in self._store.blob_keys(folder) if _age(each) > 3 * _REPEAT]
                self._store.put_blob(new := f"{folder}{now:017.6f}-{os.urandom(4).hex()}", json.dumps(state).encode())
                self._told[key] = new, state, now
                self._store.delete_blobs(stale)
            if key not in self.pools:
                del self._told[key]
        return any(any(state[3:]) for state in states.values())


def _age(key: str) -> float:
    return time.time() - float(key.rpartition("/")[2].partition("-")[0])


def pool_states(store: Store) -> list[PoolState]:
    """Return how full each pool is, as of about a second ago. Blocks.

    Args:
        store: The store that the pools' steps record their history in.
    """
    folders = defaultdict(list)
    for key in store.blob_keys(_PREFIX):
        folders[key.rpartition("/")[0]].append(key)
    states = []
    for folder, keys in folders.items():
        for _ in range(3):  # a blob that is replaced between the listing and the reading is listed again
            fresh = [key for key in keys if _age(key) < 3 * _REPEAT]
            blobs = [store.get_blob(key) for key in fresh or keys[-1:]]
            if all(blobs):
                break
            keys = store.blob_keys(folder + "/")
        if reports := [json.loads(blob) for blob in blobs if blob]:
            busy = [report[3:] for report in reports if fresh and any(report[3:])]
            name, slots, shared = reports[-1][:3]
            states.append(PoolState(name, slots, shared, len(busy), sum(b[0] for b in busy), sum(b[1] for b in busy)))
    return states
