"""``guard``: the one line that holds an HTTP client to the current budget."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from agentguard._budgets.scope import current
from agentguard._http.httpcore_patches import library_of, wrap_transports
from agentguard._http.requests_sessions import guard_session
from agentguard._http.transports import AsyncTransport, SyncTransport

Client = TypeVar("Client")


def guard(client: Client, *, trusted_hosts: Iterable[str] = ()) -> Client:
    """Bound every exchange of an HTTP client by the current budget, and return the same client.

    Expiry closes the connection and raises the budget's ``BudgetExceeded``. Requests carry the time left and the
    trace's ids, chunks count as heartbeats, and requests to OpenAI's and Anthropic's APIs are held to the caps on
    tokens and dollars. Outside any budget the client behaves as before.

    Args:
        client: An httpx or httpx2 ``Client`` or ``AsyncClient``, or a ``requests.Session``.
        trusted_hosts: The hosts that also get ``tracestate`` and baggage, which may hold users' data. Each is a name,
            or ``"*.example.com"`` for those under a domain.
    """
    library = library_of(client, "httpx", "httpx2", "requests")
    if isinstance(client, getattr(library, "Session", ())):
        trusted = guard_session(client)
    elif library and isinstance(client, getattr(library, "Client", ())):
        trusted = wrap_transports(client, partial(SyncTransport, library))
    elif library and isinstance(client, getattr(library, "AsyncClient", ())):
        trusted = wrap_transports(client, partial(AsyncTransport, library))
    else:
        given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
        raise TypeError(
            f"client must be an httpx or httpx2 Client or AsyncClient, or a requests.Session, not {given}. "
            "For an SDK, guard its HTTP client: OpenAI(http_client=guard(DefaultHttpxClient()))"
        )
    trusted.add(trusted_hosts)
    return client


@contextmanager
def budget_hidden() -> Iterator[None]:
    """Keep the current budget from the block and from tasks that copy its context. The block is still cancelled.

    For a library whose background tasks send requests for many callers, and must outlive each caller's deadline.
    """
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
