"""A store on a Redis server, for ``redis://`` and ``rediss://`` URLs."""

from agentguard import needs_extra
from agentguard.stores import Store

__all__ = ["open_store"]


def open_store(url: str) -> Store:
    """Return the store at a URL. It connects when it is first used.

    Args:
        url: ``redis://[user:password@]host[:port][/db]``, or ``rediss://`` for TLS.
    """
    with needs_extra("redis"):
        from agentguard_redis.store import RedisStore
    return RedisStore(url)
