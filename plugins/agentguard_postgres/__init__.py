"""A store on a PostgreSQL server, for ``postgresql://`` and ``postgres://`` URLs."""

from agentguard import needs_extra
from agentguard.stores import Store

__all__ = ["open_store"]


def open_store(url: str) -> Store:
    """Return the store at a URL. It connects, and creates its tables, when it is first used.

    Args:
        url: ``postgresql://[user:password@]host[:port]/database``, with ``schema``, ``timeout`` and any of libpq's
            connection parameters as options.
    """
    with needs_extra("postgres"):
        from agentguard_postgres.store import PostgresStore
    return PostgresStore(url)
