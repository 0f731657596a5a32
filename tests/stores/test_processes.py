"""One store shared by real processes."""

import signal

from agentguard.stores import Append, open_store
from tests.stores.processes import finish, python, start
from tests.stores.servers import shared_store_url as shared_store_url

OPEN = """
        import itertools, os, sys, threading
        from agentguard.stores import Append, open_store
        store = open_store(sys.argv[1])
"""


def test_an_owner_paused_past_its_lease_cannot_write_when_it_wakes(shared_store_url):
    code = """
        lease = store.acquire("run", "first", 0.2)
        print(store.append([Append(lease, 0, [b"first"])]), flush=True)
        input()
        print(type(store.append([Append(lease, 1, [b"stale"])])[0]).__name__)
    """
    first = start(OPEN + code, shared_store_url)
    try:
        assert first.stdout.readline() == "[None]\n"
        first.send_signal(signal.SIGSTOP)
        store = open_store(shared_store_url)
        while store.entry("run").owner:
            pass
        lease = store.acquire("run", "second", 60)
        first.stdin.write("\n")
    finally:
        first.send_signal(signal.SIGCONT)
    assert finish(first) == "RunLocked"
    assert store.append([Append(lease, 1, [b"second"])]) == [None]
    assert store.read("run") == [b"first", b"second"]


def test_a_killed_writer_loses_nothing_that_it_was_told_is_written(shared_store_url):
    code = """
        lease = store.acquire("run", "first", 60)
        for position in itertools.count(0, 2):
            assert store.append([Append(lease, position, [b"%d" % position * 5000] * 2)]) == [None]
            print(position + 2, flush=True)
    """
    writer = start(OPEN + code, shared_store_url)
    lines = [writer.stdout.readline() for _ in range(20)]
    writer.kill()
    confirmed = int([*lines, *writer.stdout][-1])
    writer.communicate()
    store = open_store(shared_store_url)
    store.acquire("run", "second", 60, replacing="first")
    records = store.read("run")
    assert len(records) in (confirmed, confirmed + 2)
    assert records == [b"%d" % (position // 2 * 2) * 5000 for position in range(len(records))]


def test_parent_and_forked_children_all_keep_their_writes(shared_store_url):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def write(run_id, count):
            lease = store.acquire(run_id, run_id, 60)
            for position in range(count):
                assert store.append([Append(lease, position, [b"x"])]) == [None]

        write("before", 1)
        busy = threading.Thread(target=write, args=("parent", 40))
        busy.start()
        children = []
        for number in range(3):
            if child := os.fork():
                children.append(child)
            else:
                write(f"child-{number}", 10)
                os._exit(0)
        busy.join()
        store.close()
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
    """
    python(OPEN + code, shared_store_url)
    store = open_store(shared_store_url)
    lengths = {entry.run_id: len(store.read(entry.run_id)) for entry in store.runs()}
    assert lengths == {"before": 1, "parent": 40, "child-0": 10, "child-1": 10, "child-2": 10}


def test_a_store_still_works_while_the_interpreter_exits(shared_store_url):
    code = """
        import atexit
        atexit.register(store.put_blob, "last", b"words")
        store.put_blob("first", b"")
    """
    python(OPEN + code, shared_store_url)
    assert open_store(shared_store_url).get_blob("last") == b"words"
