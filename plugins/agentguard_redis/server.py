"""Talking to Redis: bounded in time, and with no credentials in any error."""

import functools
import hashlib
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError
from redis.retry import Retry

from agentguard.stores import Address, StoreError, outage_pauses

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")
_OPTIONS = ("prefix", "timeout", "volatile", "db", "username", "password", *_TLS_OPTIONS)
_AWAY = (redis.ConnectionError, redis.BusyLoadingError)
_TRUST_SETTINGS_FOR = 1.0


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
        volatile = address.options.get("volatile", "false").lower()
        if volatile not in ("true", "false"):
            raise ValueError("the store option volatile must be true or false")
        self._volatile = volatile == "true"
        self._syncs = True
        self._trusted_until = 0.0
        self.timeout = timeout = address.seconds("timeout", 10)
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
        """Run ``work(client)``, and wait for a server that is away.

        It is run again after a broken connection if it is ``repeatable``: if doing it twice is as doing it once.
        """
        for _ in outage_pauses(self.timeout):
            sent = False
            try:
                if not repeatable:
                    self._client.ping()
                sent = True
                return work(self._client)
            except (redis.RedisError, OSError) as error:
                problem = self._address.redact(f"{type(error).__name__}: {error}")
                if type(error) is redis.ReadOnlyError:  # After a failover, the same name leads to the new primary.
                    self.close()
                elif type(error) not in _AWAY or "SSL:" in problem or (sent and not repeatable):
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

    def run_and_sync(self, script: str, keys: Sequence[str], arguments: Sequence[object]) -> Any:
        """Run a script, and wait until its writes are on the disk if the server can say so."""
        if self._volatile or not self._syncs:
            return self.run(script, keys, arguments)

        def work(client: Any) -> Any:
            with client.pipeline(transaction=False) as pipeline:  # WAITAOF covers its own connection's writes.
                pipeline.eval(script, len(keys), *keys, *arguments)
                pipeline.execute_command("WAITAOF", 1, 0, math.ceil(self.timeout * 900))
                return pipeline.execute(raise_on_error=False)

        answer, synced = self.call(work)
        if isinstance(synced, Exception) and re.search("unknown command|permission", str(synced)):
            self._syncs = False  # Before Redis 7.2, or on a service that hides the command.
        elif isinstance(synced, Exception) or not synced[0]:
            raise StoreError(f"the store {self.url} did not get a write onto its disk: set appendfsync always")
        if isinstance(answer, Exception):
            raise StoreError(f"cannot use the store {self.url}: {self._address.redact(str(answer))}")
        return answer

    def why_forgetful(self) -> str | None:
        if self._volatile:
            return None

        def appends(client: Any) -> bool | None:
            try:
                return bool(client.info("persistence").get("aof_enabled"))
            except redis.ResponseError:
                return None

        if time.monotonic() > self._trusted_until:
            if not (answer := self.call(appends)):
                cause = "will not say (INFO is refused) whether it keeps" if answer is None else "does not keep"
                return (
                    f"the Redis server {cause} an append-only file, so a restart could lose the run. Set appendonly "
                    "yes and appendfsync always, or add ?volatile=true to the URL to accept that"
                )
            self._trusted_until = time.monotonic() + _TRUST_SETTINGS_FOR
        return None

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
