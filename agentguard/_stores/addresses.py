"""Reading the URL of a store on a server, and keeping its credentials out of errors."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_HIDDEN = "***"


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
