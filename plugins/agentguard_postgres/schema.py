"""The tables, and how a schema is recognised and set up."""

from typing import Any

import psycopg
from psycopg import sql

from agentguard.stores import CorruptData, StoreError

VERSION = 1

# `length` is in no index and the pages have room to spare, so the update that each append makes stays on its page.
_TABLES = f"""
    CREATE TABLE {{schema}}.runs (
        id bigint GENERATED ALWAYS AS IDENTITY,
        run_id text COLLATE "C" PRIMARY KEY,
        token text,
        owner text,
        expires double precision NOT NULL,
        finished boolean NOT NULL DEFAULT false,
        updated_at double precision NOT NULL,
        length integer NOT NULL DEFAULT 0,
        label text NOT NULL DEFAULT '',
        due double precision,
        detail text NOT NULL DEFAULT ''
    ) WITH (fillfactor = 80);
    CREATE INDEX finished_runs ON {{schema}}.runs (updated_at) WHERE finished;
    CREATE INDEX unfinished_runs ON {{schema}}.runs (label, due) WHERE NOT finished;
    CREATE TABLE {{schema}}.records (run bigint, position integer, data bytea NOT NULL, PRIMARY KEY (run, position));
    CREATE TABLE {{schema}}.blobs (key text COLLATE "C" PRIMARY KEY, data bytea NOT NULL);
    CREATE TABLE {{schema}}.limits (name text COLLATE "C" PRIMARY KEY, data bytea NOT NULL);
    CREATE TABLE {{schema}}.agentguard_version AS SELECT {VERSION} AS version;
"""


def is_set_up(connection: psycopg.Connection[Any], schema: str, url: str) -> bool:
    """Tell our tables from none, and refuse any others."""
    found = connection.execute(
        "SELECT tablename FROM pg_tables WHERE schemaname = %s"
        " AND tablename IN ('agentguard_version', 'runs', 'records', 'blobs')",
        (schema,),
    ).fetchall()
    if not found:
        return False
    if ("agentguard_version",) not in found:
        raise StoreError(f"{url} has another program's table {found[0][0]!r}: give agentguard a ?schema= of its own")
    query = sql.SQL("SELECT max(version) FROM {}.agentguard_version").format(sql.Identifier(schema))
    [(version,)] = connection.execute(query).fetchall()
    if version != VERSION:
        raise CorruptData(f"{url} has schema version {version}, and this agentguard reads {VERSION}: upgrade it")
    return True


def set_up(connection: psycopg.Connection[Any], schema: str, url: str) -> None:
    name = sql.Identifier(schema)
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", (f"agentguard {schema}",))
        if is_set_up(connection, schema, url):
            return
        # IF NOT EXISTS would need the right to create schemas even where an administrator has made this one.
        if not connection.execute("SELECT FROM pg_namespace WHERE nspname = %s", (schema,)).rowcount:
            connection.execute(sql.SQL("CREATE SCHEMA {}").format(name))
        connection.execute(sql.SQL(_TABLES).format(schema=name))
