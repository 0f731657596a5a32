"""From a URL to its store."""

import os
import re
from collections.abc import Callable

from agentguard._stores.protocol import DEFAULT_FOLDER, Store

_SQLITE = "sqlite:///"
_EXAMPLES = (
    "sqlite:///relative.db, sqlite:////absolute.db, postgresql://host/db, redis://host, s3://bucket/prefix or memory://"
)

_opened: dict[str, Store] = {}
_defaults: dict[str, str] = {}


def default_url() -> str:
    """Return ``AGENTGUARD_STORE``, or else the URL of a SQLite file under ``.agentguard`` in the working folder.

    A relative path is resolved at its first use in a process, so changing folder later does not move the store.
    """
    url = os.environ.get("AGENTGUARD_STORE") or f"{_SQLITE}{DEFAULT_FOLDER}/store.db"
    return _defaults.get(url) or _defaults.setdefault(url, _resolve(url))


def forget_default() -> None:
    """Let the default store follow the working folder once more, for tests that each have a folder."""
    _defaults.clear()


def open_store(store: str | Store | None = None) -> Store:
    """Return a store. One URL gives one object, and nothing is created or connected until the store is used.

    Args:
        store: A URL, ``None`` for the default store, or a store, which is returned as it is.

    Raises:
        ValueError: The URL is malformed, or its scheme is unknown.
    """
    if store is None:
        store = default_url()
    elif not isinstance(store, str):
        if isinstance(store, type) or not hasattr(store, "acquire") or not hasattr(store, "append"):
            raise TypeError(f"store must be a Store or a URL such as {_EXAMPLES}, not {type(store).__name__}")
        return store
    if store in _opened:
        return _opened[store]
    url = _resolve(store)
    # Two threads may both make one, but only one is ever used.
    return _opened[url] if url in _opened else _opened.setdefault(url, _make(url))


def _resolve(url: str) -> str:
    # These errors never repeat the URL, which may hold a password.
    scheme, separator, rest = url.partition("://")
    if not separator or not re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*", scheme):
        raise ValueError(f"store must be a URL such as {_EXAMPLES}; for a file, put {_SQLITE} before its path")
    scheme = scheme.lower()
    if scheme != "sqlite":
        return f"{scheme}://{rest}"
    path = rest[1:]
    if path == ":memory:":
        raise ValueError("store cannot be an in-memory SQLite database: use memory://")
    if not rest.startswith("/") or not os.path.basename(path) or "\0" in path:
        raise ValueError("store must name a SQLite file as sqlite:///relative.db or sqlite:////absolute.db")
    return _SQLITE + os.path.abspath(os.path.expanduser(path))


def _make(url: str) -> Store:
    scheme = url.partition("://")[0]
    if scheme == "sqlite":
        from agentguard._stores.sqlite import SQLiteStore

        return SQLiteStore(url.removeprefix(_SQLITE))
    if scheme == "memory":
        from agentguard._stores.memory import MemoryStore

        return MemoryStore(url)
    return _plugin(scheme)(url)


def _plugin(scheme: str) -> Callable[[str], Store]:
    from importlib.metadata import entry_points

    plugins = entry_points(group="agentguard.stores")
    if scheme not in plugins.names:
        known = ", ".join(sorted({"memory", "sqlite", *plugins.names}))
        raise ValueError(f"store has the unknown scheme {scheme!r}; the known ones are {known}")
    opener: Callable[[str], Store] = plugins[scheme].load()
    return opener
