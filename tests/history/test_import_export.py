import csv
import io
import random
import signal

import pytest

import agentguard as ag
from agentguard.prediction.history import History, Imported, Table, export_csv, import_file, read_rows
from tests.history.helpers import START, Meddled, count, finish, numbers, python, record, row, stored, write_csv


def runs(numbers, path="runs.csv"):
    return write_csv(path, [(START + n, "scan", 1) for n in numbers])


def export(store, path="out.csv"):
    with open(path, "w", newline="", encoding="utf-8") as out:
        export_csv(Table.load(store), out)
    return path


def test_importing_twice_adds_nothing(store):
    assert import_file(store, runs(range(100))) == Imported(100, 0, 0)
    assert import_file(store, runs(range(100))) == Imported(0, 100, 0)


def test_overlapping_files_add_each_run_once(store):
    import_file(store, runs([0, 1, 1, 2]))
    import_file(store, runs([3, 2, 1, 1, 1]))
    assert numbers(stored(store)) == [0, 1, 2, 3]


def test_rows_that_differ_in_any_input_are_different_runs(store):
    header = ("started_at", "task", "duration_s", "tenant", "size", "outcome", "f_region")
    first = [START, "scan", 1, "a", 1, "ok", "eu"]
    for index, other in enumerate([START + 0.001, "lint", 2, "b", 2, "error", "us", None]):
        changed = [other if place == index else value for place, value in enumerate(first)]
        assert import_file(store, write_csv("one.csv", [changed], header)).added == 1


def test_old_rows_outlast_newer_ones_that_were_stored_earlier(store):
    ag.configure(history_rows=100)
    record(store, map(row, range(90)))
    assert import_file(store, write_csv("old.csv", [("1996-09-30", "scan", n) for n in range(50)])).surplus == 40
    record(store, [row(90)])
    assert sum(each.started_at < 1e9 for each in stored(store)) == 50


def test_a_bad_last_row_imports_nothing(store):
    with pytest.raises(ValueError, match="line 40002"):
        import_file(store, write_csv("bad.csv", [(START, "scan", 1)] * 40_000 + [(START, "scan", "x")]))
    assert store.blob_keys("") == []


def test_no_row_shows_before_the_last_is_written_and_a_failing_store_keeps_none(store):
    visible = []

    def look(key, data):
        visible.append(count(store))
        if len(visible) == 7:
            raise ag.StoreError("the disk is full")

    with pytest.raises(ag.StoreError, match="disk"):
        import_file(Meddled(store, after_put_blob=look), runs(range(40_000)))
    assert set(visible) == {0}
    assert store.blob_keys("") == []


def test_a_killed_import_shows_nothing_and_the_next_clears_it(shared):
    source = """
        from agentguard.prediction.history import import_file
        put = type(store).put_blob
        def put_and_die(self, key, data):
            put(self, key, data)
            if key.endswith(".2"):
                os.kill(os.getpid(), 9)
        type(store).put_blob = put_and_die
        import_file(store, sys.argv[2])
    """
    process = python(source, shared.url, runs(range(40_000)))
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert count(shared) == 0
    assert import_file(shared, "runs.csv").added == count(shared) == 40_000
    assert len(shared.blob_keys("")) == 3


def test_processes_that_import_one_file_at_once_add_it_once(shared):
    source = """
        from agentguard.prediction.history import import_file
        put = type(store).put_blob
        type(store).put_blob = lambda self, key, data: (time.sleep(0.5 * ("rows" in key)), put(self, key, data))
        print(import_file(store, sys.argv[2]).added)
    """
    path = runs(range(20_000))
    added = [int(finish(process)) for process in [python(source, shared.url, path) for _ in range(3)]]
    assert sorted(added) == [0, 0, 20_000]


def test_a_follower_gets_imported_rows(store):
    _, follower = History(store).follow()
    import_file(store, runs(range(3)))
    assert numbers(follower.poll()) == [0, 1, 2]


TEXTS = ["=1+1", "+x", "-x", "@x", "'=x", "'x", "\t=x", " =x", "a,b", 'a"b', "a\nb", "扫描", "007", "true", "NA", "'1"]
TEXTS += ["cafe\u0301", "'a\u00a0b", " padded ", " ", "'"]


@pytest.mark.parametrize("seed", range(5))
def test_an_export_imports_back_whole(store, shared, seed):
    chance = random.Random(seed)

    def text():
        return chance.choice(TEXTS)

    rows = [
        row(n + chance.randrange(8) / 8, text(), duration=chance.random(), outcome="timeout", tenant=text())._replace(
            size=chance.choice([None, 0, 1e22]),
            features=chance.choice([None, {text(): text(), "n": -chance.random(), "flag": False}, {"flag": 0.0}]),
            limit=chance.choice([None, float("inf"), 3]),
            stage=text(),
            run_id=text(),
            priority=chance.randint(-2, 2),
            hedged=chance.random() < 0.5,
        )
        for n in range(200)
    ]
    record(store, rows)
    import_file(shared, export(store))
    assert stored(shared) == rows
    assert repr(stored(shared)) == repr(stored(store))


def test_an_export_adds_nothing_to_its_own_store(store):
    chance = random.Random(0)
    record(store, [row(chance.random(), size=-1, tenant="", features={"n": 1, "a": None}) for _ in range(1000)])
    assert import_file(store, export(store)).added == 0


def test_an_export_is_in_order_of_start(store):
    order = random.Random(0).sample(range(20_000), 20_000)
    record(store, map(row, order))
    assert numbers(read_rows(export(store))) == list(range(20_000))


def test_text_stays_text_in_a_spreadsheet(store):
    record(store, [row(0, text, tenant=text, stage=text, features={"note": text}) for text in TEXTS])
    out = io.StringIO(newline="")
    export_csv(Table.load(store), out)
    cells = [cell for line in csv.reader(io.StringIO(out.getvalue(), newline="")) for cell in line]
    assert "'=1+1" in cells
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


def test_equal_runs_that_were_told_apart_stay_two_through_an_export(store, shared):
    file = write_csv(
        "runs.csv", [(START, "scan", 1, thread) for thread in "ab"], ("started_at", "task", "duration_s", "thread")
    )
    assert import_file(store, file).added == 2
    with open("copy.csv", "w", newline="") as out:
        export_csv(Table.load(store), out)
    assert (import_file(shared, "copy.csv").added, import_file(store, "copy.csv").added) == (2, 0)
