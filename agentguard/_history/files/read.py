"""The one reader of history files, which tells their format by their content."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from agentguard._history.files.junit import read_junit
from agentguard._history.files.source import BATCH, HistoryFile, Repeats, Source, opened
from agentguard._history.files.tables import TableFile
from agentguard._history.files.traces import read_traces
from agentguard._history.rows import Columns, HistoryRow, as_columns, as_rows

AnyFile = str | os.PathLike[str] | HistoryFile


class Batch(NamedTuple):
    columns: Columns
    traced: bool


def read_rows(path: AnyFile) -> Iterator[HistoryRow]:
    """Yield each run in a file once, in the file's order.

    Args:
        path: A file in any format that ``agentguard history import`` takes, or a ``HistoryFile`` with options.

    Raises:
        ValueError: The file is bad or ambiguous. The message names the line, and any option that would settle it.
    """
    return chain.from_iterable(as_rows(batch.columns) for batch in read_batches(path))


def read_batches(path: AnyFile) -> Iterator[Batch]:
    """Yield the same rows some thousands at a time."""
    file = path if isinstance(path, HistoryFile) else HistoryFile(path)
    file.notes.clear()
    try:
        with opened(file) as source:
            yield from _read(source)
        return
    except UnicodeError as error:
        problem = f"it is not {getattr(error, 'encoding', file.encoding)} text throughout; name its --encoding"
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        problem = f"the gzip data is damaged or cut short ({error})"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"{os.fspath(file.path)}: {problem}")


def _read(source: Source) -> Iterator[Batch]:
    try:
        with source.text() as text:
            head = text.read(4096).lstrip("\ufeff \t\r\n")
    except LookupError:
        raise ValueError(f"{source.file.encoding!r} is not an encoding such as utf-8 or cp1250") from None
    if not head:
        raise ValueError("the file is empty")
    if "\0" in head[:4]:
        raise ValueError("it is not text, or it is UTF-16 with no byte-order mark; give --encoding utf-16-le")
    repeats = Repeats()
    traced = bool(re.match(r'\{\s*["}]|\[\s*[][{]', head))
    if traced or re.match(r"<[?!]|<\S*test", head):
        if source.file.columns:
            source.file.notes.append("it is not a table, so --column does not apply")
        rows = (read_traces if traced else read_junit)(source, repeats)
        while batch := list(islice(rows, BATCH)):
            yield Batch(as_columns(batch), traced)
    elif re.match(r"```|//.*\s*[\[{]", head):
        raise ValueError("line 1: it is a comment or a code fence, which is no part of the data; remove it")
    else:
        yield from (Batch(columns, False) for columns in TableFile(source, repeats).batches())
    source.left_out(repeats.count, "of its runs, which repeat earlier ones")
