"""From a URL to its store, and reading a server's URL without letting its credentials into errors."""

import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from agentguard._stores.protocol import DEFAULT_FOLDER, Store

_HIDDEN = "***"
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


def is_default(store: Store) -> bool:
    """Whether it has been opened as the default store. Asking does not count as a first use."""
    return any(_opened.get(url) is store for url in _defaults.values())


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


@dataclass(frozen=True, slots=True)
class Address:
    """The parts of ``scheme://username:password@host:port/path?option=value``, percent-decoded.

    Attributes:
        scheme: What comes before ``://``.
        host: The host, or an empty string.
        port: The port, if one is given.
        path: The path, without slashes at its ends.
        username: From before the host, or from the option of that name.
        password: From before the host, or from the option of that name.
        options: The other options.
    """

    scheme: str
    host: str
    port: int | None
    path: str
    username: str = field(repr=False)
    password: str = field(repr=False)
    options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, url: str, *, options: Collection[str]) -> "Address":
        """Split a URL. No error repeats any of it.

        Args:
            url: The URL.
            options: The options that it may have.

        Raises:
            ValueError: The URL is malformed, or has another option.
        """
        try:
            parts = urlsplit(url)
            port = parts.port
            given = dict(parse_qsl(parts.query, keep_blank_values=True))
            # An unescaped "/", "?" or "#" in a password ends the host early, and the rest would pass for a path.
            sound = "@" not in parts.path + parts.query and "#" not in url
        except ValueError:  # Its message quotes the URL, so it must not become the context of ours.
            sound = False
        if not sound:
            raise ValueError(
                "store is not a valid URL: check its port, and percent-encode any of / ? # @ in a password"
            )
        if not given.keys() <= set(options):
            raise ValueError(f"store has an unknown option; {parts.scheme}:// takes {', '.join(sorted(options))}")
        username = given.pop("username", unquote(parts.username or ""))
        password = given.pop("password", unquote(parts.password or ""))
        return cls(parts.scheme, parts.hostname or "", port, unquote(parts.path).strip("/"), username, password, given)

    def seconds(self, option: str, default: float) -> float:
        """Read an option that is a positive number of seconds.

        Args:
            option: Its name.
            default: Its value if the URL leaves it out.
        """
        try:
            seconds = float(self.options.get(option, default))
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise ValueError(f"the store option {option} must be a number of seconds above 0")
        return seconds

    def public_url(self, *shown: str) -> str:
        """The URL with no credentials.

        Args:
            *shown: The options to keep.
        """
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port is None else f":{self.port}"
        path = f"/{quote(self.path)}" if self.path else ""
        query = "&".join(f"{name}={quote(self.options[name], safe=':/')}" for name in shown if name in self.options)
        return f"{self.scheme}://{host}{port}{path}{'?' if query else ''}{query}"

    def redact(self, text: str) -> str:
        """Hide the credentials.

        Args:
            text: A client's or a server's message.
        """
        for secret in sorted(filter(None, (self.password, self.username)), key=len, reverse=True):
            text = text.replace(secret, _HIDDEN)
        return text
