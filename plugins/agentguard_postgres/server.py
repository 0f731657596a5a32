"""Talking to PostgreSQL: a few shared connections, every wait bounded, and no credentials in any error."""

import math
import os
import re
import select
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import psycopg
from psycopg import generators, pq

from agentguard.stores import Address, StoreError, outage_pauses
from agentguard_postgres import schema

T = TypeVar("T")
Arguments = Sequence[object] | Mapping[str, object]

CONNECTIONS = 8
_PREPARED = b"agentguard_append"
_SLOWEST_BYTES_A_SECOND = 1 << 20
_LIBPQ_OPTIONS = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
# An error while connecting has no code, so its words are all that tells a refusal from a server that is away.
_REFUSED = re.compile(r"authentication|password|does not exist|pg_hba|certificate|SSL was required|invalid|not permit")
# Whatever the server's defaults are: a commit has reached the disk, and a statement sees all commits before it.
_SESSION = """
    SELECT set_config('default_transaction_isolation', 'read committed', false),
        CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END
"""


class Connection(psycopg.Connection[Any]):
    """Gives up on a silent server, for which neither libpq nor ``statement_timeout`` has a limit."""

    patience: float | None = None
    _is_prepared = False

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        return super().wait(gen, interval, self.patience if timeout is None else timeout)

    def changes_a_row(self, statement: bytes, values: Sequence[bytes]) -> bool:
        """Run the one statement that every step needs straight through libpq, for half of a cursor's processor time.

        The values are in PostgreSQL's binary form. After false, which may also mean an error, use the ordinary way.
        """
        if not self._is_prepared:
            self.pgconn.send_prepare(_PREPARED, statement)
            self._is_prepared = self.wait(generators.execute(self.pgconn))[0].status == pq.ExecStatus.COMMAND_OK
        self.pgconn.send_query_prepared(_PREPARED, values, [pq.Format.BINARY] * len(values))
        results = self.wait(generators.execute(self.pgconn))
        self._is_prepared = len(results) == 1 and results[0].status == pq.ExecStatus.COMMAND_OK
        return self._is_prepared and results[0].command_tuples == 1


class _Connections:
    """One process's connections. psycopg-pool would hide why connecting fails, and does not survive a fork."""

    def __init__(self) -> None:
        self.idle: list[Connection] = []
        self.turns: SimpleQueue[None] = SimpleQueue()  # A semaphore, at a tenth of the cost.
        for _ in range(CONNECTIONS):
            self.turns.put(None)


class Server:
    def __init__(self, url: str) -> None:
        self._address = address = Address.parse(url, options={"schema", "timeout", "username", *_LIBPQ_OPTIONS})
        self.url = address.public_url("host", "port", "dbname", "service", "schema")
        self.timeout = address.seconds("timeout", 10)
        self._schema_name = address.options.get("schema", "agentguard")
        if not re.fullmatch(r"[\w-]{1,63}", self._schema_name, re.ASCII):
            raise ValueError("the store option schema must be at most 63 letters, digits, hyphens and underscores")
        self.schema = f'"{self._schema_name}"'
        given = {
            "host": address.host,
            "port": address.port,
            "dbname": address.path,
            "user": address.username,
            "password": address.password,
        }
        self._parameters: dict[str, Any] = {
            "connect_timeout": math.ceil(self.timeout),
            "fallback_application_name": "agentguard",
            **{name: value for name, value in given.items() if value},
            **{name: value for name, value in address.options.items() if name in _LIBPQ_OPTIONS},
            "client_encoding": "UTF8",
        }
        self._set_up = False
        # A forked child leaves its parent's connections alone: closing them would end the parent's sessions.
        self._processes: dict[int, _Connections] = {}

    def sql(self, statement: str) -> str:
        """Fill in ``{schema}``."""
        return statement.replace("{schema}", self.schema)

    def run(self, statement: str, arguments: Arguments = (), *, repeatable: bool = True, size: int = 0) -> list[Any]:
        """Commit one statement, and return its rows."""
        statement = self.sql(statement)

        def work(connection: Connection) -> list[Any]:
            cursor = connection.execute(statement, arguments, binary=True)
            return [] if cursor.rownumber is None else cursor.fetchall()

        return self.call(work, repeatable=repeatable, size=size)

    def read(self, statement: str, arguments: Arguments = (), *, size: int = 0) -> list[Any]:
        """Return a statement's rows. A store that does not exist has none, and is not created."""
        if not self._set_up:
            self._set_up = self._attempts(lambda connection: schema.is_set_up(connection, self._schema_name, self.url))
        return self.run(statement, arguments, size=size) if self._set_up else []

    def call(self, work: Callable[[Connection], T], *, repeatable: bool = True, size: int = 0) -> T:
        """Run ``work(connection)``, and wait for a server that is away.

        It is run again after a broken connection if it is ``repeatable``. Moving ``size`` bytes earns it more time.
        """
        if not self._set_up:
            self._attempts(lambda connection: schema.set_up(connection, self._schema_name, self.url))
            self._set_up = True
        return self._attempts(work, repeatable, size)

    def _attempts(self, work: Callable[[Connection], T], repeatable: bool = True, size: int = 0) -> T:
        own = self._processes.get(os.getpid()) or self._processes.setdefault(os.getpid(), _Connections())
        problem = f"no connection was free within {self.timeout:g} s"
        for _ in outage_pauses(self.timeout):
            try:
                own.turns.get(timeout=self.timeout)
            except Empty:
                break
            connection = None
            try:
                connection = _take_sound(own.idle) or self.connect()
                connection.patience = self.timeout + size / _SLOWEST_BYTES_A_SECOND
                return work(connection)
            except psycopg.Error as error:
                problem = self._address.redact(" ".join(str(error).split()))
                away = connection.broken if connection else not _REFUSED.search(str(error))
                if not away or (connection and not repeatable):
                    break
            finally:
                if connection and connection.pgconn.transaction_status == pq.TransactionStatus.IDLE:
                    own.idle.append(connection)
                elif connection:
                    connection.close()
                own.turns.put(None)
        # Raised out here so that the client's error, which holds the connection's parameters, is not chained to it.
        raise StoreError(f"cannot use the store {self.url}: {problem}")

    def connect(self) -> Connection:
        """Open a connection that is the caller's to close."""
        connection = Connection.connect(autocommit=True, **self._parameters)
        connection.patience = self.timeout
        try:
            connection.execute(_SESSION)
        except BaseException:
            connection.close()
            raise
        return connection

    def close(self) -> None:
        own = self._processes.get(os.getpid())
        while own and (connection := _take_sound(own.idle)):
            connection.close()


def _take_sound(idle: list[Connection]) -> Connection | None:
    """An idle connection with something to read has been ended by the server, in a restart say."""
    while True:
        try:
            connection = idle.pop()
        except IndexError:
            return None
        waiting = select.poll()
        waiting.register(connection.fileno(), select.POLLIN)
        if not waiting.poll(0):
            return connection
        connection.close()
