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

_home = ""


def make_home(folder: str) -> None:
    """In a worker: its own folder, which holds its scratch folders."""
    global _home
    _home = folder


def lasting_folder() -> str:
    """A place for temporary files that outlast an isolated call."""
    return _home or tempfile.gettempdir()


class Scratch:
    """Gives each call in a worker an empty folder, which is gone when the call ends if the call has used it."""

    def __init__(self) -> None:
        self._paths = (os.path.join(_home, f"scratch-{number}") for number in itertools.count())
        self._path = ""

    def open(self) -> str:
        if not self._path:
            os.mkdir(path := next(self._paths))
            self._path = path
        return self._path

    def close(self, answer: bytes) -> None:
        """One that is empty, and not named in the call's ``answer``, is passed on: removing it can take 1 ms."""
        try:
            if b"scratch-" not in answer and not os.listdir(self._path):
                return
        except OSError:
            pass
        remove_folder(self._path)
        self._path = ""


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
