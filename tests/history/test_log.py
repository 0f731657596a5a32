import base64
import math
import random
import threading
import time

import numpy as np
import pytest

import agentguard as ag
from agentguard._history import writer as log
from agentguard._history.segments import format as segments
from agentguard._history.segments import index as archive
from agentguard._history.segments.compaction import Compactor
from agentguard.prediction.history import History, HistoryRow, history_for
from agentguard.stores.codec import seal
from tests.history.helpers import START, Meddled, count, finish, numbers, python, record, row, stored


def fail(*_):
    raise ag.StoreError("the disk is full")


def test_every_field_comes_back(store):
    full = HistoryRow(
        START + 0.25, "扫描\udc80", 0.125, "timeout", "shop-7", 12.5, {"a": 1.5, "b": "eu", "c": True}, math.inf,
        "idle", "retry", "audit/scan", 2, "run-1", -3, 0.7, 1.0, 2.0, "model", "gpu", 0.5, True,
    )  # fmt: skip
    record(store, [full, row(1)])
    assert stored(store) == [full, row(1)]
    assert [type(value) for value in stored(store)[0]] == [type(value) for value in full]


def test_a_store_has_one_shared_history(store, shared):
    assert history_for(store) is history_for(store)
    assert history_for(store) is not history_for(shared)


def test_odd_values_do_not_cost_other_rows(store, caplog):
    odd = row(1, tenant=7, size=np.int64(3), features={"n": np.float32(2), "gone": None, "list": [1]})
    record(store, [row(0), odd, row(2, size="big"), row(3, duration=math.nan), None, row(4)])
    assert stored(store) == [row(0), row(1, tenant="7", size=3, features={"n": 2, "list": "[1]"}), row(4)]
    assert len(caplog.records) == 1


def test_recent_goes_by_start_and_not_by_when_a_row_was_stored(store):
    record(store, map(row, range(100, 200)))
    record(store, map(row, range(100)))
    assert numbers(History(store).recent(10)) == list(range(190, 200))


def test_a_busy_task_does_not_crowd_out_a_rare_one(store):
    record(store, [row(n, "nightly" if n < 30 else "busy") for n in range(20_000)])
    assert numbers(History(store).recent(1000)) == [*range(30), *range(19_030, 20_000)]


def test_small_segments_are_merged(store):
    history = History(store)
    for n in range(300):
        history.add(row(n))
        history.flush()
    assert len(archive.entries(store)) < 30
    assert numbers(stored(store)) == list(range(300))


def test_history_is_bounded_by_count_and_keeps_a_rare_tasks_rows(store):
    ag.configure(history_rows=2000)
    record(store, [row(n, "nightly") for n in range(5)])
    for start in range(5, 9005, 150):
        record(store, map(row, range(start, start + 150)))
        assert count(store) <= 2000
    kept = numbers(stored(store))
    assert len(kept) > 1900
    assert kept == [*range(5), *range(9005 - len(kept) + 5, 9005)]


def test_a_follower_gets_what_others_add_and_not_its_own(store):
    mine = History(store)
    record(store, [row(0)])
    recent, follower = mine.follow(recent=10)
    mine.add(row(1))
    mine.flush()
    record(store, [row(2)])
    assert (recent, follower.poll(), follower.poll()) == ([row(0)], [row(2)], [])


def test_a_follower_loses_nothing_to_a_failing_store(store):
    flaky = Meddled(store)
    _, follower = History(flaky).follow()
    record(store, [row(0)])
    record(store, [row(1)])
    flaky.hooks["after_get_blob"] = lambda _: flaky.hooks.update(before_get_blob=fail)
    with pytest.raises(ag.StoreError):
        follower.poll()
    flaky.hooks.clear()
    assert numbers(follower.poll()) == [0, 1]


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_read_once_whatever_happens_between_two_store_calls(store, seed):
    """Compactors and a follower are interrupted at random by writers and by other compactors, and sometimes die."""
    chance = random.Random(seed)
    written = []

    def write():
        rows = [row(len(written) + n) for n in range(chance.randint(1, 5))]
        written.extend(rows)
        archive.write(store, segments.build(log.as_columns(rows), archive.new_first_id()))

    def interrupt(*_):
        if chance.random() < 0.1:
            write()
            Compactor(store).tidy(None)

    def maybe_die(*_):
        interrupt()
        if chance.random() < 0.3:
            raise KeyError

    _, follower = History(Meddled(store, before_get_blob=interrupt)).follow()
    followed = []
    for _ in range(150):
        write()
        Compactor(Meddled(store, before_put_blob=interrupt, before_delete_blobs=maybe_die)).tidy(None)
        if chance.random() < 0.2:
            followed += follower.poll()
    expected = list(written)
    followed += follower.poll()
    assert sorted(followed)[: len(expected)] == expected
    assert stored(store) == written


def test_spare_copies_do_not_count_against_the_bound(store):
    segment = segments.build(log.as_columns([row(n) for n in range(100, 500)]), 1)
    record(store, map(row, range(100)))
    for _ in range(3):
        archive.write(store, segment)
    Compactor(store).tidy(1000)
    assert numbers(stored(store)) == list(range(500))
    assert len(archive.entries(store)) == 2


def test_seen_ids_behave_as_a_set():
    chance = random.Random(1)
    for _ in range(200):
        seen, plain = archive.Seen(), set()
        for _ in range(12):
            start = chance.randrange(40)
            end = start + chance.randint(1, 8)
            fresh = [start + n for low, high in seen.add([(start, end)]) for n in range(low, high)]
            assert fresh == [n for n in range(start, end) if n not in plain]
            plain.update(range(start, end))


def test_processes_write_and_compact_at_once(shared):
    _, follower = History(shared).follow()
    source = """
        for n in range(120):
            history_for(store).add(HistoryRow(n, sys.argv[2], 1.0))
            assert history_for(store).flush()
    """
    writers = [python(source, shared.url, name) for name in "abc"]
    followed = []
    while any(writer.poll() is None for writer in writers):
        followed += follower.poll()
        time.sleep(0.01)
    for writer in writers:
        finish(writer)
    expected = [HistoryRow(n, name, 1.0) for n in range(120) for name in "abc"]
    assert sorted(followed + follower.poll()) == sorted(stored(shared)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_a_damaged_segment_is_skipped_with_a_warning(store, caplog, seed):
    record(store, [row(0)])
    record(store, [row(1)])
    key = archive.entries(store)[0].key
    blob = bytearray(store.get_blob(key))
    blob[random.Random(seed).randrange(len(blob))] ^= 1 << seed % 8
    store.put_blob(key, bytes(blob))
    assert stored(store) == [row(1)]
    assert key in caplog.text


def test_an_unreadable_segment_is_left_alone_and_does_not_stop_compaction(store):
    key = archive.SegmentKey(1, 1, "later").key
    store.put_blob(key, seal(b"\x94\x02\x01\x90\x80"))
    for n in range(20):
        record(store, [row(n)])
    assert numbers(stored(store)) == list(range(20))
    assert store.get_blob(key) and len(archive.entries(store)) < 10


def test_a_broken_store_is_logged_once_and_its_rows_wait_in_a_bounded_buffer(store, caplog, monkeypatch):
    monkeypatch.setattr(log, "BUFFER_ROWS", 100)
    broken = Meddled(store, before_put_blob=fail)
    history = History(broken)
    for n in range(1000):
        history.add(row(n))
        if n % 100 == 0:
            assert not history.flush()
    assert [each.getMessage().count("the disk is full") for each in caplog.records] == [1]
    broken.hooks.clear()
    assert history.flush()
    assert numbers(stored(store)) == [0, *range(900, 1000)]


def test_a_write_that_landed_and_failed_is_not_counted_twice(store):
    unsure = Meddled(store, after_put_blob=fail)
    history = History(unsure)
    history.add(row(0))
    assert not history.flush()
    unsure.hooks.clear()
    assert history.flush()
    assert stored(store) == [row(0)]


def test_adding_does_not_wait_for_a_store_that_hangs(store):
    released = threading.Event()
    history = History(Meddled(store, before_put_blob=lambda *_: released.wait()))
    for n in range(20_000):
        history.add(row(n))
    assert not history.flush(0.05)
    released.set()
    assert history.flush()
    assert count(store) == 20_000


def test_the_writer_works_unasked_ends_when_idle_and_comes_back(store, monkeypatch):
    monkeypatch.setattr(log, "_INTERVAL", 0.05)
    history = History(store)
    for n in range(2):
        before = set(threading.enumerate())
        history.add(row(n))
        (writer,) = set(threading.enumerate()) - before
        writer.join(60)
        assert not writer.is_alive()
        assert count(store) == n + 1


def test_rows_are_written_at_exit_without_numpy(shared):
    source = """
        import atexit
        atexit.register(lambda: print("numpy" in sys.modules))
        history_for(store).add(HistoryRow(1, "last", 1.0))
    """
    assert finish(python(source, shared.url)) == "False\n"
    assert count(shared) == 1


def test_a_store_that_hangs_does_not_hold_up_exit(shared):
    source = """
        type(store).put_blob = lambda *args: time.sleep(1000)
        history_for(store).add(HistoryRow(1, "last", 1.0))
    """
    assert finish(python(source, shared.url)) == ""


def test_a_forked_worker_writes_its_own_rows_and_not_its_parents(shared):
    source = """
        import multiprocessing
        history = history_for(store)
        _, follower = history.follow()
        history.add(HistoryRow(1, "parent", 1.0))
        worker = multiprocessing.get_context("fork").Process(target=history.add, args=[HistoryRow(2, "child", 1.0)])
        worker.start()
        worker.join()
        print([row.task for row in follower.poll()])
    """
    assert finish(python(source, shared.url)) == "['child']\n"
    assert [each.task for each in stored(shared)] == ["parent", "child"]


def test_a_segment_of_format_1_can_be_read(store):
    written = (
        "AYfwazuUAQKRkgUH3gAVqnN0YXJ0ZWRfYXSUwKFkwsQQAAAAoANg2kEAAECgA2DaQaR0YXNrlJKkc2Nhbqbmiavmj4+hQsLEAgABqGR1cmF0"
        "aW9ulMChZMLECAAAAAAAAPA/p291dGNvbWWUkqJva6d0aW1lb3V0oULCxAIAAaZ0ZW5hbnSUkqF0wKFCwsQCAAGkc2l6ZZTAoWTCxAgAAAAA"
        "AAD4f6hmZWF0dXJlc5SSxAyBoW7LP/AAAAAAAADAoULCxAIAAaVsaW1pdJTAoWTCxBAAAAAAAAD4fwAAAAAAAPA/pWNhdXNllJGgoULCxAEA"
        "pmFjdGlvbpSRoKFCwsQBAKVzdGFnZZSRoKFCwsQBAKdhdHRlbXB0lMChZMLECAAAAAAAAPA/pnJ1bl9pZJSRwKFCwsQBAKhwcmlvcml0eZTA"
        "oWTCxAgAAAAAAAAAAKRsb2FklMChZMLECAAAAAAAAPh/o3A1MJTAoWTCxAgAAAAAAAD4f6NwOTWUwKFkwsQIAAAAAAAA+H+mc291cmNllJGg"
        "oULCxAEApHBvb2yUkcChQsLEAQCmd2FpdGVklMChZMLECAAAAAAAAAAApmhlZGdlZJTAoWTCxAgAAAAAAAAAAA=="
    )
    store.put_blob("history/1/rows/01770000000000000-2-abc", base64.b64decode(written))
    assert stored(store) == [row(0, tenant="t", features={"n": 1}), row(1, "扫描", outcome="timeout", limit=1)]
