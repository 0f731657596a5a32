"""A file's text, which can be read more than once, and the options for reading it."""

import gzip
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike, path
from typing import IO, Literal

LARGEST_DOCUMENT = 256 << 20
"""The most characters in a JSON or XML document."""
BATCH = 16_384

_BLOCK = 1 << 20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "gb18030", "cp932", "cp949", "big5")
_CONTROLS, _ASCII = bytes(range(32)), bytes(range(128))


@dataclass(frozen=True, slots=True)
class HistoryFile:
    """A file of runs, with whatever must be said for it to be read right.

    Args:
        path: The file, plain or gzipped.
        columns: For a column of history, its heading in the file, such as ``{"duration_ms": "Latency"}``. An empty
            heading leaves the column out.
        date_order: The order of day, month and year in dates such as ``01/02/2026``.
        timezone: The zone of times that have no offset, such as ``"Europe/Berlin"``. By default UTC.
        decimal: The decimal mark in numbers such as ``1.234``.
        encoding: The text's encoding, such as ``"cp1250"``.

    Attributes:
        notes: After the file has been read, sentences on what was left out or assumed.
    """

    path: str | PathLike[str]
    columns: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    date_order: Literal["dmy", "mdy", "ymd"] | None = field(default=None, kw_only=True)
    timezone: str | None = field(default=None, kw_only=True)
    decimal: Literal[".", ","] | None = field(default=None, kw_only=True)
    encoding: str | None = field(default=None, kw_only=True)
    notes: list[str] = field(default_factory=list, init=False)


class Source:
    """Whether 01/02 is in January may show only at the end of a file, so readers can open it again to look ahead."""

    def __init__(self, file: HistoryFile, location: str | PathLike[str]) -> None:
        self.file, self.location = file, location
        self._encoding = file.encoding or self._detect_encoding()

    def text(self) -> IO[str]:
        return io.TextIOWrapper(self._bytes(), encoding=self._encoding, newline="")

    def left_out(self, amount: int, why: str) -> None:
        if amount:
            self.file.notes.append(f"left out {amount:,} {why}")

    def _bytes(self) -> IO[bytes] | gzip.GzipFile:
        with open(self.location, "rb") as raw:
            magic = raw.read(4)
        if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise ValueError("it is a workbook or a zip archive; save the sheet as CSV, or unpack the archive")
        return gzip.open(self.location) if magic.startswith(b"\x1f\x8b") else open(self.location, "rb")

    def _detect_encoding(self) -> str:
        with self._bytes() as data:
            blocks = islice(iter(lambda: data.read(_BLOCK) + data.readline(_BLOCK), b""), 256)
            block = next((block for block in blocks if not block.isascii()), None)
        if block is None:
            return "utf-8"
        import chardet

        # Repeats would drown the few words that tell encodings apart.
        lines: dict[bytes, bytes] = {}
        for line in block.splitlines():
            lines.setdefault(line.translate(None, _ASCII), line)
        sample = b"\n".join(line.translate(None, _CONTROLS) for line in lines.values())
        # Offered Cyrillic, chardet takes a French "à" for it; Cyrillic words are whole runs of such bytes.
        cyrillic = ["cp1251"] if re.search(rb"[\xa8-\xff]{4}", sample) else []
        found = chardet.detect(sample, include_encodings=[*_ENCODINGS, *cyrillic])
        encoding = str(found["encoding"])
        if not encoding.lower().startswith("utf"):
            if encoding != "Windows-1252" and found["confidence"] < 0.1:
                raise ValueError(
                    f"it is not UTF-8, and its encoding is unclear; give --encoding cp1252, {encoding} or another"
                )
            self.file.notes.append(f"read as {encoding}; if names look wrong, give --encoding")
        return encoding


@contextmanager
def opened(file: HistoryFile) -> Iterator[Source]:
    if path.isfile(file.path):
        yield Source(file, file.path)
        return
    with open(file.path, "rb") as pipe, tempfile.TemporaryDirectory() as folder:
        with open(path.join(folder, "copy"), "wb") as copy:
            shutil.copyfileobj(pipe, copy)
        yield Source(file, copy.name)


class Repeats:
    """Tells the first sight of a run from the later ones."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self.count = 0

    def are_all_first(self, identities: Iterable[tuple[object, ...]]) -> bool:
        """The quick way for many. If any is a repeat, none counts as seen."""
        keys = list(map(hash, identities))
        if len(distinct := set(keys)) < len(keys) or not self._seen.isdisjoint(distinct):
            return False
        self._seen |= distinct
        return True

    def is_first(self, identity: tuple[object, ...]) -> bool:
        if (key := hash(identity)) in self._seen:
            self.count += 1
            return False
        self._seen.add(key)
        return True
