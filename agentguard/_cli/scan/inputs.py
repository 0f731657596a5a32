"""Digests of what a command reads, so that a saved result is used only while that is the same."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agentguard._cli.scan.items import Template
from agentguard._stores.protocol import DEFAULT_FOLDER

QUICK_BYTES = 1 << 18
"""Up to this size, reading a file takes less time than handing it to a thread."""

_SCRIPTS = (".py", ".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".php", ".lua", ".R", ".awk", ".jar")


class OwnFiles:
    """Tells the files of our stores, which change as a scan runs, from the user's."""

    def __init__(self, database: str | None) -> None:
        self._database = None if database is None else os.path.realpath(database)
        self._name = DEFAULT_FOLDER if self._database is None else os.path.basename(self._database)

    def __contains__(self, path: str) -> bool:
        if (DEFAULT_FOLDER not in path and self._name not in path) or not os.path.exists(os.path.dirname(path) or "."):
            return False
        if DEFAULT_FOLDER in os.path.relpath(path).split(os.sep):
            return True
        real = os.path.realpath(path)
        if self._database is None or not real.startswith(self._database):
            return False
        return real.removeprefix(self._database).split(os.sep)[0] in ("", "-wal", "-shm", "-journal", "-output")


def status_of(path: str) -> os.stat_result | None:
    """None unless it names a file or a folder. A pipe or a device is never opened, which could use it up."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode) else None


def is_quick(statuses: Iterable[os.stat_result | None]) -> bool:
    sizes = (each.st_size if stat.S_ISREG(each.st_mode) else QUICK_BYTES for each in statuses if each is not None)
    return sum(sizes) < QUICK_BYTES


def digest_of(paths: Iterable[str], own: OwnFiles, check: Callable[[], object] = lambda: None) -> bytes:
    """Stands for what the files hold, and for the names and contents in the folders. ``check`` may raise to stop."""
    digest = hashlib.sha256()
    for root in paths:
        for path in _walk(root, own):
            check()
            digest.update(b"%b\0%b\0" % (os.fsencode(path.removeprefix(root)), _content(path, is_root=path == root)))
    return digest.digest()[:16]


def changed_since(moment: float, paths: Iterable[str], own: OwnFiles) -> bool:
    statuses = (status_of(path) for root in paths for path in _walk(root, own))
    return any(status is not None and status.st_mtime > moment for status in statuses)


def _walk(root: str, own: OwnFiles) -> Iterator[str]:
    """``root`` and all that it holds, in a fixed order. Links to folders inside it are not followed."""
    yield root
    folders = [root] if os.path.isdir(root) else []
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.path not in own:
                    yield entry.path
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def _content(path: str, *, is_root: bool) -> bytes:
    link = b"" if is_root or not os.path.islink(path) else os.fsencode(os.readlink(path))
    status = status_of(path)
    if status is None or stat.S_ISDIR(status.st_mode):
        return link + (b"-" if status is None else b"folder%d" % os.access(path, os.R_OK))
    try:
        with open(path, "rb", buffering=0) as file:
            small = status.st_size < QUICK_BYTES
            content = hashlib.sha256(file.read()) if small else hashlib.file_digest(file, "sha256")
    except OSError:
        return link + b"unreadable%d %d" % (status.st_size, status.st_mtime_ns)
    return link + b"file%d" % bool(status.st_mode & stat.S_IXUSR) + content.digest()


def scanner_files(template: Template) -> list[str]:
    """The program and the scripts that its arguments name. Other files are left out, as it may write to them."""
    program, *arguments = template.words
    files = [shutil.which(program) or program] if "{}" not in program else []
    operands = [word for word in arguments if not word.startswith("-")]
    if operands and "{}" not in operands[0] and os.path.isfile(operands[0]):
        files.append(operands[0])
    for word in (part.strip("\"';").rpartition("=")[2] for argument in arguments for part in argument.split()):
        if "{}" not in word and os.path.isfile(word) and (word.endswith(_SCRIPTS) or os.access(word, os.X_OK)):
            files.append(word)
    if "-m" in arguments[:-1] and os.path.basename(program).startswith("python"):
        module = arguments[arguments.index("-m") + 1].partition(".")[0]
        files += [f"{module}.py", *(sorted(map(str, Path(module).rglob("*.py"))) if module.isidentifier() else [])]
    return list(dict.fromkeys(files))
