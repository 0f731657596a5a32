"""The behaviour that agentguard relies on in a store, as pytest tests.

Subclass ``StoreConformance`` under a name that pytest collects, and give it a ``store`` fixture that is empty.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import pytest

from agentguard._base.errors import RunLocked, StoreError
from agentguard._stores.protocol import Append, BulkRenewal, Label, Lease, RunIndex, Store

T = TypeVar("T")

_LONG = 600.0
_AWKWARD = ["a", "A", "a/b", "a%2Fb", "a:b", "../a", ".", "a b+c", "a*", "a_", "'\";--", "{a}", "naïve-日本-🙂", "a\nb"]


def _add(store: Store, lease: Lease, position: int, *records: bytes) -> Exception | None:
    [answer] = store.append([Append(lease, position, records)])
    return answer


def _lapsed(store: Store, run_id: str) -> Lease:
    lease = store.acquire(run_id, "first", 0.05)
    deadline = time.monotonic() + 30
    while _owner(store, run_id) is not None:
        assert time.monotonic() < deadline, "the lease never ran out"
        time.sleep(0.02)
    return lease


def _owner(store: Store, run_id: str) -> str | None:
    entry = store.entry(run_id)
    assert entry is not None
    return entry.owner


def _race(count: int, work: Callable[[int], T]) -> list[T]:
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


def _assert_void(store: Store, lease: Lease, position: int) -> None:
    before = store.entry(lease.run_id), store.read(lease.run_id)
    assert isinstance(_add(store, lease, position, b"stale"), RunLocked)
    for refused in (lambda lease: store.renew(lease, _LONG), store.clear, store.delete):
        with pytest.raises(RunLocked):
            refused(lease)
    store.release(lease, finished=True)
    assert (store.entry(lease.run_id), store.read(lease.run_id)) == before


class _Leases:
    def test_a_new_store_is_empty(self, store: Store) -> None:
        assert (store.runs(), store.entry("run"), store.read("run")) == ([], None, [])
        assert (store.blob_keys(""), store.get_blob("key")) == ([], None)

    def test_a_held_run_is_refused_to_everyone(self, store: Store) -> None:
        store.acquire("run", "first", _LONG)
        for owner, replacing in [("second", None), ("first", None), ("second", "third")]:
            with pytest.raises(RunLocked) as refusal:
                store.acquire("run", owner, _LONG, replacing=replacing)
            assert (refusal.value.run_id, refusal.value.owner) == ("run", "first")

    def test_a_named_owner_can_be_replaced_and_is_then_fenced_out(self, store: Store) -> None:
        first = store.acquire("run", "first", _LONG)
        assert _add(store, first, 0, b"one") is None
        second = store.acquire("run", "second", _LONG, replacing="first")
        _assert_void(store, first, 1)
        assert _add(store, second, 1, b"two") is None
        assert store.read("run") == [b"one", b"two"]

    def test_a_lease_that_ran_out_can_be_taken(self, store: Store) -> None:
        first = _lapsed(store, "run")
        store.acquire("run", "second", _LONG)
        _assert_void(store, first, 0)

    def test_a_lease_that_ran_out_unnoticed_still_writes_and_renews(self, store: Store) -> None:
        lease = _lapsed(store, "run")
        assert _add(store, lease, 0, b"late") is None
        store.renew(lease, _LONG)
        assert _owner(store, "run") == "first"

    def test_a_released_lease_is_void_even_if_its_owner_returns(self, store: Store) -> None:
        lease = store.acquire("run", "first", _LONG)
        store.release(lease, finished=False)
        _assert_void(store, lease, 0)
        again = store.acquire("run", "first", _LONG)
        assert again.token != lease.token and not again.created
        _assert_void(store, lease, 0)

    def test_a_stale_owner_stays_out_after_the_run_is_cleared_or_deleted(self, store: Store) -> None:
        first = store.acquire("run", "first", _LONG)
        second = store.acquire("run", "second", _LONG, replacing="first")
        assert _add(store, second, 0, b"one") is None
        store.clear(second)
        _assert_void(store, first, 0)
        store.delete(second)
        _assert_void(store, first, 0)
        _assert_void(store, second, 0)
        store.acquire("run", "first", _LONG)
        _assert_void(store, first, 0)

    def test_one_of_many_contenders_wins(self, store: Store) -> None:
        def contend(number: int) -> bool:
            try:
                store.acquire("run", f"owner-{number}", _LONG, replacing="first")
            except RunLocked:
                return False
            return True

        assert sum(_race(6, contend)) == 1
        store.delete(store.acquire("run", "last", _LONG, replacing=_owner(store, "run")))
        store.acquire("run", "first", _LONG)
        assert sum(_race(6, contend)) == 1

    def test_a_takeover_sees_exactly_what_the_old_owner_was_told_is_written(self, store: Store) -> None:
        first = store.acquire("run", "first", _LONG)

        def write_until_refused() -> int:
            for position in range(40):
                started = time.monotonic()
                if (answer := _add(store, first, position, b"%d" % position)) is not None:
                    assert isinstance(answer, RunLocked)
                    return position
                # The gaps grow until a takeover fits in one, however slow the store or the machine is.
                time.sleep(min(5.0, (time.monotonic() - started + 0.001) * (1.5**position - 1)))
            raise AssertionError("the old owner was never refused")

        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(write_until_refused)
            while len(store.read("run")) < 3 and not writing.done():
                time.sleep(0.001)
            store.acquire("run", "second", _LONG, replacing="first")
            inherited = store.read("run")
            assert inherited == [b"%d" % position for position in range(writing.result())] == store.read("run")

    def test_runs_are_listed_with_their_state(self, store: Store) -> None:
        store.acquire("held", "first", _LONG)
        for run_id in ("finished", "unfinished", "resumed"):
            store.release(store.acquire(run_id, "first", _LONG), finished=run_id != "unfinished")
        store.acquire("resumed", "second", _LONG)
        entries = {entry.run_id: entry for entry in store.runs()}
        assert {run_id: (entry.finished, entry.owner) for run_id, entry in entries.items()} == {
            "held": (False, "first"),
            "finished": (True, None),
            "unfinished": (False, None),
            "resumed": (False, "second"),
        }
        finished = entries["finished"]
        assert store.entry("finished") == finished
        assert abs(finished.updated_at - time.time()) < 120
        assert store.runs(finished_before=finished.updated_at + 60) == [finished]
        assert store.runs(finished_before=finished.updated_at - 0.01) == []


class _Journals:
    def test_records_come_back_in_order_and_unchanged(self, store: Store) -> None:
        lease = store.acquire("run", "first", _LONG)
        writes = [[b""], [bytes(range(256)), b"\0"], [], [b"x" * 1_500_000], [b"%d" % n for n in range(10_000)], [b"z"]]
        expected: list[bytes] = []
        for records in writes:
            assert _add(store, lease, len(expected), *records) is None
            expected += records
        store.release(lease, finished=True)
        assert store.read("run") == expected

    def test_a_write_sent_twice_lands_once(self, store: Store) -> None:
        lease = store.acquire("run", "first", _LONG)
        for position, records in [(0, [b"a", b"b"]), (0, [b"a", b"b"]), (2, [b"c"]), (0, [b"a", b"b"])]:
            assert _add(store, lease, position, *records) is None
        assert store.read("run") == [b"a", b"b", b"c"]

    def test_any_other_write_at_the_wrong_position_is_refused(self, store: Store) -> None:
        lease = store.acquire("run", "first", _LONG)
        assert _add(store, lease, 0, b"a") is None
        for position, records in [(0, [b"other"]), (0, [b"a", b"b"]), (2, [b"gap"])]:
            assert isinstance(_add(store, lease, position, *records), StoreError)
        assert store.read("run") == [b"a"]

    def test_each_write_of_a_batch_gets_its_own_answer(self, store: Store) -> None:
        leases = [store.acquire(f"run-{number}", "first", _LONG) for number in range(3)]
        assert store.append([]) == []
        assert store.append([Append(lease, 0, [lease.run_id.encode()]) for lease in leases]) == [None] * 3
        store.release(leases[1], finished=False)
        before, refused, after = store.append([Append(lease, 1, [b"more"]) for lease in leases])
        assert (before, type(refused), after) == (None, RunLocked, None)
        assert [store.read(lease.run_id) for lease in leases] == [[b"run-0", b"more"], [b"run-1"], [b"run-2", b"more"]]

    def test_clearing_and_deleting_touch_one_run(self, store: Store) -> None:
        kept, lease = store.acquire("run-kept", "first", _LONG), store.acquire("run", "first", _LONG)
        large = b"x" * 200_000
        assert store.append([Append(kept, 0, [large]), Append(lease, 0, [large, b"old"])]) == [None, None]
        store.clear(lease)
        assert store.read("run") == []
        assert _add(store, lease, 0, b"new", large) is None
        assert store.read("run") == [b"new", large]
        store.delete(lease)
        assert (store.entry("run"), store.read("run"), store.read("run-kept")) == (None, [], [large])
        assert [entry.run_id for entry in store.runs()] == ["run-kept"]

    def test_any_text_is_a_run_id(self, store: Store) -> None:
        run_ids = [*_AWKWARD, "long" * 250, "long" * 250 + "er"]
        for run_id in run_ids:
            assert _add(store, store.acquire(run_id, run_id, _LONG), 0, run_id.encode()) is None
        assert [store.read(run_id) for run_id in run_ids] == [[run_id.encode()] for run_id in run_ids]
        assert {entry.run_id: entry.owner for entry in store.runs()} == {run_id: run_id for run_id in run_ids}

    def test_threads_renew_and_write_at_once(self, store: Store) -> None:
        leases = [store.acquire(f"run-{number}", "first", _LONG) for number in range(3)]

        def work(number: int) -> None:
            for position in range(8):
                if number < 3:
                    assert _add(store, leases[number], position, bytes([position])) is None
                else:
                    store.renew(leases[number - 3], _LONG)

        _race(6, work)
        assert [store.read(lease.run_id) for lease in leases] == [[bytes([position]) for position in range(8)]] * 3

    def test_closing_loses_neither_data_nor_leases(self, store: Store) -> None:
        store.close()
        lease = store.acquire("run", "first", _LONG)
        assert _add(store, lease, 0, b"a") is None
        store.close()
        assert _add(store, lease, 1, b"b") is None
        assert store.read("run") == [b"a", b"b"]


class _Blobs:
    def test_a_blob_is_replaced_whole(self, store: Store) -> None:
        for data in (b"small", bytes(range(251)) * 10_000, b""):
            assert store.put_blob("key", data) is True
            assert store.get_blob("key") == data
        assert store.blob_keys("") == ["key"]

    def test_one_of_many_writers_creates_a_blob(self, store: Store) -> None:
        created = _race(6, lambda number: store.put_blob("key", bytes([number]), if_absent=True))
        assert sum(created) == 1
        assert store.get_blob("key") == bytes([created.index(True)])
        assert store.put_blob("key", bytes([created.index(True)]), if_absent=True) is False

    def test_blobs_are_listed_by_a_literal_prefix_and_deleted(self, store: Store) -> None:
        store.acquire("a", "first", _LONG)
        for key in _AWKWARD:
            store.put_blob(key, key.encode())
        assert [store.get_blob(key) for key in _AWKWARD] == [key.encode() for key in _AWKWARD]
        for prefix in ("", "a", "a/", "a%", "a*", "a_", "naïve-日", "missing"):
            assert store.blob_keys(prefix) == sorted(key for key in _AWKWARD if key.startswith(prefix))
        store.delete_blobs([])
        store.delete_blobs([*_AWKWARD[1:], "missing"])
        assert (store.blob_keys(""), store.get_blob("a/b"), _owner(store, "a")) == (["a"], None, "first")


def _having(store: Store, method: str) -> object:
    if not hasattr(store, method):
        pytest.skip(f"{method} is optional, and this store has none")
    return store


class _Optional:
    def test_leases_are_renewed_together(self, store: Store) -> None:
        bulk = cast(BulkRenewal, _having(store, "renew_all"))
        lapsed, void = _lapsed(store, "lapsed"), store.acquire("void", "first", _LONG)
        store.release(void, finished=False)
        assert bulk.renew_all([(void, _LONG), (lapsed, _LONG)]) == [False, True]
        assert (_owner(store, "void"), _owner(store, "lapsed")) == (None, "first")

    def test_a_label_is_its_owners_and_lasts_until_the_next_owner(self, store: Store) -> None:
        index = cast(RunIndex, _having(store, "label"))
        assert (index.unfinished_runs(), index.finished_runs(None)) == ([], [])
        lease, label = store.acquire("run", "first", _LONG), Label("parked", 1.5, "naïve")
        index.label([(lease, label)])
        store.release(lease, finished=False)
        index.label([(lease, Label("stale"))])
        assert index.unfinished_runs() == [(store.entry("run"), label)]
        store.acquire("run", "second", _LONG)
        assert index.unfinished_runs(labels=[""]) == [(store.entry("run"), Label())]

    def test_runs_are_selected_by_label_id_and_time(self, store: Store) -> None:
        index = cast(RunIndex, _having(store, "label"))
        labels = {"a": Label("x", 5.0), "b": Label("x", 9.0), "c": Label("y"), "older": Label("x"), "newer": Label()}
        leases = [store.acquire(run_id, "first", _LONG) for run_id in labels]
        index.label([(lease, labels[lease.run_id]) for lease in leases])
        for lease in leases:
            store.release(lease, finished=len(lease.run_id) > 1)
        selections = [
            index.unfinished_runs(labels=["x", "z"]),
            index.unfinished_runs(labels=[]),
            index.unfinished_runs(run_ids=["c", "older", "missing"]),
            index.unfinished_runs(labels=["x", "y"], due_by=5.0),
        ]
        assert [sorted(entry.run_id for entry, _ in found) for found in selections] == [["a", "b"], [], ["c"], ["a"]]
        times = {entry.run_id: entry.updated_at for entry in store.runs()}
        assert index.finished_runs(None) == [("newer", times["newer"]), ("older", times["older"])]
        assert index.finished_runs(1) == [("newer", times["newer"])]


class StoreConformance(_Leases, _Journals, _Blobs, _Optional):
    """Every test that a store must pass."""
