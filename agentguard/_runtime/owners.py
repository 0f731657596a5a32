"""Naming this process in a store, so that another can tell when it has died."""

import functools
import os
import socket
from contextlib import suppress
from pathlib import Path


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
    """Whether the process that ``this_process`` named is known to be dead. One on another machine never is."""
    pid, _, machine = owner.removeprefix("process ").partition(" on ")
    if machine != _machine() or not pid.isdigit():
        return False
    import psutil

    try:
        # A reused id looks alive, and only means waiting for its turn to run out.
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False
