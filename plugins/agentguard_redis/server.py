"""Talking to Redis: bounded in time, and with no credentials in any error."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from agentguard.stores import Address, StoreError

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_OPTIONS = ("prefix", "timeout", "db", "username", "password", *_TLS_OPTIONS)


@functools.cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


class Server:
    def __init__(self, url: str) -> None:
        self._address = address = Address.parse(url, options=_OPTIONS)
        self.url = address.public_url("db", "prefix")
        self.prefix = address.options.get("prefix", "agentguard")
        database = address.options.get("db", address.path or "0")
        if not database.isdecimal():
            raise ValueError("store must give its Redis database as a number, as in redis://host/0")
        tls: dict[str, Any] = {name: address.options[name] for name in _TLS_OPTIONS if name in address.options}
        if address.scheme == "rediss":
            tls["connection_class"] = redis.SSLConnection
        elif tls:
            raise ValueError("store has TLS options, which need a rediss:// URL")
        timeout = address.seconds("timeout", 10)
        self._pool = redis.ConnectionPool(
            host=address.host or "localhost",
            port=address.port or 6379,
            db=int(database),
            username=address.username or None,
            password=address.password or None,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            socket_keepalive=True,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            max_connections=10_000,
            **tls,
        )
        self._client = redis.Redis(connection_pool=self._pool)

    def call(self, work: Callable[[Any], Any], *, repeatable: bool = True) -> Any:
        """Run ``work(client)``; once more on a broken connection, if doing it twice is the same as doing it once."""
        for _ in range(1 + repeatable):
            try:
                return work(self._client)
            except (redis.RedisError, OSError) as error:
                problem = self._address.redact(f"{type(error).__name__}: {error}")
                if type(error) is not redis.ConnectionError:
                    break
        # Raised out here so that the client's error, which may quote a password, is not chained to it.
        raise StoreError(f"cannot use the store {self.url}: {problem}")

    def run(
        self, script: str, keys: Sequence[str], arguments: Sequence[object] = (), *, repeatable: bool = True
    ) -> Any:
        def work(client: Any) -> Any:
            try:
                return client.evalsha(_digest(script), len(keys), *keys, *arguments)
            except NoScriptError:
                return client.eval(script, len(keys), *keys, *arguments)

        return self.call(work, repeatable=repeatable)

    def atomically(self, *commands: Sequence[object], repeatable: bool = True) -> list[Any]:
        """Run commands as one transaction. Large values pass more cheaply this way than through Lua."""

        def work(client: Any) -> Any:
            with client.pipeline(transaction=True) as pipeline:
                for command in commands:
                    pipeline.execute_command(*command)
                return pipeline.execute()

        return list(self.call(work, repeatable=repeatable))

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)
