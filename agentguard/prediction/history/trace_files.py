"""Read history from traces: Jaeger JSON, OTLP JSON, or either with one document a line."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from agentguard.prediction.history.rows import OUTCOMES, Columns, HistoryRow, as_columns
from agentguard.telemetry import conventions

LARGEST_DOCUMENT = 256 << 20
_BATCH = 16_384
_TIMEOUT_WORDS = ("timeout", "timedout", "deadline", "budgetexceeded")

Span = dict[str, Any]


def read_traces(first: str, number: int, text: IO[str]) -> Iterator[Columns]:
    """Read a file of which ``first``, the start of line ``number``, has already been taken from ``text``."""
    rows = chain.from_iterable(_rows(*document) for document in _documents(first, number, text))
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


def _rows(document: Any, source: str, number: int) -> Iterator[HistoryRow]:
    try:
        spans = [span for part in (document if isinstance(document, list) else [document]) for span in _spans(part)]
    except (KeyError, TypeError, AttributeError):
        raise ValueError(
            f'line {number}: expected Jaeger JSON ("data" or "spans") or OTLP JSON ("resourceSpans")'
        ) from None
    for read, span in spans:
        try:
            row = read(span)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            span_id = str(span.get("spanID") or span.get("spanId") or span.get("span_id") or "")
            line = number + source.count("\n", 0, max(0, source.find(f'"{span_id}"') if span_id else 0))
            problem = f"has no {error.args[0]}" if isinstance(error, KeyError) else f"cannot be read: {error}"
            raise ValueError(f"line {line}: span {span_id or 'without an id'} {problem}") from None
        if row is not None:
            yield row


def _spans(document: Any) -> Iterator[tuple[Callable[[Span], HistoryRow | None], Span]]:
    document = document.get("result", document)  # Jaeger's v3 API wraps OTLP
    if "data" in document or "spans" in document:
        for trace in document.get("data", [document]) or []:
            yield from ((_jaeger, {**span}) for span in trace["spans"])
        return
    for resource in document["batches" if "batches" in document else "resourceSpans"] or []:
        for scope in resource.get("scopeSpans") or resource.get("instrumentationLibrarySpans") or []:
            yield from ((_otlp, {**span}) for span in scope.get("spans") or [])


def _jaeger(span: Span) -> HistoryRow | None:
    tags = {tag["key"]: tag.get("value") for tag in span.get("tags") or []}
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    return _row(span["operationName"], float(span["startTime"]) / 1e6, float(span["duration"]) / 1e6, tags, failed)


def _otlp(span: Span) -> HistoryRow | None:
    tags = {tag["key"]: next(iter((tag.get("value") or {}).values()), None) for tag in span.get("attributes") or []}
    failed = (span.get("status") or {}).get("code") in (2, "2", "STATUS_CODE_ERROR")
    start, end = int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])
    return _row(span["name"], start / 10**9, (end - start) / 10**9, tags, failed)


def _row(name: object, started_at: float, duration: float, tags: dict[str, Any], failed: bool) -> HistoryRow | None:
    if not isinstance(name, str) or not name:
        raise ValueError(f"its name is {name!r}")
    if not 0 <= started_at < 1e11:
        raise ValueError("its start is not a time")
    if not 0 <= duration < math.inf:
        raise ValueError(f"it lasts {duration} seconds")
    timed_out = any(word in str(tags.get(conventions.ERROR_TYPE, "")).lower() for word in _TIMEOUT_WORDS)
    name = name.removeprefix(conventions.TOOL_SPAN_PREFIX) or name
    outcome = tags.get(conventions.OUTCOME)
    if outcome is None:
        timed_out = timed_out or str(tags.get("rpc.grpc.status_code")) in ("4", "DEADLINE_EXCEEDED")
        return HistoryRow(started_at, name, duration, "timeout" if timed_out else "error" if failed else "ok")
    if outcome == "replayed":
        return None
    action = ""
    if outcome == "degraded":
        # The real work did not finish, so its time is a lower bound.
        outcome, action = "timeout" if timed_out else "cancelled", "fallback"
    if outcome not in OUTCOMES:
        raise ValueError(f"its {conventions.OUTCOME} is {outcome!r}")
    limit = tags.get(conventions.LIMIT)
    return HistoryRow(started_at, name, duration, outcome, limit=None if limit is None else float(limit), action=action)
