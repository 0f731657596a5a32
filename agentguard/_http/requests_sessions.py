"""Holds the exchanges of a ``requests.Session`` to a budget."""

import codecs
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from agentguard._budgets.api import beat
from agentguard._budgets.blocking import capped_timeout, expired_scope
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.scope import Scope
from agentguard._http.exchange import BlockingBody, HttpExchange
from agentguard._http.headers import TrustedHosts
from agentguard._http.metering import Metering
from agentguard._http.network import Proxy
from agentguard._http.urllib3_pools import OutOfTime, adopt_adapter


class _AdapterPicker:
    """Stands in for ``Session.get_adapter``, so that adapters which are mounted later are guarded too."""

    def __init__(self, pick: Callable[[str], object]) -> None:
        self._pick = pick
        self.trusted = TrustedHosts()

    def __call__(self, url: str) -> "_GuardedAdapter":
        return _GuardedAdapter(self._pick(url), self.trusted)


def guard_session(session: Any) -> TrustedHosts:
    if not isinstance(session.get_adapter, _AdapterPicker):
        session.get_adapter = _AdapterPicker(session.get_adapter)
    picker: _AdapterPicker = session.get_adapter
    return picker.trusted


class _RequestsExchange(HttpExchange):
    def fail(self, error: BaseException, scope: Scope | None) -> None:
        if self.metering is not None:
            self.metering.fail(error)
        # The errors of requests are OSErrors.
        if isinstance(error, OutOfTime | OSError) and scope and (blamed := expired_scope(scope)) is not None:
            raise blamed.error() from error


class _GuardedAdapter(Proxy):
    def __init__(self, inner: object, trusted: TrustedHosts) -> None:
        super().__init__(inner)
        self._trusted = trusted
        self._has_sockets = adopt_adapter(inner)

    def send(self, request: Any, *args: object, **options: Any) -> object:
        exchange = _RequestsExchange()
        scope, sent = exchange.scope, request
        if scope is not None:
            exchange.check(scope)
            sent = self._get_ready(request.copy(), exchange, scope)
            if not self._has_sockets:  # Timeouts are all we have.
                own = options.get("timeout")
                limits = own if isinstance(own, tuple) else (own, own)
                options["timeout"] = tuple(capped_timeout(scope, limit) for limit in limits)
        try:
            response = self.inner.send(sent, *args, **options)
        except BaseException as error:
            exchange.fail(error, scope)
            raise
        response.request = request
        if getattr(response, "connection", None) is self.inner:
            response.connection = self  # Digest authentication sends its second request through this.
        if scope is not None:
            beat(scope)
        if exchange.metering is not None:
            exchange.metering.answered(response.status_code, response.headers.get("content-type", ""))
        _ResponseBody(response, exchange)
        return response

    def _get_ready(self, request: Any, exchange: HttpExchange, scope: Scope) -> Any:
        url = urlsplit(request.url)
        if request.method == "POST":
            content = request.body.encode() if isinstance(request.body, str) else request.body
            content = content if isinstance(content, bytes) else None
            metering = Metering.of(
                f"{url.scheme}://{url.netloc.rpartition('@')[2]}", url.path, request.headers, content
            )
            if metering is not None:
                exchange.metering = metering
                if metering.claim is not None:
                    metering.granted(drive(metering.claim.hold()))
                if (changes := metering.changes()) is not None:
                    request.body = changes[0]
                    request.headers.update(changes[1])
        exchange.stamp(request.headers, scope, trusted=(url.hostname or "") in self._trusted)
        return request


class _ResponseBody(BlockingBody):
    """Stands in for ``iter_content``, through which ``content``, ``text``, ``json`` and ``iter_lines`` all read."""

    def __init__(self, response: Any, exchange: HttpExchange) -> None:
        super().__init__(exchange)
        self._response = response
        response.iter_content, response.close = self.iter_content, self.close

    def iter_content(self, chunk_size: int | None = 1, decode_unicode: bool = False) -> Iterator[bytes | str]:
        response = self._response
        chunks = self._read_once(type(response).iter_content(response, chunk_size))
        if decode_unicode and response.encoding is not None:
            return codecs.iterdecode(chunks, response.encoding, errors="replace")
        return chunks

    def _read_once(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        yield from self.read_within_budget(chunks)
        self._let_go()

    def _let_go(self) -> None:
        """Break the cycle, so that a large response is freed as soon as it is dropped."""
        for name in ("iter_content", "close"):
            vars(self._response).pop(name, None)

    def close(self) -> None:
        if self.exchange.metering is not None:
            self.exchange.metering.close()
        self._let_go()
        self._response.close()
