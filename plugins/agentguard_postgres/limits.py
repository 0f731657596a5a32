"""Shared pools' records on PostgreSQL."""

import hashlib
from collections.abc import Generator

import psycopg

from agentguard.stores import LimitRecord, StoreError
from agentguard_postgres.server import Server

_READ = "SELECT (SELECT data FROM {schema}.limits WHERE name = %s), date_part('epoch', clock_timestamp())"
_ANNOUNCE = "RETURNING CASE WHEN %(announce)s THEN pg_notify(%(channel)s, '')::text END"
_CREATE = f"INSERT INTO {{schema}}.limits VALUES (%(name)s, %(new)b) ON CONFLICT DO NOTHING {_ANNOUNCE}"
_SWAP = f"UPDATE {{schema}}.limits SET data = %(new)b WHERE name = %(name)s AND data = %(old)b {_ANNOUNCE}"


class PostgresLimits:
    def __init__(self, server: Server) -> None:
        self._server = server

    def _channel(self, name: str) -> str:
        """A channel's name is an identifier of at most 63 bytes."""
        return "agentguard_" + hashlib.sha256(f"{self._server.schema}{name}".encode()).hexdigest()[:32]

    def read(self, name: str) -> LimitRecord:
        return LimitRecord(*self._server.run(_READ, (name,))[0])

    def swap(self, name: str, old: bytes | None, new: bytes, *, announce: bool) -> bool:
        arguments = {"name": name, "old": old, "new": new, "announce": announce, "channel": self._channel(name)}
        return bool(self._server.run(_CREATE if old is None else _SWAP, arguments))

    def watch(self, name: str) -> Generator[bool, None, None]:
        try:
            with self._server.connect() as connection:
                connection.execute(f"LISTEN {self._channel(name)}")
                yield True
                while True:
                    yield bool(list(connection.notifies(timeout=1.0, stop_after=1)))
        except psycopg.Error as error:
            problem = type(error).__name__
        # Raised out here so that the client's error, which holds the connection's parameters, is not chained to it.
        raise StoreError(f"cannot listen to the store {self._server.url}: {problem}")
