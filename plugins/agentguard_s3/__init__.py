"""A store in an S3 bucket, for ``s3://`` URLs."""

from agentguard import needs_extra
from agentguard.stores import Store

__all__ = ["open_store"]


def open_store(url: str) -> Store:
    """Return the store at a URL. It connects when it is first used.

    Args:
        url: ``s3://bucket[/prefix]``.
    """
    with needs_extra("s3"):
        from agentguard_s3.store import S3Store
    return S3Store(url)
