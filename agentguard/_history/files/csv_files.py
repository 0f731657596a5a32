"""Read history from CSV, a column at a time, so that a million rows take seconds."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from agentguard._history.files import cells
from agentguard._history.rows import Columns, Features, HistoryRow

LONGEST_LINE = 1 << 20

LAYOUT: dict[str, tuple[str, Callable[[str], Any]]] = {
    "started_at": ("started_at", cells.moment),
    "task": ("task", cells.text),
    "tenant": ("tenant", cells.text),
    "size": ("size", cells.size),
    "duration_s": ("duration", cells.seconds),
    "outcome": ("outcome", cells.outcome),
    "requested_s": ("limit", cells.amount),
    "cause": ("cause", cells.text),
    "action": ("action", cells.text),
    "stage": ("stage", cells.text),
    "attempt": ("attempt", cells.whole),
    "run_id": ("run_id", cells.text),
    "priority": ("priority", cells.whole),
    "load": ("load", cells.amount),
    "p50_s": ("p50", cells.amount),
    "p95_s": ("p95", cells.amount),
    "source": ("source", cells.text),
    "pool": ("pool", cells.text),
    "waited_s": ("waited", cells.seconds),
    "hedged": ("hedged", cells.flag),
}
"""For each CSV column: the field it fills, and how a cell is read."""

_REQUIRED = ("started_at", "task", "duration_s")
_CHUNK = 512  # few enough records to stay in the processor's cache
_CHUNKS_IN_BATCH = 32
_TITLE_LINES = 20
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_DECIMAL_POINT = re.compile(rf"(?!{_THOUSANDS_POINT.pattern}$)\d*\.\d+")
_SPREADSHEET_DAYS = (36_526, 55_000)  # the years 2000 to 2050


def read_csv(first: str, number: int, text: IO[str]) -> Iterator[Columns]:
    """Read a file whose line ``number``, ``first``, has already been taken from ``text``."""
    lines = chain([first], iter(partial(text.readline, LONGEST_LINE), ""))
    header_line, delimiter, names = _find_header(lines, number)
    chunks = _records(lines, header_line, delimiter, len(names))
    checked = False
    while True:
        batch: dict[str, list[Any]] = {name: [] for name in names if name}
        for records, numbers in islice(chunks, _CHUNKS_IN_BATCH):
            table = dict(zip(names, zip(*records, strict=True), strict=True))
            _parse(table, numbers, batch, decimal_comma=delimiter == ";")
            if not checked and all(_SPREADSHEET_DAYS[0] <= at < _SPREADSHEET_DAYS[1] for at in batch["started_at"]):
                raise ValueError(
                    f"line {numbers[0]}: started_at is {table['started_at'][0]!r}, which looks like a spreadsheet's "
                    "day number: format the column as ISO 8601 (2026-02-04T15:30:00Z)"
                )
            checked = True
        if not batch["task"]:
            return
        yield _as_fields(batch)


def _column_name(heading: str) -> str:
    heading = heading.strip()
    if heading.startswith(cells.FEATURE_PREFIX):
        return heading
    name = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading)).strip("_").lower()
    return name if name in LAYOUT or name.startswith(cells.FEATURE_PREFIX) else ""


def _find_header(lines: Iterator[str], start: int) -> tuple[int, str, list[str]]:
    """Find the line with the required columns, below any title, and the delimiter that separates them."""
    closest = start, list(_REQUIRED)
    for number, line in enumerate(islice(lines, _TITLE_LINES), start):
        for delimiter in ",;\t|":
            try:
                headings = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [_column_name(heading) for heading in headings]
            missing = [name for name in _REQUIRED if name not in names]
            if not missing:
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise ValueError(f"line {number}: the column {twice[0]} appears twice")
                return number, delimiter, names
            if len(missing) < len(closest[1]):
                closest = number, missing
    raise ValueError(
        f"line {closest[0]}: the header lacks {', '.join(closest[1])}; "
        f"expected CSV with the columns {', '.join(_REQUIRED)}, Jaeger JSON or OTLP JSON"
    )


def _records(
    lines: Iterator[str], header_line: int, delimiter: str, width: int
) -> Iterator[tuple[list[list[str]], list[int]]]:
    """Yield chunks of records, with the line on which each starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records: list[list[str]] = []
    numbers: list[int] = []
    number = header_line + 1
    problem = None
    try:
        for record in reader:
            if any(record):
                if len(record) != width:
                    if len(record) < width or any(record[width:]):
                        problem = f"it has {len(record)} cells where the header has {width}"
                        break
                    del record[width:]
                records.append(record)
                numbers.append(number)
                if len(records) == _CHUNK:
                    yield records, numbers
                    records, numbers = [], []
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        problem = f"{error}; check its quotes"
    if records:
        yield records, numbers
    if problem:
        raise ValueError(f"line {number}: {problem}")


def _parse(
    table: Mapping[str, Sequence[str]], numbers: list[int], batch: dict[str, list[Any]], *, decimal_comma: bool
) -> None:
    """Add a chunk's values to the batch, reading each distinct cell once."""
    problems = []
    for name, column in batch.items():
        spelled = table[name]
        field, read = LAYOUT.get(name, ("features", cells.feature))
        if decimal_comma and read is not cells.text:
            read = partial(_with_decimal_comma, read, any(map(_DECIMAL_POINT.fullmatch, spelled)))
        values = dict.fromkeys(spelled, HistoryRow._field_defaults.get(field))
        try:
            for cell in values:
                if content := cell.strip():
                    values[cell] = read(cell if cell[0] == "'" else content)
                elif name in _REQUIRED:
                    raise ValueError("it is required")
        except ValueError as error:
            shown = repr(cell[:60]) if cell.strip() else "empty"
            problems.append((numbers[spelled.index(cell)], f"{name} is {shown}: {error}"))
        column += map(values.__getitem__, spelled)
    if problems:
        raise ValueError("line {}: {}".format(*min(problems)))


def _as_fields(batch: dict[str, list[Any]]) -> Columns:
    columns = {field: [default] * len(batch["task"]) for field, default in HistoryRow._field_defaults.items()}
    columns |= {LAYOUT[name][0]: values for name, values in batch.items() if name in LAYOUT}
    if features := {cells.feature_name(name): values for name, values in batch.items() if name not in LAYOUT}:
        columns["features"] = _feature_maps(features)
    return columns


def _with_decimal_comma(read: Callable[[str], Any], points_are_decimal: bool, cell: str) -> Any:
    """Spreadsheets separate cells with semicolons where the comma is the decimal mark."""
    if not points_are_decimal and _THOUSANDS_POINT.fullmatch(cell):
        raise ValueError(
            f"among semicolons the point may separate thousands; write {cell.replace('.', '')} or "
            f"{cell.replace('.', ',')}, or separate cells with commas"
        )
    return read(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)


def _feature_maps(features: dict[str, list[Any]]) -> list[Features | None]:
    names = sorted(features)
    rows = list(zip(*(features[name] for name in names), strict=True))
    maps = {
        row: {name: value for name, value in zip(names, row, strict=True) if value is not None} or None
        for row in set(rows)
    }
    return list(map(maps.__getitem__, rows))
