"""Read history from traces: Jaeger, Zipkin or OTLP JSON, as one document or one a line."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from agentguard._history.files.source import LARGEST_DOCUMENT, Repeats, Source
from agentguard._history.files.span_rows import OWN_OUTCOMES, SpanRows, TracedSpan
from agentguard._history.files.spelling import plausible
from agentguard._history.rows import LONGEST, HistoryRow
from agentguard._telemetry import conventions

Raw = dict[str, Any]

_CONTENT = re.compile(r"[^\s\ufeff]")
_EXPECTED = 'Jaeger JSON ("data" or "spans"), OTLP JSON ("resourceSpans") or Zipkin JSON (a list of spans)'


def read_traces(source: Source, repeats: Repeats) -> Iterator[HistoryRow]:
    convert, untimed = SpanRows(), 0
    with source.text() as text:
        for document in _documents(text):
            spans = list(_read(*document))
            untimed += spans.count(None)
            yield from convert.of([span for span in spans if span and repeats.is_first(span.identity)])
    source.left_out(untimed, "of its spans, which have no start or no duration")


def _documents(text: IO[str]) -> Iterator[tuple[object, str, int]]:
    """Yield each JSON document, with the text that holds it and the line on which that begins."""
    decode = json.JSONDecoder().raw_decode
    by_line = False
    for number, piece in enumerate(iter(partial(text.readline, LARGEST_DOCUMENT + 1), ""), 1):
        end = 0
        while content := _CONTENT.search(piece, end):
            if len(piece) > LARGEST_DOCUMENT:
                raise ValueError(
                    f"line {number}: a JSON document may have {LARGEST_DOCUMENT >> 20} MiB; use JSON lines"
                )
            try:
                document, end = decode(piece, content.start())
            except json.JSONDecodeError as error:
                if not by_line and (rest := text.read(LARGEST_DOCUMENT + 1 - len(piece))):
                    piece += rest  # the first line is no whole document
                    continue
                line = number + piece.count("\n", 0, min(error.pos, len(piece.rstrip())))
                raise ValueError(f"line {line}: it is not valid JSON ({error.msg})") from None
            except RecursionError:
                raise ValueError(f"line {number}: the JSON is nested too deeply") from None
            by_line = True
            yield document, piece, number


def _read(document: object, piece: str, number: int) -> Iterator[TracedSpan | None]:
    try:
        spans = list(_spans(document))
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"line {number}: expected {_EXPECTED}") from None
    for read, raw in spans:
        try:
            span = read(raw)
            yield span and _checked(span)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            span_id = str(raw.get("spanID") or raw.get("spanId") or raw.get("id") or "")
            line = number + piece.count("\n", 0, max(0, piece.find(f'"{span_id}"') if span_id else 0))
            problem = f"has no {error.args[0]}" if isinstance(error, KeyError) else f"cannot be read: {error}"
            raise ValueError(f"line {line}: span {span_id[:40] or 'without an id'} {problem}") from None


def _spans(document: Any, depth: int = 0) -> Iterator[tuple[Callable[[Raw], TracedSpan | None], Raw]]:
    if isinstance(document, list) and depth < 3:  # Zipkin's API gives a list of traces, each a list of spans
        yield from (span for part in document for span in _spans(part, depth + 1))
        return
    document = document.get("result", document)  # Jaeger's v3 API wraps OTLP
    if "traceId" in document and "id" in document:
        yield _zipkin, document
    elif "data" in document or "spans" in document:
        for trace in document.get("data", [document]) or []:
            yield from ((_jaeger, {**span}) for span in trace["spans"])
    else:
        for resource in document["batches" if "batches" in document else "resourceSpans"] or []:
            for scope in resource.get("scopeSpans") or resource.get("instrumentationLibrarySpans") or []:
                yield from ((_otlp, {**span}) for span in scope.get("spans") or [])


def _jaeger(raw: Raw) -> TracedSpan:
    tags = {tag["key"]: tag.get("value") for tag in raw.get("tags") or []}
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    parent = next((reference.get("spanID") for reference in raw.get("references") or []), "")
    ids = str(raw.get("traceID")), str(raw.get("spanID")), str(parent)
    return TracedSpan(
        *ids, raw["operationName"], float(raw["startTime"]) / 1e6, float(raw["duration"]) / 1e6, failed, tags
    )


def _zipkin(raw: Raw) -> TracedSpan | None:
    """Zipkin allows a span with no name, and one with no times, such as a late report of more tags."""
    if raw.get("timestamp") is None or raw.get("duration") is None:
        return None
    tags = {note["key"]: note.get("value") for note in raw.get("binaryAnnotations") or []} | (raw.get("tags") or {})
    failed = tags.get("error") not in (None, False, "false") or tags.get("otel.status_code") == "ERROR"
    ids = str(raw["traceId"]), str(raw["id"]), str(raw.get("parentId"))
    times = float(raw["timestamp"]) / 1e6, float(raw["duration"]) / 1e6
    return TracedSpan(*ids, raw.get("name") or "unknown", *times, failed, tags)


def _otlp(raw: Raw) -> TracedSpan:
    tags = {tag["key"]: next(iter((tag.get("value") or {}).values()), None) for tag in raw.get("attributes") or []}
    failed = (raw.get("status") or {}).get("code") in (2, "2", "STATUS_CODE_ERROR")
    start, end = int(raw["startTimeUnixNano"]), int(raw["endTimeUnixNano"])
    ids = str(raw.get("traceId")), str(raw.get("spanId")), str(raw.get("parentSpanId"))
    return TracedSpan(*ids, raw["name"], start / 10**9, (end - start) / 10**9, failed, tags)


def _checked(span: TracedSpan) -> TracedSpan:
    if not isinstance(span.name, str) or not span.name:
        raise ValueError(f"its name is {span.name!r}")
    plausible(span.started_at)
    if not 0 <= span.duration < LONGEST:
        raise ValueError(f"it lasts {span.duration} seconds")
    if span.tags.get(conventions.OUTCOME, "ok") not in OWN_OUTCOMES:
        raise ValueError(f"its {conventions.OUTCOME} is {span.tags[conventions.OUTCOME]!r}")
    limit = span.tags.get(conventions.LIMIT)
    return span if limit is None else span._replace(limit=float(limit))
