"""How much of the CPU and memory that this process may have is in use: the host's, or a container's if that is more."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path
from statistics import fmean

import psutil

_UNREADABLE = (OSError, ValueError, KeyError, ZeroDivisionError)


class Machine:
    """Use it from one thread: psutil measures CPU between the calls of each."""

    def __init__(self) -> None:
        self._groups = ControlGroups()
        self.read()

    def read(self) -> dict[str, float]:
        cores = psutil.cpu_percent(percpu=True)
        process = psutil.Process()
        allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else ()
        cpu = fmean([cores[core] for core in allowed if core < len(cores)] or cores) / 100
        memory = psutil.virtual_memory().percent / 100
        return {"cpu": max(cpu, self._groups.cpu()), "memory": max(memory, self._groups.memory())}


class ControlGroups:
    """The use of the tightest limit among this process's cgroups and their ancestors; 0 where there is none."""

    def __init__(
        self,
        root: Path = Path("/sys/fs/cgroup"),
        membership: Path = Path("/proc/self/cgroup"),
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._root, self._now = root, now
        self._paths: dict[str, Path] = {}
        with suppress(*_UNREADABLE):
            for line in membership.read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                self._paths.update(dict.fromkeys(controllers.split(","), Path(path.lstrip("/"))))
        self._last: dict[Path, tuple[float, float]] = {}

    def _lineage(self, controller: str) -> Iterator[Path]:
        """Version 2 has the controller "". A container may see only the end of its path, mounted as the root."""
        if (path := self._paths.get(controller)) is not None:
            yield from (group for group in (path, *path.parents) if (self._root / controller / group).is_dir())

    def _quotas(self) -> Iterator[tuple[float, Path, Callable[[], float]]]:
        """For each group with a quota: its cores, its folder, and how to read the CPU seconds that it has used."""
        for group in self._lineage(""):
            folder = self._root / group
            with suppress(*_UNREADABLE):
                quota, period = map(float, (folder / "cpu.max").read_text().split())
                yield quota / period, folder, lambda: _stat(folder / "cpu.stat", "usage_usec") / 1e6  # noqa: B023
        for group in self._lineage("cpu"):
            folder, usage = self._root / "cpu" / group, self._root / "cpuacct" / group / "cpuacct.usage"
            with suppress(*_UNREADABLE):
                if (quota := _number(folder / "cpu.cfs_quota_us")) > 0:
                    yield quota / _number(folder / "cpu.cfs_period_us"), folder, lambda: _number(usage) / 1e9  # noqa: B023

    def cpu_quota(self) -> float:
        """The cores that this process may keep busy. Infinite with no quota."""
        return min((cores for cores, _, _ in self._quotas()), default=inf)

    def cpu(self) -> float:
        shares = [0.0]
        for cores, folder, used in self._quotas():
            with suppress(*_UNREADABLE):
                shares.append(self._cores(folder, used()) / cores)
        return max(shares)

    def _cores(self, folder: Path, used: float) -> float:
        now = self._now()
        then, used_then = self._last.get(folder, (now, used))
        self._last[folder] = now, used
        return (used - used_then) / (now - then) if now > then else 0.0

    def memory(self) -> float:
        shares = [0.0]
        for controller, limit, usage, cache in (
            ("", "memory.max", "memory.current", "inactive_file"),
            ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            for group in self._lineage(controller):
                folder = self._root / controller / group
                with suppress(*_UNREADABLE):
                    most = _number(folder / limit)
                    # Idle file cache is given up on demand, so it is no pressure.
                    shares.append((_number(folder / usage) - _stat(folder / "memory.stat", cache)) / most)
        return max(shares)


def _number(file: Path) -> float:
    """Raises ``ValueError`` for "max", which is no limit."""
    return float(file.read_text())


def _stat(file: Path, name: str) -> float:
    return float(dict(line.split() for line in file.read_text().splitlines())[name])
