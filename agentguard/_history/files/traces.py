"""Read history from traces: Jaeger JSON, OTLP JSON, or either with one document a line."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from agentguard._history.files.span_rows import OWN_OUTCOMES, Span, SpanRows
from agentguard._history.rows import LONGEST, Columns, as_columns
from agentguard._telemetry import conventions

LARGEST_DOCUMENT = 256 << 20
_BATCH = 16_384

Raw = dict[str, Any]


def read_traces(first: str, number: int, text: IO[str]) -> Iterator[Columns]:
    """Read a file of which ``first``, the start of line ``number``, has already been taken from ``text``."""
    convert = SpanRows()
    rows = chain.from_iterable(convert.of(list(_read(*document))) for document in _documents(first, number, text))
    while batch := list(islice(rows, _BATCH)):
        yield as_columns(batch)


def _documents(first: str, number: int, text: IO[str]) -> Iterator[tuple[Any, str, int]]:
    """Yield each JSON document with its source and its first line."""
    if not first.endswith(("\n", "\r")):
        first += text.readline(LARGEST_DOCUMENT)
    try:
        document = _loads(first, number)
    except ValueError:
        # The first line is no whole document, so the file is one document.
        source = first + text.read(max(0, LARGEST_DOCUMENT + 1 - len(first)))
        yield _loads(source, number), source, number
        return
    yield document, first, number
    for later, line in enumerate(iter(partial(text.readline, LARGEST_DOCUMENT + 1), ""), number + 1):
        if not line.isspace():
            yield _loads(line.rstrip(), later), line, later


def _loads(source: str, number: int) -> Any:
    if len(source) > LARGEST_DOCUMENT:
        raise ValueError(f"line {number}: a JSON document may have {LARGEST_DOCUMENT >> 20} MiB; use JSON lines")
    try:
        return json.loads(source)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number + error.lineno - 1}: it is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"line {number}: the JSON is nested too deeply") from None


def _read(document: Any, source: str, number: int) -> Iterator[Span]:
    try:
        spans = [span for part in (document if isinstance(document, list) else [document]) for span in _spans(part)]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f'line {number}: expected Jaeger JSON ("data" or "spans") or OTLP JSON ("resourceSpans")'
        ) from None
    for read, span in spans:
        try:
            yield read(span)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            span_id = str(span.get("spanID") or span.get("spanId") or span.get("span_id") or "")
            line = number + source.count("\n", 0, max(0, source.find(f'"{span_id}"') if span_id else 0))
            problem = f"has no {error.args[0]}" if isinstance(error, KeyError) else f"cannot be read: {error}"
            raise ValueError(f"line {line}: span {span_id or 'without an id'} {problem}") from None


def _spans(document: Any) -> Iterator[tuple[Callable[[Raw], Span], Raw]]:
    document = document.get("result", document)  # Jaeger's v3 API wraps OTLP
    if "data" in document or "spans" in document:
        for trace in document.get("data", [document]) or []:
            yield from ((_jaeger, {**span}) for span in trace["spans"])
        return
    for resource in document["batches" if "batches" in document else "resourceSpans"] or []:
        for scope in resource.get("scopeSpans") or resource.get("instrumentationLibrarySpans") or []:
            yield from ((_otlp, {**span}) for span in scope.get("spans") or [])


def _jaeger(raw: Raw) -> Span:
    tags = {tag["key"]: tag.get("value") for tag in raw.get("tags") or []}
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    parent = next((reference.get("spanID") for reference in raw.get("references") or []), "")
    times = float(raw["startTime"]) / 1e6, float(raw["duration"]) / 1e6
    return _checked(Span(str(raw.get("spanID")), str(parent), raw["operationName"], *times, failed, tags, None))


def _otlp(raw: Raw) -> Span:
    tags = {tag["key"]: next(iter((tag.get("value") or {}).values()), None) for tag in raw.get("attributes") or []}
    failed = (raw.get("status") or {}).get("code") in (2, "2", "STATUS_CODE_ERROR")
    start, end = int(raw["startTimeUnixNano"]), int(raw["endTimeUnixNano"])
    times = start / 10**9, (end - start) / 10**9
    return _checked(Span(str(raw.get("spanId")), str(raw.get("parentSpanId")), raw["name"], *times, failed, tags, None))


def _checked(span: Span) -> Span:
    if not isinstance(span.name, str) or not span.name:
        raise ValueError(f"its name is {span.name!r}")
    if not 0 <= span.started_at < 1e11:
        raise ValueError("its start is not a time")
    if not 0 <= span.duration < LONGEST:
        raise ValueError(f"it lasts {span.duration} seconds")
    if span.tags.get(conventions.OUTCOME, "ok") not in OWN_OUTCOMES:
        raise ValueError(f"its {conventions.OUTCOME} is {span.tags[conventions.OUTCOME]!r}")
    limit = span.tags.get(conventions.LIMIT)
    return span if limit is None else span._replace(limit=float(limit))
