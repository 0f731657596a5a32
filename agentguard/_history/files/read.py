"""The one reader of history files: CSV, Jaeger JSON and OTLP JSON, plain or gzipped."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import IO

from agentguard._history.files.csv_files import LONGEST_LINE, read_csv
from agentguard._history.files.traces import read_traces
from agentguard._history.rows import Columns, HistoryRow, as_rows

_GZIP_MAGIC = b"\x1f\x8b"


def read_rows(path: str | os.PathLike[str]) -> Iterator[HistoryRow]:
    """Yield a file's rows in the file's order. A bad one is a ``ValueError`` that names its line."""
    return chain.from_iterable(map(as_rows, read_batches(path)))


def read_batches(path: str | os.PathLike[str]) -> Iterator[Columns]:
    """Yield the same rows some thousands at a time, as columns."""
    with open(path, "rb") as raw:
        data: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
        text = io.TextIOWrapper(data, encoding="utf-8-sig", newline="")
        try:
            yield from _read(text)
        except UnicodeDecodeError:
            raise ValueError(f"{os.fspath(path)}: it is not UTF-8 text; save it as UTF-8") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{os.fspath(path)}: the gzip data is damaged or cut short ({error})") from None
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None


def _read(text: IO[str]) -> Iterator[Columns]:
    number = 1
    while (first := text.readline(LONGEST_LINE)).isspace():
        number += 1
    if not first:
        raise ValueError("the file is empty")
    reader = read_traces if first.lstrip().startswith(("{", "[")) else read_csv
    return reader(first, number, text)
