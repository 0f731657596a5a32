"""A container for one command, made by bubblewrap."""

import errno
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._isolation.process.environment import Variables, native
from agentguard._isolation.process.pipes import Ends
from agentguard._isolation.process.spawning import Process
from agentguard._isolation.process.usage import SCRATCH, Namespace
from agentguard._runtime.process import start_thread

StrPath = str | os.PathLike[str]

_HIDDEN = ("/tmp", "/run", "/dev/shm")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH", "NODE_PATH")
_FASTEST_GROWTH = 4e9
"""Bytes a second. The nearer a command is to its memory limit, the sooner it is measured again."""
_SOONEST, _LATEST = 0.005, 0.05
_UNMEASURED_SECONDS = 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Sandbox:
    """What a command that is given to ``run_process`` may use and change. Needs Linux and bubblewrap.

    The command can write only to ``writable`` and to a private ``/tmp``, which is gone when it ends. A command that
    passes ``memory`` or ``cpu_seconds`` is killed: its ``returncode`` is -9, and the end of its stderr says why.

    Args:
        memory: The most bytes that its processes may hold in memory and in temporary files, all together.
        cpu_seconds: The most CPU time that its processes may use, all together.
        network: Whether it can reach the network, this machine's loopback included.
        writable: Files and folders that it may change. They must exist. Relative paths start from the command's
            working folder.
    """

    memory: int | None = None
    cpu_seconds: Seconds | None = None
    network: bool = False
    writable: Sequence[StrPath] = ()

    def __post_init__(self) -> None:
        memory: object = self.memory
        if isinstance(memory, float) and memory.is_integer():  # Such as 2e9.
            object.__setattr__(self, "memory", int(memory))
        if self.memory is not None:
            checks.count("memory", self.memory)
        if self.cpu_seconds is not None:
            checks.positive_seconds("cpu_seconds", self.cpu_seconds)
        checks.flag("network", self.network)
        paths: object = self.writable
        if not isinstance(paths, list | tuple | set) or not all(isinstance(each, str | os.PathLike) for each in paths):
            raise TypeError(f"writable must be a list of paths, not {paths!r}")
        if "" in paths:
            raise ValueError("writable must not hold an empty path")
        object.__setattr__(self, "writable", tuple(paths))


def find_bubblewrap() -> str:
    if (path := shutil.which("bwrap")) is None:
        raise FileNotFoundError(
            errno.ENOENT, "a sandbox needs Linux and bubblewrap (apt install bubblewrap), and PATH has no", "bwrap"
        )
    return path


class Container:
    """One command's sandbox, from its command line to its exit code."""

    def __init__(self, limits: Sandbox, ends: Ends, sink: Callable[[bytes, bool], object]) -> None:
        self._limits, self._sink = limits, sink
        self._status, self._their_status = ends.open(we_write=False)
        self._reports = b""
        self._reading = threading.Lock()
        self._stop = threading.Event()
        self._last_error = b""
        self._killed_for = ""

    def wrap(self, program: str, command: list[str], cwd: StrPath | None, variables: Variables) -> list[str]:
        limits, folder = self._limits, os.path.realpath(cwd or ".")
        writable = [os.path.realpath(os.path.join(folder, path), strict=True) for path in limits.writable]
        readable = {folder, *_needed_by(program, command, folder, variables)}
        if limits.network:
            readable.add(os.path.realpath("/etc/resolv.conf"))  # Often a link into /run.
        readable = {path for path in readable if _inside(path, _HIDDEN) and not _inside(path, writable)}

        words = [find_bubblewrap(), "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
        words += ["--json-status-fd", str(self._their_status), *["--share-net"] * limits.network]
        words += ["--bind" if "/" in writable else "--ro-bind", "/", "/"]
        words += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run"]
        for path in SCRATCH:
            words += [*(["--size", str(limits.memory)] if limits.memory else []), "--tmpfs", path]
        # A folder comes before what it holds, or it would cover it.
        for path in sorted({*readable, *writable} - {"/"}):
            if path in writable:
                words += ["--bind", path, path]
            elif not _inside(os.path.dirname(path), readable):
                words += ["--ro-bind", path, path]
        temporary = next((path for path in SCRATCH if path not in readable and path not in writable), "/tmp")
        words += ["--remount-ro", "/dev", *(["--remount-ro", "/run"] if "/run" not in writable else [])]
        for name in ("TMPDIR", "TMP", "TEMP"):
            words += ["--setenv", name, temporary]
        return [*words, "--chdir", folder, "--", *command]

    def receive(self, data: bytes, is_error: bool) -> None:
        if is_error:
            self._last_error = (self._last_error + data)[-1000:]
        self._sink(data, is_error)

    def _reported(self, name: str) -> int | None:
        """A figure from the lines of JSON in which bubblewrap tells how it is getting on."""
        with self._reading:
            if not self._stop.is_set():  # After that the descriptor may be closed.
                with suppress(BlockingIOError):
                    self._reports += os.read(self._status, 1 << 16)
            reports = map(json.loads, self._reports.split(b"\n")[:-1])
            return next((int(report[name]) for report in reports if name in report), None)

    def hold_to_limits(self, process: Process) -> None:
        """Kill ``process``, which is bubblewrap and takes the container with it, once that uses too much."""

        def watch() -> None:
            self._killed_for = self._wait_for_excess()
            if self._killed_for and process.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)

        if self._limits.memory is not None or self._limits.cpu_seconds is not None:
            start_thread("sandbox", watch)

    def _wait_for_excess(self) -> str:
        memory = self._limits.memory or inf
        cpu = inf if self._limits.cpu_seconds is None else checks.seconds("cpu_seconds", self._limits.cpu_seconds)
        pause, measured = _SOONEST, time.monotonic()
        while not self._stop.wait(pause):
            try:
                first = self._reported("child-pid")
                seconds, size = (0.0, 0) if first is None else Namespace(first).usage(exact_above=memory)
            except (FileNotFoundError, ProcessLookupError):  # It is being set up, or is ending.
                continue
            except OSError as error:
                if time.monotonic() - measured > _UNMEASURED_SECONDS:
                    return f"its use of memory and CPU cannot be measured ({error.strerror})"
                continue
            if size > memory:
                return f"it passed its memory limit of {memory:,} bytes"
            if seconds > cpu:
                return f"it passed its CPU limit of {cpu:g} s"
            pause, measured = max(_SOONEST, min(_LATEST, (memory - size) / _FASTEST_GROWTH)), time.monotonic()
        return ""

    def outcome(self, code: int) -> int:
        if self._killed_for and code == -signal.SIGKILL:
            self._sink(f"\nagentguard: the sandbox killed the command: {self._killed_for}\n".encode(), True)
        elif code > 0 and self._reported("exit-code") is None:
            raise OSError(f"the sandbox could not start the command: {os.fsdecode(self._last_error).strip()}")
        return code

    def close(self) -> None:
        with self._reading:
            self._stop.set()


def _inside(path: str, folders: Sequence[str] | set[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def _needed_by(program: str, command: list[str], folder: str, variables: Variables) -> Iterator[str]:
    """What must stay readable even where it lies in a hidden folder."""
    paths = [each for name in _SEARCH_PATHS for each in os.fsdecode(variables.get(native(name), "")).split(os.pathsep)]
    words = {part.strip("\"';").rpartition("=")[2] for word in command[1:] for part in (word, *word.split())}
    named = [path for word in words if _inside(os.path.realpath(path := os.path.join(folder, word)), ["/tmp"])]
    programs = [program, *(path for path in named if os.path.isfile(path) and os.access(path, os.X_OK))]
    programs += [interpreter for path in programs for interpreter in _interpreter_of(path)]
    for path in (*programs, *map(os.path.realpath, programs)):
        paths += [path, os.path.dirname(path)]
    # An installation keeps its libraries beside its programs.
    paths += [os.path.dirname(path.rstrip("/")) for path in paths if Path(path).name in ("bin", "sbin")]
    if sys.prefix in paths:
        paths += [sys.base_prefix, *sys.path]  # Editable installs are elsewhere.
    for path in filter(os.path.isabs, [*paths, *named]):
        for form in {os.path.normpath(path), os.path.realpath(path)}.difference(_HIDDEN):
            if os.path.isdir(form) or os.path.isfile(form):
                yield form


def _interpreter_of(program: str) -> list[str]:
    with suppress(OSError), open(program, "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline(256)).split()[:1]
    return []
