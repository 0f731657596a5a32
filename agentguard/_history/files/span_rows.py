"""Turn spans into rows. A foreign span is one row; of our own, a step gives a row for each attempt."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentguard._history.files.cells import tidy
from agentguard._history.rows import HistoryRow
from agentguard._telemetry import conventions as names

OWN_OUTCOMES = ("ok", "error", "timeout", "degraded", "cancelled", "replayed")
_ATTEMPT = re.compile(r"(attempt|hedge) (\d+)")
_POOL_WAIT = "wait for "
_TIMEOUT_WORDS = ("timeout", "timedout", "deadline", "budgetexceeded")


class TracedSpan(NamedTuple):
    trace: str
    id: str
    parent: str
    name: str
    started_at: float
    duration: float
    failed: bool
    tags: dict[str, Any]
    limit: float | None = None

    @property
    def identity(self) -> tuple[object, ...]:
        """In Zipkin, a client's span and the server's share an id."""
        return self.trace, self.id, self.name, self.started_at, self.duration, self.failed, self.tags.get(names.OUTCOME)


class SpanRows:
    """A span is exported after those inside it, so what a step needs to know has been seen by the time it comes."""

    def __init__(self) -> None:
        self._details: dict[str, list[TracedSpan]] = defaultdict(list)
        self._wrappers: set[int] = set()

    def of(self, spans: Sequence[TracedSpan]) -> Iterator[HistoryRow]:
        """Yield the rows of one document."""
        for span in spans:
            if _is_detail(span):
                self._details[span.parent].append(span)
            elif names.OUTCOME in span.tags:
                self._wrappers.add(hash((span.parent, span.name)))
        for span in spans:
            if names.OUTCOME not in span.tags:
                # An agent framework's span for a tool call, around ours for the same call, is no second run.
                if hash((span.id, span.name)) not in self._wrappers:
                    yield _foreign(span)
            elif not _is_detail(span):
                yield from _own(span, self._details.pop(span.id, []))


def _is_detail(span: TracedSpan) -> bool:
    """Whether it is an attempt or a wait within one of our steps."""
    waits = span.name == "wait" or span.name.startswith(_POOL_WAIT)
    return names.OUTCOME in span.tags and bool(_ATTEMPT.fullmatch(span.name) or (waits and span.limit is None))


def _task(span: TracedSpan) -> str:
    return span.name.removeprefix(names.TOOL_SPAN_PREFIX) or span.name


def _foreign(span: TracedSpan) -> HistoryRow:
    error_type = str(span.tags.get(names.ERROR_TYPE, "")).lower()
    grpc_status = str(span.tags.get("rpc.grpc.status_code"))
    timed_out = any(word in error_type for word in _TIMEOUT_WORDS) or grpc_status in ("4", "DEADLINE_EXCEEDED")
    outcome = "timeout" if timed_out else "error" if span.failed else "ok"
    return HistoryRow(span.started_at, tidy(_task(span)), span.duration, outcome)


def _own(span: TracedSpan, details: list[TracedSpan]) -> Iterator[HistoryRow]:
    if span.tags[names.OUTCOME] == "replayed" or names.RESUMES in span.tags or names.INTERRUPTED in span.tags:
        return  # nothing ran, it is a whole run, or its end is unknown
    attempts = [(int(match[2]), match[1], each) for each in details if (match := _ATTEMPT.fullmatch(each.name))]
    last = max((number for number, _, _ in attempts), default=0)
    for number, kind, attempt in attempts:
        row = _attempt(_task(span), attempt)._replace(attempt=number, hedged=kind == "hedge")
        if row.outcome != "ok" and not row.hedged:
            fell_back = span.tags[names.OUTCOME] == "degraded"
            row = row._replace(action="retry" if number < last else "fallback" if fell_back else "")
        yield row
    # Without its attempts, the span of a retried step is the sum of unknown parts.
    if not attempts and names.ATTEMPTS not in span.tags:
        waited = min(span.duration, sum(each.duration for each in details))
        row = _attempt(_task(span), span)
        yield row._replace(started_at=span.started_at + waited, duration=span.duration - waited, waited=waited)


def _attempt(task: str, span: TracedSpan) -> HistoryRow:
    outcome, reason = span.tags[names.OUTCOME], span.tags.get(names.REASON)
    cause = ""
    if outcome == "timeout" and reason:
        cause = reason if reason in ("idle", "stalled") else "limit"
    elif outcome == "cancelled" and reason:
        cause = "parent"
    elif outcome == "degraded":
        outcome = "cancelled"  # some of the real work is missing, so its time is a lower bound
    return HistoryRow(span.started_at, task, span.duration, outcome, limit=span.limit, cause=cause)
