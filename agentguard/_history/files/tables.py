"""Read history from a table, a column at a time, so that a million rows take seconds."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, islice
from typing import IO

from agentguard._history.files import cells
from agentguard._history.files.headings import LAYOUT, REQUIRED, TIE, Origin, check_chosen, is_job_log, key, origins
from agentguard._history.files.source import BATCH, Repeats, Source
from agentguard._history.files.spelling import Dates, Numbers
from agentguard._history.rows import Columns, HistoryRow
from agentguard._history.segments.format import NUMBERS

_LONGEST_LINE = 1 << 20
_TITLE_LINES = 20
_CHUNK = 512  # few enough records to stay in the processor's cache
_FORMATS = "CSV, JMeter CSV, a GNU parallel job log, JUnit XML, or Jaeger, Zipkin or OTLP JSON"

_Chunk = tuple[list[list[str]], list[int]]
"""Some records, and the line on which each starts."""


def _lines(text: IO[str]) -> Iterator[str]:
    return iter(partial(text.readline, _LONGEST_LINE), "")


class TableFile:
    def __init__(self, source: Source, repeats: Repeats) -> None:
        check_chosen(source.file.columns)
        self._source, self._repeats = source, repeats
        self._find_header()
        used = {place for origin in self._origins.values() for place in origin.places}
        unused = [place for place, heading in enumerate(self._headings) if heading and place not in used]
        if names := [self._headings[place][:60] for place in unused if key(self._headings[place]) != key(TIE)]:
            source.file.notes.append(f"columns not used: {', '.join(names)}; --column NAME=HEADING reads one")
        # Runs that differ only in a thread's name, a command's arguments or an id are still different runs.
        self._telling = unused + [
            place for origin in self._origins.values() if origin.derive for place in origin.places
        ]
        self._numeric = {name for name in self._origins if LAYOUT.get(name, "f")[0] in NUMBERS} - {"started_at"}
        self._dates = Dates(source.file, lambda: self._cells(["started_at"]))
        usual = "," if self._delimiter == ";" else "."
        self._numbers = Numbers(source.file, lambda: self._cells(sorted(self._numeric)), usual)

    def batches(self) -> Iterator[Columns]:
        batch: dict[str, list[object]] = {name: [] for name in self._origins}
        for chunk in self._chunks():
            self._add(chunk, batch)
            if len(batch["task"]) >= BATCH:
                yield _as_fields(batch)
                batch = {name: [] for name in batch}
        if batch["task"]:
            yield _as_fields(batch)

    def _find_header(self) -> None:
        """Find the line with the required columns, below any title, and the delimiter that separates them."""
        chosen = self._source.file.columns
        closest: list[tuple[int, int, int, list[str], list[str]]] = []
        with self._source.text() as text:
            for number, line in enumerate(islice(filter(None, _lines(text)), 1000), 1):
                if len(closest) >= 4 * _TITLE_LINES:
                    break
                for delimiter in ",;\t|" if line.strip() else "":
                    headings = _split(line, delimiter)
                    found = origins(headings, chosen)
                    missing = [name for name in dict.fromkeys([*REQUIRED, *found]) if not found.get(name)]
                    if not missing:
                        self._header_line, self._delimiter, self._headings = number, delimiter, headings
                        self._origins = {name: origin for name, origin in found.items() if origin}
                        self._quoted = not (delimiter == "\t" and is_job_log(headings) and '"' not in line)
                        return self._refuse_twins()
                    closest.append((len(missing), -len(list(filter(None, headings))), number, missing, headings))
        _, _, number, missing, headings = min(closest, default=(0, 0, 1, list(REQUIRED), []))
        shown = ", ".join(repr(heading[:30]) for heading in headings[:20])
        raise ValueError(
            f"line {number}: the header lacks {', '.join(missing)}. It has {shown}. Say which heading is which, as in "
            f"--column task=Name --column duration_ms=Latency. A file may be {_FORMATS}"
        )

    def _refuse_twins(self) -> None:
        for origin in self._origins.values():
            if self._headings.count(heading := self._headings[origin.places[0]]) > 1:
                raise ValueError(f"line {self._header_line}: the column {heading} appears twice")

    def _chunks(self) -> Iterator[_Chunk]:
        records: list[list[str]] = []
        numbers: list[int] = []
        width, last_heading = len(self._headings), self._headings[-1]
        number, problem = self._header_line + 1, None
        with self._source.text() as text:
            reader = csv.reader(
                islice(_lines(text), self._header_line, None),
                delimiter=self._delimiter,
                skipinitialspace=True,
                strict=True,
                quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
            )
            try:
                for record in reader:
                    if len(record) != width and "".join(record).strip("\x1a \t"):
                        if len(record) > width and not self._quoted:  # a job's command may hold tabs
                            record[width - 1 :] = ["\t".join(record[width - 1 :])]
                        elif not self._quoted and not record[0].isdecimal():  # or line breaks
                            record.clear()
                        elif len(record) < width or any(record[width:]):
                            problem = f"it has {len(record)} cells where the header has {width}"
                            break
                        del record[width:]
                    # Files that were joined end to end repeat the header.
                    if (
                        len(record) == width
                        and any(record)
                        and (record[-1] != last_heading or not self._is_header(record))
                    ):
                        records.append(record)
                        numbers.append(number)
                        if len(records) == _CHUNK:
                            yield records, numbers
                            records, numbers = [], []
                    number = self._header_line + reader.line_num + 1
            except csv.Error as error:
                problem = f"{error}; check its quotes"
        if records:
            yield records, numbers
        if problem:
            raise ValueError(f"line {number}: {problem}")

    def _is_header(self, record: list[str]) -> bool:
        return [cell.strip() for cell in record[1:]] == self._headings[1:]

    def _cells(self, names: list[str]) -> Iterator[str]:
        places = [self._origins[name].places[0] for name in names]
        try:
            yield from (
                record[place].strip() for records, _ in self._chunks() for record in records for place in places
            )
        except ValueError:
            return  # the reading itself will come to that line, and report it

    def _add(self, chunk: _Chunk, batch: dict[str, list[object]]) -> None:
        """Add a chunk's values to the batch, reading each distinct cell once."""
        records, numbers = chunk
        table = list(zip(*records, strict=True))
        columns: list[Sequence[object]] = []
        problems = []
        for name, origin in self._origins.items():
            spelled = table[origin.places[0]]
            if name == "started_at" and (moments := self._dates.read_all(spelled)):
                columns.append(moments)
                continue
            read = self._reader(name, origin, spelled)
            if origin.derive:
                spelled = tuple(map(origin.derive, *(table[at] for at in origin.places)))
            values = dict.fromkeys(spelled, HistoryRow._field_defaults.get(LAYOUT.get(name, "f")[0]))
            try:
                for cell in values:
                    if content := cell.strip():
                        values[cell] = read(cell if cell[0] == "'" else content)
                    elif name in REQUIRED:
                        raise ValueError("it is required")
            except ValueError as error:
                shown = repr(cell[:60]) if cell.strip() else "empty"
                problems.append(
                    (numbers[spelled.index(cell)], f"{self._headings[origin.places[0]]} is {shown}: {error}")
                )
            columns.append(list(map(values.__getitem__, spelled)))
        if problems:
            raise ValueError("line {}: {}".format(*min(problems)))
        identities = [*columns, *(table[at] for at in self._telling)]
        if not self._repeats.are_all_first(zip(*identities, strict=True)):
            first = list(map(self._repeats.is_first, zip(*identities, strict=True)))
            columns = [list(compress(column, first)) for column in columns]
        for column, kept in zip(columns, batch.values(), strict=True):
            kept += column

    def _reader(self, name: str, origin: Origin, spelled: Sequence[str]) -> Callable[[str], object]:
        if name == "started_at":
            return self._dates.read
        read = LAYOUT[name][1] if name in LAYOUT else cells.feature
        # A feature may be text with a comma in it, except where commas are decimal marks.
        numeric = name in self._numeric or (name not in LAYOUT and self._delimiter == ";")
        if origin.in_a_second != 1:
            read = partial(_in_seconds, read, origin.in_a_second)
        if numeric and not self._numbers.are_plain(spelled):
            return lambda cell: read(self._numbers.plain(cell))
        return read


def _split(line: str, delimiter: str) -> list[str]:
    try:
        headings = next(csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [heading.strip() for heading in headings]


def _in_seconds(read: Callable[[str], object], in_a_second: float, cell: str) -> object:
    return read(repr(float(cell) / in_a_second) if re.fullmatch(r"[\d.]*\d\.?([eE][-+]?\d+)?", cell) else cell)


def _as_fields(batch: dict[str, list[object]]) -> Columns:
    columns = {field: [default] * len(batch["task"]) for field, default in HistoryRow._field_defaults.items()}
    columns |= {LAYOUT[name][0]: values for name, values in batch.items() if name in LAYOUT}
    if features := {cells.feature_name(name): values for name, values in batch.items() if name not in LAYOUT}:
        names = sorted(features)
        rows = list(zip(*(features[name] for name in names), strict=True))
        maps = {
            row: {name: value for name, value in zip(names, row, strict=True) if value is not None} or None
            for row in set(rows)
        }
        columns["features"] = list(map(maps.__getitem__, rows))
    return columns
