"""Who holds a run, so that one whose process has died can be taken at once instead of when its lease runs out."""

import functools
import os
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agentguard._base.errors import RunLocked
from agentguard._stores.protocol import Lease, RunEntry, Store


@functools.cache
def _machine() -> str:
    """Names the space in which process ids mean something. Containers can share a host name and not their ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{socket.gethostname()}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def this_process() -> str:
    return f"process {os.getpid()} on {_machine()}"


def has_died(owner: str) -> bool:
    pid, _, machine = owner.removeprefix("process ").partition(" on ")
    if machine != _machine() or not pid.isdigit():
        return False
    import psutil

    try:
        # A reused id looks alive, and only means waiting for the lease.
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


def acquire(store: Store, run_id: str, seconds: float) -> Lease:
    me = this_process()
    try:
        return store.acquire(run_id, me, seconds)
    except RunLocked as locked:
        if not has_died(locked.owner):
            raise
        return store.acquire(run_id, me, seconds, replacing=locked.owner)


def as_it_stands(entry: RunEntry) -> RunEntry:
    """The entry without an owner who is known to have died."""
    return replace(entry, owner=None) if entry.owner is not None and has_died(entry.owner) else entry
