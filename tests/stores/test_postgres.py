import os
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from agentguard.stores import Append, CorruptData, StoreError, open_store
from agentguard_postgres.store import PostgresStore
from tests.stores.servers import postgres_url as postgres_url


@pytest.fixture
def sql(postgres_url):
    server, _, schema = postgres_url.partition("?schema=")
    with psycopg.connect(server, autocommit=True) as connection:
        yield lambda statement: connection.execute(
            statement.replace("{schema}", f'"{schema}"').replace("{name}", schema)
        )


def test_reading_creates_nothing_and_many_may_create_at_once(postgres_url, sql):
    assert open_store(postgres_url).runs() == []
    assert not sql("SELECT FROM pg_namespace WHERE nspname = '{name}'").rowcount
    stores = [PostgresStore(postgres_url) for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(lambda store: store.acquire(str(id(store)), "owner", 60).created, stores))
    assert len(open_store(postgres_url).runs()) == 6
    for store in stores:
        store.close()


def test_other_tables_and_later_versions_are_refused(postgres_url, sql):
    sql("CREATE SCHEMA {schema}; CREATE TABLE {schema}.runs ()")
    with pytest.raises(StoreError, match="another program's table 'runs'"):
        PostgresStore(postgres_url).put_blob("key", b"")
    sql("CREATE TABLE {schema}.agentguard_version AS SELECT 2 AS version")
    with pytest.raises(CorruptData, match="schema version 2"):
        PostgresStore(postgres_url).runs()


def test_a_missing_record_is_corrupt_data(postgres_url, sql):
    store = open_store(postgres_url)
    store.append([Append(store.acquire("audit", "owner", 60), 0, [b"a", b"b"])])
    sql("DELETE FROM {schema}.records WHERE position = 1")
    with pytest.raises(CorruptData, match="'audit'"):
        store.read("audit")


def test_a_refusal_comes_at_once_and_holds_no_password(postgres_url):
    store = open_store(postgres_url.replace("postgres@", "nobody:hunter2@") + "&timeout=600")
    with pytest.raises(StoreError, match="does not exist") as refused:
        store.runs()
    assert refused.value.__context__ is None
    assert "hunter2" not in f"{store.url} {store!r} {traceback.format_exception_only(refused.value)}"


def test_a_server_that_goes_silent_is_a_store_error(postgres_url, sql):
    store = open_store(postgres_url + "&timeout=2&application_name=silenced")
    store.put_blob("key", b"a")
    [(backend,)] = sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'silenced'").fetchall()
    os.kill(backend, signal.SIGSTOP)
    try:
        with pytest.raises(StoreError, match="timeout"):
            store.entry("run")
    finally:
        os.kill(backend, signal.SIGCONT)
    assert store.get_blob("key") == b"a"
    store.close()


def test_commits_reach_the_disk_whatever_the_default(postgres_url, sql):
    store = open_store(postgres_url + "&options=-c%20synchronous_commit%3Doff")
    store.put_blob("key", b"")
    sql("ALTER TABLE {schema}.blobs ADD setting text DEFAULT current_setting('synchronous_commit')")
    store.put_blob("other", b"")
    assert sql("SELECT setting FROM {schema}.blobs WHERE key = 'other'").fetchall() == [("on",)]
    store.close()
