"""Measures a container from outside, through its own /proc, which lists its processes and no others."""

import mmap
import os
from contextlib import suppress

SCRATCH = ("/tmp", "/dev/shm")
"""A container's private folders, which are held in memory."""


class Namespace:
    def __init__(self, first_process: int) -> None:
        self._root = f"/proc/{first_process}/root"

    def usage(self, *, exact_above: float) -> tuple[float, int]:
        """CPU seconds so far, and bytes held now. Up to ``exact_above``, a page counts for each process that has it."""
        proc = f"{self._root}/proc"
        if os.stat(proc).st_dev == os.stat("/proc").st_dev:
            return 0.0, 0  # It has yet to leave our root.
        ticks = pages = 0
        # Parents first: a child that is collected meanwhile is then missed once, not counted twice.
        processes = sorted(int(name) for name in os.listdir(proc) if name.isdigit())
        for pid in processes:
            with suppress(FileNotFoundError, ProcessLookupError, IndexError), open(f"{proc}/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15]))
                pages += int(fields[21])
        files = self._temporary_files()
        size = pages * mmap.PAGESIZE + files
        if size > exact_above:
            with suppress(PermissionError):
                shares = [_share(f"{proc}/{pid}/smaps_rollup") for pid in processes]
                mapped = sum(shared for _, shared in shares)
                # Shared memory is mostly those same files, mapped.
                size = sum(total for total, _ in shares) - mapped + max(mapped, files)
        return ticks / os.sysconf("SC_CLK_TCK"), size

    def _temporary_files(self) -> int:
        private = [self._root + path for path in SCRATCH if os.stat(self._root + path).st_dev != os.stat(path).st_dev]
        return sum((each.f_blocks - each.f_bfree) * each.f_frsize for each in map(os.statvfs, private))


def _share(path: str) -> tuple[int, int]:
    """A process's share of resident memory, and how much of that is shared memory."""
    sizes = {}
    with suppress(FileNotFoundError, ProcessLookupError), open(path, "rb") as file:
        sizes = {name: int(size) << 10 for name, size, *_ in map(bytes.split, file) if name.startswith(b"Pss")}
    return sizes.get(b"Pss:", 0), sizes.get(b"Pss_Shmem:", 0)
