"""Which steps share what they learn."""

import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import agentguard as ag
from agentguard.scheduling import promise, promise_scan
from agentguard.testing import run
from tests.learning.helpers import around, call_each, rows, seed, steady_rows


class Cache:
    @ag.step(timeout=ag.learned(120))
    async def fetch(self, seconds):
        await anyio.sleep(seconds)


class Crawler:
    @ag.step(timeout=ag.learned(120))
    async def fetch(self, seconds):
        await anyio.sleep(seconds)


def test_two_functions_of_one_name_learn_apart_and_keep_the_name(store):
    async def main():
        await call_each(Cache().fetch, around(0.05, 300))
        assert await call_each(Crawler().fetch, around(20, 50)) == 0
        assert await call_each(Cache().fetch, [20]) == 1
        assert (await promise(Crawler().fetch, 0)).expected == pytest.approx(20, rel=0.1)
        assert (await promise_scan(Crawler().fetch, [0], concurrency=1)).expected == pytest.approx(20, rel=0.1)

    run(main)
    assert {row.task for row in rows()} == {"fetch"}


def test_history_without_an_origin_serves_the_first_function_of_its_name(store):
    seed(steady_rows("fetch", 10))
    assert run(call_each, Cache().fetch, [100]) == 1
    assert run(call_each, Crawler().fetch, [100]) == 0


def test_a_given_name_is_shared():
    async def main():
        await call_each(Cache().fetch.with_options(name="get"), around(10, 150))
        return await call_each(Crawler().fetch.with_options(name="get"), [100])

    assert run(main) == 1


SCRIPT = """
import anyio, agentguard as ag

@ag.step(timeout=ag.learned(120))
async def fetch():
    limit = ag.remaining()
    await anyio.sleep({seconds})
    return limit

async def main():
    print(round([await fetch() for _ in range(100)][0]))

if __name__ == "__main__":
    ag.testing.run(main)
"""


def test_scripts_that_share_a_store_learn_apart_whether_run_or_imported(store):
    def first_limit(*arguments):
        return int(subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout)

    Path("cache.py").write_text(SCRIPT.format(seconds=0.05))
    Path("crawler.py").write_text(SCRIPT.format(seconds=20))
    assert first_limit("cache.py") == first_limit("crawler.py") == 120
    assert 20 < first_limit("-c", "import crawler; crawler.ag.testing.run(crawler.main)") < 60
    assert first_limit("-m", "cache") == 1
