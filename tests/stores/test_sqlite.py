import os
import random
import shutil
import sqlite3
import stat
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from agentguard._stores.sqlite import SQLiteStore, blobs, database, journals
from agentguard.stores import Append, CorruptData, RunLocked, StoreError, open_store
from agentguard.stores.codec import seal, unseal
from tests.stores.processes import finish, python, start
from tests.support import eventually

URL = "sqlite:///store.db"


def write(store, run_id, *records):
    lease = store.acquire(run_id, "owner", 600)
    for position, record in enumerate(records):
        assert store.append([Append(lease, position, [record])]) == [None]
    return lease


def sql(statement):
    with closing(sqlite3.connect("store.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_reading_a_store_that_does_not_exist_creates_nothing():
    store = open_store()
    assert [store.read("run"), store.runs(), store.blob_keys(""), store.entry("run")] == [[], [], [], None]
    assert os.listdir() == []


def test_the_default_store_is_private_and_ignored_by_git(program):
    git = program("git")
    subprocess.run([git, "init", "-q"], check=True)
    write(open_store(), "run", b"a")
    folder = Path(".agentguard")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.glob("store.db*"))] == [0o700] + [0o600] * 3
    assert subprocess.check_output([git, "status", "--porcelain"]) == b""


def test_commits_are_synced_to_a_write_ahead_log():
    with database.Database(os.path.abspath("store.db"), 30).transaction() as connection:
        assert connection.execute("SELECT * FROM pragma_journal_mode, pragma_synchronous").fetchall() == [("wal", 2)]


def test_any_file_name_works():
    write(open_store("sqlite:///new folder/50%25 #1?.db"), "run", b"a")
    assert Path("new folder/50%25 #1?.db").exists()


@pytest.mark.parametrize("remove", [lambda: shutil.rmtree(".agentguard"), lambda: os.remove(".agentguard/store.db")])
def test_deleting_the_store_between_runs_starts_afresh(remove):
    store = open_store()
    write(store, "run", b"old")
    assert store.read("run") == [b"old"]
    remove()
    assert store.read("run") == []
    write(store, "run", b"new")
    assert python("from agentguard.stores import *; print(open_store().read('run'))") == "[b'new']"


def test_deleting_the_store_during_a_run_is_noticed():
    store = open_store()
    lease = write(store, "run", b"a")
    shutil.rmtree(".agentguard")
    assert isinstance(eventually(lambda: store.append([Append(lease, 1, [b"b"])])[0]), RunLocked)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("store.db").write_text("my notes\n" * 100), "not a SQLite database"),
        (lambda: sql("CREATE TABLE customers (name)"), "another program's SQLite database"),
    ],
)
def test_another_file_is_refused_and_left_alone(make, message):
    make()
    before = Path("store.db").read_bytes()
    for use in (open_store(URL).read, lambda run_id: write(open_store(URL), run_id)):
        with pytest.raises(StoreError, match=message):
            use("run")
    assert (Path("store.db").read_bytes(), os.listdir()) == (before, ["store.db"])


@pytest.mark.parametrize("url", ["sqlite:///folder", "sqlite:///file/store.db"])
def test_a_path_that_cannot_be_a_database_is_a_store_error(url):
    Path("folder").mkdir()
    Path("file").touch()
    with pytest.raises(StoreError, match="cannot use the store"):
        write(open_store(url), "run")


def test_a_later_schema_is_refused():
    store = open_store(URL)
    write(store, "run", b"a")
    store.close()
    sql("PRAGMA user_version = 3")
    with pytest.raises(CorruptData, match="schema version 3"):
        store.read("run")


@pytest.mark.parametrize("row", [1, 2, 3])
def test_a_missing_record_is_noticed_and_the_run_can_be_cleared(row):
    store = open_store(URL)
    lease = write(store, "audit", b"a", b"b", b"c")
    sql(f"DELETE FROM writes WHERE id = {row}")
    with pytest.raises(CorruptData, match="'audit'"):
        store.read("audit")
    store.clear(lease)
    assert store.read("audit") == []


def test_a_damaged_byte_anywhere_in_the_file_is_never_misread():
    store, rng = open_store(URL), random.Random(4)
    payloads = [rng.randbytes(4) for _ in range(4)]
    store.release(write(store, "payment", *map(seal, payloads, range(4))), finished=True)
    store.close()
    sound, refused = Path("store.db").read_bytes(), 0
    for at in [at for at, byte in enumerate(sound) if byte and not 120 < at < 4096]:
        Path("store.db").write_bytes(sound[:at] + bytes([sound[at] ^ rng.randrange(1, 256)]) + sound[at + 1 :])
        try:
            store.acquire("payment", "owner", 600)
            assert list(map(unseal, store.read("payment"), range(99))) == payloads
        except (CorruptData, StoreError):
            refused += 1
        store.close()
        Path("store.db-wal").unlink(missing_ok=True)
    assert refused > 100


@pytest.mark.parametrize("joins_any_bytes", {False, journals._JOINS_ANY_BYTES})
def test_a_long_journal_is_read_in_pages_on_old_and_new_sqlite(monkeypatch, joins_any_bytes):
    monkeypatch.setattr(journals, "_JOINS_ANY_BYTES", joins_any_bytes)
    records = [b"", b"\0", *(random.Random(size).randbytes(size) for size in range(0, 900_000, 100_000)), b""]
    write(open_store(URL), "run", *records)
    assert open_store(URL).read("run") == records


def test_a_full_disk_is_a_store_error_and_loses_nothing():
    code = """
        import itertools, resource
        from agentguard.stores import *
        store = open_store("sqlite:///store.db")
        lease = store.acquire("run", "owner", 600)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, resource.RLIM_INFINITY))
        try:
            for position in itertools.count():
                assert store.append([Append(lease, position, [bytes(30_000)])]) == [None]
        except StoreError:
            assert len(store.read("run")) == position > 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        print(store.append([Append(lease, position, [b"room again"])]), store.read("run")[position:])
    """
    assert python(code) == "[None] [b'room again']"


def test_a_writer_that_never_lets_go_is_a_store_error():
    store = SQLiteStore("store.db", patience=0.05)
    lease = write(store, "run")
    with closing(sqlite3.connect("store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="stayed busy"):
            store.append([Append(lease, 0, [b"a"])])
        assert store.read("run") == []


def test_eight_processes_create_and_share_files_with_no_lock_error():
    code = """
        import sys
        from agentguard.stores import *
        print(flush=True)
        input()
        for file in range(10):
            store = open_store(f"sqlite:///{file}.db")
            store.runs()
            lease = store.acquire(sys.argv[1], "owner", 600)
            for position in range(50):
                assert store.append([Append(lease, position, [bytes(1000)])]) == [None]
            store.put_blob("shared", bytes(1000))
            store.release(lease, finished=True)
            store.close()
    """
    processes = [start(code, number) for number in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [finish(process) for process in processes] == [""] * 8
    for file in range(10):
        assert [len(open_store(f"sqlite:///{file}.db").read(str(number))) for number in range(8)] == [50] * 8


def test_hundreds_of_runs_share_a_batch():
    store = open_store(URL)
    leases = [store.acquire(str(number), "owner", 600) for number in range(400)]
    store.release(leases[300], finished=False)
    answers = store.append([Append(lease, 0, [lease.run_id.encode()]) for lease in leases])
    assert [number for number, answer in enumerate(answers) if answer] == [300]
    assert [store.read(str(n)) for n in range(400)] == [[b"%d" % n] * (n != 300) for n in range(400)]


def test_journals_are_written_while_a_large_blob_is():
    def in_a_gap(seconds):
        other = threading.Thread(target=store.append, args=([Append(lease, len(seen), [b"a"])],))
        other.start()
        other.join()
        seen.append(store.get_blob("model"))

    seen, store = [], SQLiteStore("store.db", pause=in_a_gap)
    lease = write(store, "run")
    store.put_blob("model", b"old")
    store.put_blob("model", bytes(4 * blobs.CHUNK))
    assert (seen, store.read("run")) == ([b"old"] * 3, [b"a"] * 3)
    assert store.get_blob("model") == bytes(4 * blobs.CHUNK)


def test_deleted_replaced_and_abandoned_data_leaves_no_rows():
    store = open_store(URL)
    store.delete(write(store, "run", b"a", b"b"))
    store.put_blob("model", bytes(10 * blobs.CHUNK))
    assert not store.put_blob("model", bytes(2 * blobs.CHUNK), if_absent=True)
    store.put_blob("model", b"small")
    sql("INSERT INTO blobs (id, size, keep_until) VALUES (99, 1, 1000)")
    sql("INSERT INTO chunks (blob, data) VALUES (99, x'00')")
    store.delete_blobs(["model"])
    assert [sql(f"SELECT * FROM {table}") for table in ("runs", "writes", "blobs", "chunks")] == [[]] * 4


def test_a_file_per_job_does_not_use_up_descriptors():
    code = """
        import resource
        from agentguard.stores import *
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        for job in range(100):
            open_store(f"sqlite:///{job}.db").put_blob("key", b"%d" % job)
        print(open_store("sqlite:///0.db").get_blob("key"))
    """
    assert python(code) == "b'0'"
