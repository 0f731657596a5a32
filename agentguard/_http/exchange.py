"""One request and its response under a budget: all that the guarded clients have in common."""

from collections.abc import Iterable, Iterator, MutableMapping
from math import inf

from agentguard._budgets.api import beat
from agentguard._budgets.blocking import expired_scope
from agentguard._budgets.scope import Scope, current, current_scope
from agentguard._http import headers
from agentguard._http.metering import Metering
from agentguard._telemetry.spans import request_headers


class HttpExchange:
    """A subclass for each client library says how its errors are raised."""

    metering: Metering | None = None

    def __init__(self) -> None:
        self.scope = current_scope()

    def check(self, scope: Scope) -> None:
        if (blamed := expired_scope(scope)) is not None:
            raise self.for_caller(blamed.error())

    def for_caller(self, error: Exception) -> Exception:
        """One of our errors, in the form that reaches the caller."""
        return error

    def fail(self, error: BaseException, scope: Scope | None) -> None:
        """Tidy up after ``error``, and raise in its place if the budget has something to say about it."""
        raise NotImplementedError

    def stamp(self, sent: MutableMapping[str, str], scope: Scope, *, trusted: bool) -> tuple[str, ...]:
        """Add the time left and the trace to a request's headers. Returns the names of those added."""
        added = request_headers(trusted=trusted)
        if added:
            added = {} if "traceparent" in sent else {name: added[name] for name in added if name not in sent}
        if (seconds := scope.remaining) != inf:
            added[headers.TIMEOUT] = str(headers.milliseconds(min(seconds, 1e11)))
        for name, value in added.items():
            sent[name] = value
        return tuple(added)

    def opener(self) -> Scope | None:
        """The scope of a reader that has none: the one that the request was sent in, while that is open."""
        return self.scope if self.scope is not None and self.scope.ended is None else None


class Body:
    """Chunks may be tiny and many, so what a scope needs of each is worked out once, when a reader brings it."""

    scope: Scope | None = None
    wants_beats = False

    def __init__(self, exchange: HttpExchange) -> None:
        self.exchange = exchange

    def prepare(self, scope: Scope) -> None:
        self.exchange.check(scope)
        if scope is not self.scope:
            self.scope = scope
            self.wants_beats = scope.reschedulable or any(outer.on_beat for outer in scope.lineage())


class BlockingBody(Body):
    def close(self) -> None:
        raise NotImplementedError

    def read_within_budget(self, source: Iterable[bytes]) -> Iterator[bytes]:
        exchange, metering = self.exchange, self.exchange.metering
        chunks = iter(source) if metering is None else _metered(source, metering)
        while True:
            scope, token = current_scope(), None
            if scope is None and (scope := exchange.opener()) is not None:
                token = current.set(scope)
            try:
                if scope is not None and (scope is not self.scope or scope.now() >= scope.deadline):
                    self.prepare(scope)
                chunk = next(chunks, None)
            except BaseException as error:
                self.close()
                exchange.fail(error, scope)
                raise
            finally:
                if token is not None:
                    current.reset(token)
            if chunk is None:
                return
            if self.wants_beats and scope is not None:
                beat(scope)
            if chunk:
                yield chunk


def _metered(chunks: Iterable[bytes], metering: Metering) -> Iterator[bytes]:
    yield from map(metering.feed, chunks)
    yield metering.finish()
