"""The stores that released versions wrote open whole, and go on."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import redis

import agentguard as ag
from agentguard import runs
from agentguard.stores import open_store
from tests.stores import released_runs
from tests.stores.released_runs import RUN_IDS, session, unsqueeze
from tests.stores.servers import BUCKET
from tests.stores.servers import redis_url as redis_url
from tests.stores.servers import s3_url as s3_url

COPIES = json.loads((released_runs.FOLDER / "runs-0.1.0.json").read_text())


@pytest.fixture(params=COPIES)
def old_url(request):
    ag.configure(keep_finished_runs=float("inf"))
    copy = {name: unsqueeze(text) for name, text in COPIES[request.param].items()}
    if request.param == "sqlite":
        Path("store.db").write_bytes(copy["store.db"])
        return "sqlite:///store.db"
    url = request.getfixturevalue(f"{request.param}_url")
    parts = urlsplit(url)
    options = {name: value for name, [value] in parse_qs(parts.query).items()}
    if request.param == "redis":
        for key, dump in copy.items():
            redis.Redis(parts.hostname, parts.port).restore(f"{options['prefix']}:{key}", 0, dump)
    else:
        client = released_runs.s3_client(options["endpoint_url"])
        for key, data in copy.items():
            client.put_object(Bucket=BUCKET, Key=f"{parts.path[1:]}/{key}", Body=data)
    return url


def test_old_runs_have_states_and_resume_with_no_call_made_again(old_url):
    assert {entry.run_id: entry.state for entry in runs.list_runs(store=old_url)} == {name: name for name in RUN_IDS}
    assert open_store(old_url).get_blob("models/a key") == b"blob"
    [call] = runs.inspect_run("unsettled", store=old_url).unsettled
    runs.settle("unsettled", call.id, result="shipped 7", store=old_url)
    released_runs.ran.clear()
    for run_id in RUN_IDS:
        assert asyncio.run(session(run_id, old_url)) == ([40_000] * 3, "shipped 7")
    assert (released_runs.ran, len(runs.list_runs(state="finished", store=old_url))) == ([], 4)


def test_an_old_run_that_is_cancelled_gets_a_record_that_the_old_version_refuses(old_url):
    runs.cancel("failed", store=old_url)
    assert [record[0] for record in open_store(old_url).read("failed")[-2:]] == [1, 2]
    with pytest.raises(ag.RunCancelled):
        asyncio.run(session("failed", old_url))


@pytest.mark.parametrize("old_url", ["sqlite"], indirect=True)
def test_an_old_sqlite_file_is_migrated_by_writing_and_not_by_reading(old_url):
    def version():
        with closing(sqlite3.connect("store.db")) as connection:
            return connection.execute("PRAGMA user_version").fetchone()[0]

    assert (len(runs.list_runs(store=old_url)), version()) == (4, 1)
    runs.retry("failed", store=old_url)
    assert (len(runs.list_runs(state="interrupted", store=old_url)), version()) == (2, 2)
