"""The store protocol on PostgreSQL. Each change is one statement, and all times are the server's."""

import os
from collections.abc import Collection, Sequence

from agentguard.stores import (
    Append,
    Label,
    Lease,
    RunEntry,
    SharedLimits,
    StoreError,
    lease_void,
    records_missing,
    run_held,
    wrong_position,
)
from agentguard_postgres.limits import PostgresLimits
from agentguard_postgres.server import CONNECTIONS, Server

_NOW = "date_part('epoch', clock_timestamp())"
_HELD = "run_id = %s AND token = %s"
_ENTRY = f"run_id, finished, updated_at, CASE WHEN expires > {_NOW} THEN owner END"
_READ_ALLOWANCE = 64 << 20  # The size of an answer is not known beforehand.
_BYTES_AT_ONCE = 1 << 20

# The token is compared too, since the statement is sent again if its answer was lost.
_ACQUIRE = f"""
    INSERT INTO {{schema}}.runs AS run (run_id, token, owner, expires, updated_at)
    VALUES (%(run_id)s, %(token)s, %(owner)s, {_NOW} + %(seconds)s, {_NOW})
    ON CONFLICT (run_id) DO UPDATE
    SET token = excluded.token, owner = excluded.owner, expires = excluded.expires, updated_at = excluded.updated_at,
        finished = false, label = '', due = NULL, detail = ''
    WHERE run.expires <= {_NOW} OR run.owner = %(replacing)s OR run.token = excluded.token
    RETURNING xmax = 0
"""
_APPEND_RECORD = """
    WITH moved AS (
        UPDATE {schema}.runs SET length = length + 1 WHERE run_id = $1 AND token = $2 AND length = $3 RETURNING id
    )
    INSERT INTO {schema}.records SELECT id, $3, $4 FROM moved
"""
# The first four arrays have an element for each write, and the last three for each record.
_APPEND = """
    WITH moved AS (
        UPDATE {schema}.runs AS run SET length = length + write.count
        FROM unnest(%b::text[], %b::text[], %b::integer[], %b::integer[])
            WITH ORDINALITY AS write (run_id, token, position, count, number)
        WHERE run.run_id = write.run_id AND run.token = write.token AND run.length = write.position
        RETURNING run.id, write.number
    ), added AS (
        INSERT INTO {schema}.records SELECT id, position, data
        FROM unnest(%b::integer[], %b::integer[], %b::bytea[]) AS record (number, position, data)
        JOIN moved USING (number)
    )
    SELECT number FROM moved
"""
_READ = """
    SELECT length, data FROM {schema}.runs LEFT JOIN {schema}.records ON run = id WHERE run_id = %s ORDER BY position
"""
# Waiting for one run while holding others could deadlock with an append to several, so locked runs are left out.
_RENEW_UNLOCKED = f"""
    UPDATE {{schema}}.runs AS run SET expires = {_NOW} + lease.seconds FROM (
        SELECT run_id, seconds
        FROM unnest(%s::text[], %s::text[], %s::float8[]) AS lease (run_id, token, seconds)
        JOIN {{schema}}.runs USING (run_id, token) FOR UPDATE OF runs SKIP LOCKED
    ) AS lease
    WHERE run.run_id = lease.run_id RETURNING run.token
"""
_LABEL = """
    UPDATE {schema}.runs AS run SET label = new.label, due = new.due, detail = new.detail
    FROM unnest(%s::text[], %s::text[], %s::text[], %s::float8[], %s::text[]) AS new (run_id, token, label, due, detail)
    WHERE run.run_id = new.run_id AND run.token = new.token
"""


def _columns(rows: Sequence[tuple[object, ...]]) -> list[list[object]]:
    return list(map(list, zip(*rows, strict=True)))


class PostgresStore:
    parallel_calls = CONNECTIONS - 2
    """Leaves connections for the journals' commits and the leases."""

    def __init__(self, url: str) -> None:
        self._server = Server(url)
        self.url = self._server.url
        self._append_record = self._server.sql(_APPEND_RECORD).encode()

    def __repr__(self) -> str:
        return f"PostgresStore({self.url!r})"

    def acquire(self, run_id: str, owner: str, seconds: float, *, replacing: str | None = None) -> Lease:
        token = os.urandom(12).hex()
        values = {"run_id": run_id, "token": token, "owner": owner, "seconds": float(seconds), "replacing": replacing}
        for _ in range(100):
            for (created,) in self._server.run(_ACQUIRE, values):
                return Lease(run_id, owner, token, created)
            entry = self.entry(run_id)
            if entry is not None and entry.owner not in (None, replacing):  # Otherwise it has just been let go.
                raise run_held(run_id, entry.owner or "")
        raise StoreError(f"run {run_id!r} in {self.url} kept changing hands")

    def renew(self, lease: Lease, seconds: float) -> None:
        if not self._renewed(lease, seconds):
            raise lease_void(lease)

    def renew_all(self, leases: Sequence[tuple[Lease, float]]) -> list[bool]:
        rows = [(lease.run_id, lease.token, float(seconds)) for lease, seconds in leases]
        renewed = {token for (token,) in self._server.run(_RENEW_UNLOCKED, _columns(rows))}
        return [lease.token in renewed or self._renewed(lease, seconds) for lease, seconds in leases]

    def _renewed(self, lease: Lease, seconds: float) -> bool:
        statement = f"UPDATE {{schema}}.runs SET expires = {_NOW} + %s WHERE {_HELD} RETURNING true"
        return bool(self._server.run(statement, (float(seconds), lease.run_id, lease.token)))

    def release(self, lease: Lease, *, finished: bool) -> None:
        self._server.run(
            f"UPDATE {{schema}}.runs SET token = NULL, owner = NULL, expires = 0, finished = %s, updated_at = {_NOW}"
            f" WHERE {_HELD}",
            (finished, lease.run_id, lease.token),
        )

    def append(self, writes: Sequence[Append]) -> list[Exception | None]:
        size = sum(len(record) for write in writes for record in write.records)
        if len(writes) == 1 and len(writes[0].records) == 1:
            lease, position, [record] = writes[0]
            values = lease.run_id.encode(), lease.token.encode(), position.to_bytes(4), record
            if self._server.call(lambda connection: connection.changes_a_row(self._append_record, values), size=size):
                return [None]
        if len(writes) > 1 and size > _BYTES_AT_ONCE:  # A message to the server holds at most 1 GB.
            return [answer for write in writes for answer in self.append([write])]
        if not writes:
            return []
        arrays = (
            [write.lease.run_id for write in writes],
            [write.lease.token for write in writes],
            [write.position for write in writes],
            [len(write.records) for write in writes],
            [number for number, write in enumerate(writes, 1) for _ in write.records],
            [write.position + offset for write in writes for offset in range(len(write.records))],
            [record for write in writes for record in write.records],
        )
        numbers = {number for (number,) in self._server.run(_APPEND, arrays, size=size)}
        return [None if number in numbers else self._diagnose(write) for number, write in enumerate(writes, 1)]

    def _diagnose(self, write: Append) -> Exception | None:
        lease, position, records = write
        if not self._server.run(f"SELECT true FROM {{schema}}.runs WHERE {_HELD}", (lease.run_id, lease.token)):
            return lease_void(lease)
        saved = self.read(lease.run_id)
        landed = position <= len(saved) and saved[position : position + len(records)] == list(records)
        return None if landed else wrong_position(write)

    def read(self, run_id: str) -> list[bytes]:
        rows = self._server.read(_READ, (run_id,), size=_READ_ALLOWANCE)
        records = [data for _, data in rows if data is not None]
        if rows and rows[0][0] != len(records):
            raise records_missing(run_id)
        return records

    def clear(self, lease: Lease) -> None:
        self._drop_records(lease, "UPDATE {schema}.runs SET length = 0", repeatable=True)

    def delete(self, lease: Lease) -> None:
        self._drop_records(lease, "DELETE FROM {schema}.runs", repeatable=False)

    def _drop_records(self, lease: Lease, change: str, *, repeatable: bool) -> None:
        statement = (
            f"WITH changed AS ({change} WHERE {_HELD} RETURNING id),"
            " dropped AS (DELETE FROM {schema}.records WHERE run = (SELECT id FROM changed)) SELECT id FROM changed"
        )
        if not self._server.run(statement, (lease.run_id, lease.token), repeatable=repeatable):
            raise lease_void(lease)

    def runs(self, *, finished_before: float | None = None) -> list[RunEntry]:
        if finished_before is None:
            return self._entries("")
        return self._entries("WHERE finished AND updated_at < %s", float(finished_before))

    def entry(self, run_id: str) -> RunEntry | None:
        return next(iter(self._entries("WHERE run_id = %s", run_id)), None)

    def _entries(self, condition: str, *values: object) -> list[RunEntry]:
        return [
            RunEntry(*row) for row in self._server.read(f"SELECT {_ENTRY} FROM {{schema}}.runs {condition}", values)
        ]

    def label(self, labels: Sequence[tuple[Lease, Label]]) -> None:
        if labels:
            rows = [(lease.run_id, lease.token, *label) for lease, label in labels]
            self._server.run(_LABEL, _columns(rows))

    def unfinished_runs(
        self,
        *,
        labels: Collection[str] | None = None,
        run_ids: Collection[str] | None = None,
        due_by: float | None = None,
    ) -> list[tuple[RunEntry, Label]]:
        conditions = {
            " AND label = ANY(%s)": None if labels is None else list(labels),
            " AND run_id = ANY(%s)": None if run_ids is None else list(run_ids),
            " AND due <= %s": due_by,
        }
        given = {condition: value for condition, value in conditions.items() if value is not None}
        statement = f"SELECT {_ENTRY}, label, due, detail FROM {{schema}}.runs WHERE NOT finished{''.join(given)}"
        return [(RunEntry(*row[:4]), Label(*row[4:])) for row in self._server.read(statement, list(given.values()))]

    def finished_runs(self, limit: int | None) -> list[tuple[str, float]]:
        return self._server.read(
            "SELECT run_id, updated_at FROM {schema}.runs WHERE finished ORDER BY updated_at DESC LIMIT %s", (limit,)
        )

    def put_blob(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        otherwise = "NOTHING" if if_absent else "UPDATE SET data = excluded.data"
        statement = f"INSERT INTO {{schema}}.blobs VALUES (%s, %b) ON CONFLICT (key) DO {otherwise} RETURNING true"
        return bool(self._server.run(statement, (key, data), repeatable=not if_absent, size=len(data)))

    def get_blob(self, key: str) -> bytes | None:
        rows = self._server.read("SELECT data FROM {schema}.blobs WHERE key = %s", (key,), size=_READ_ALLOWANCE)
        return rows[0][0] if rows else None

    def blob_keys(self, prefix: str) -> list[str]:
        # The range is for the index, which a prepared LIKE or starts_with() would not use.
        statement = "SELECT key FROM {schema}.blobs WHERE key >= %s AND key < %s ORDER BY key"
        return [key for (key,) in self._server.read(statement, (prefix, prefix + "\U0010ffff"))]

    def delete_blobs(self, keys: Sequence[str]) -> None:
        if keys:
            self._server.run("DELETE FROM {schema}.blobs WHERE key = ANY(%s)", (list(keys),))

    def shared_limits(self) -> SharedLimits:
        return PostgresLimits(self._server)

    def close(self) -> None:
        self._server.close()
