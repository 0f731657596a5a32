"""``guard``: the one line that holds an httpx or httpx2 client to the current budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from agentguard._budgets.scope import current
from agentguard._http.httpcore_patches import library_of, wrap_transports
from agentguard._http.transports import AsyncTransport, SyncTransport

Client = TypeVar("Client")


def guard(client: Client) -> Client:
    """Bound every exchange of an httpx or httpx2 client, async or sync, by the current budget, and return it.

    Expiry closes the connection and raises the budget's ``BudgetExceeded``. Requests carry the time left and the
    trace, and chunks count as heartbeats. Outside any budget the client behaves as before.
    """
    library = library_of(client, "httpx", "httpx2")
    if library is None or not isinstance(client, library.Client | library.AsyncClient):
        given = f"the class {client.__name__}" if isinstance(client, type) else type(client).__name__
        raise TypeError(
            f"client must be an httpx or httpx2 Client or AsyncClient, not {given}. "
            "For an SDK, guard its HTTP client: OpenAI(http_client=guard(DefaultHttpxClient()))"
        )
    kind = AsyncTransport if isinstance(client, library.AsyncClient) else SyncTransport
    wrap_transports(client, partial(kind, library=library))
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
