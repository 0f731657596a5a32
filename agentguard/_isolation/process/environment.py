"""The environment and folders of a child process. Light enough for a worker to import as it starts."""

import errno
import itertools
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from typing import Any

from agentguard._budgets.environment import DEADLINE

Variables = dict[Any, Any]
"""Environment variables as ``native`` strings: bytes, except on Windows."""

home = ""
"""In a worker, its own folder, which holds its scratch folders."""


def lasting_folder() -> str:
    """A place for temporary files that outlast an isolated call."""
    return home or tempfile.gettempdir()


class Scratch:
    """Gives each call in a worker an empty folder, under a name that is gone when the call ends."""

    def __init__(self) -> None:
        self._paths = (os.path.join(home, f"scratch-{number}") for number in itertools.count())
        self._path = next(self._paths)
        self._exists = False

    def open(self) -> str:
        if not self._exists:
            os.mkdir(self._path)
        return self._path

    def close(self) -> None:
        used, self._path, self._exists = self._path, next(self._paths), False
        with suppress(OSError):
            # An unused one is passed on, since removing a folder takes a millisecond on some disks.
            if not os.listdir(used):
                os.rename(used, self._path)
                self._exists = True
                return
        remove_folder(used)


def remove_folder(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        # What is left lies in read-only folders.
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                with suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


if sys.platform == "win32":
    native = os.fsdecode

    def environment() -> Variables:
        return dict(os.environ)

else:
    import posix

    native = os.fsencode

    def environment() -> Variables:
        """A copy of ``os.environ`` with ``native`` strings: this takes a hundredth of the time of decoding it."""
        return posix.environ.copy()


def without_deadline(variables: Variables) -> Variables:
    variables.pop(native(DEADLINE), None)
    return variables


def find_program(name: str, cwd: "str | os.PathLike[str] | None", variables: Variables) -> str:
    """Where a child with this folder and environment would find ``name``. Raises as ``subprocess`` would."""
    folder = os.path.abspath(cwd or ".")
    places = [""] if os.sep in name else os.get_exec_path(variables)
    paths = [path for place in places if os.path.isfile(path := os.path.join(folder, place, name))]
    for path in paths:
        if os.access(path, os.X_OK):
            return path
    code = errno.EACCES if paths else errno.ENOENT
    raise OSError(code, os.strerror(code), name)
