"""The error for a feature whose extra is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from agentguard._base.errors import MissingExtra


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that only ``extra`` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs agentguard's '{extra}' extra ({error.name} is not installed): "
            f'run pip install ".[{extra}]" in the agentguard checkout'
        ) from error
