"""What a retry, a hedge or a fallback finds: wrapped errors, half-read files, other loops and slow clean-ups."""

import asyncio
import gzip
import io
import logging
import tempfile
from types import SimpleNamespace
from unittest.mock import AsyncMock

import anyio
import pytest
from starlette.datastructures import UploadFile

import agentguard as ag
from tests.support import run_really, virtual


def caused(error, cause):
    error.__cause__ = cause
    return error


async def calls_made(error, **options):
    calls = []

    @ag.step(idempotent=True, attempts=2, **options)
    async def flaky():
        calls.append(1)
        raise error

    await asyncio.gather(flaky(), return_exceptions=True)
    return len(calls)


@pytest.mark.parametrize(
    "retry_on", [None, ConnectionError, lambda error: isinstance(error, ConnectionError)], ids=["none", "type", "rule"]
)
@virtual
async def test_causes_and_groups_count(retry_on):
    lost = ConnectionResetError
    for error, calls in [
        (caused(RuntimeError(), caused(ValueError(), lost())), 2),
        (ExceptionGroup("", [lost(), ExceptionGroup("", [caused(RuntimeError(), lost())])]), 2),
        (caused(RuntimeError(), ExceptionGroup("", [lost()])), 2),
        (ExceptionGroup("", [lost(), ValueError()]), 1),
        (caused(RuntimeError(), caused(ag.StoreError(), lost())), 1),
        (caused(lost(), ag.SpendExceeded()), 1),
    ]:
        assert await calls_made(error, retry_on=retry_on) == calls, error


@virtual
async def test_an_error_that_causes_itself_is_classified():
    error = ValueError()
    assert await calls_made(caused(error, ExceptionGroup("", [error]))) == 1


@virtual
async def test_wrapping_an_exhausted_error_does_not_multiply_retries():
    calls = []

    @ag.step(idempotent=True)
    async def inner():
        calls.append(1)
        raise ConnectionError

    @ag.step(idempotent=True)
    async def outer():
        try:
            await inner()
        except ConnectionError as error:
            raise RuntimeError from error

    with pytest.raises(RuntimeError):
        await outer()
    assert len(calls) == 4


def temporary_file():
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    file.write(b"abc")
    file.seek(0)
    return file


def past_its_header():
    file = io.BytesIO(b"header:abc")
    file.seek(7)
    return file


def flaky_reader(read, **options):
    seen = []

    @ag.step(idempotent=True, **options)
    async def upload(source):
        seen.append(read(source))
        if len(seen) == 1:
            raise ConnectionResetError

    return upload, seen


@pytest.mark.parametrize(
    "make", [temporary_file, past_its_header, lambda: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"abc")))]
)
@virtual
async def test_a_file_is_rewound_for_a_retry(make):
    upload, seen = flaky_reader(lambda files: files["report"][1].read())
    with make() as file:
        await upload(source={"report": ("name", file)})
    assert seen == [b"abc", b"abc"]


@virtual
async def test_a_web_frameworks_upload_is_rewound():
    upload, seen = flaky_reader(lambda source: source.file.read())
    await upload(UploadFile(io.BytesIO(b"abc")))
    assert seen == [b"abc", b"abc"]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: iter([1, 2]), list),
        (lambda: (number for number in [1, 2]), next),
        (lambda: map(str, [1, 2]), list),
        (io.BytesIO, lambda file: file.write(b"half")),
        (io.BytesIO, lambda file: file.close()),
        (lambda: SimpleNamespace(file=io.BytesIO(b"abc")), lambda job: job.file.read()),
        (lambda: SimpleNamespace(rows=(number for number in [1, 2])), lambda job: list(job.rows)),
    ],
)
@virtual
async def test_what_cannot_be_rewound_is_not_retried(make, use):
    upload, seen = flaky_reader(use)
    with pytest.raises(ConnectionResetError):
        await upload(make())
    assert len(seen) == 1


@pytest.mark.parametrize("make", [lambda: iter([1]), lambda: (number for number in [1]), AsyncMock])
@virtual
async def test_an_iterator_that_was_not_touched_is_retried(make):
    upload, seen = flaky_reader(lambda source: None)
    await upload(make())
    assert len(seen) == 2


@virtual
async def test_a_fallback_gets_the_whole_file_and_no_hedge_shares_it():
    seen = []

    @ag.step(idempotent=True, attempts=1, timeout=5, hedge=1, fallback=lambda error, file: file.read())
    async def upload(file):
        seen.append(file.read())
        await anyio.sleep(60)

    assert (await upload(io.BytesIO(b"abc")), seen) == (b"abc", [b"abc"])


@pytest.mark.parametrize("backend", ["asyncio", "uvloop", "trio"])
def test_a_breaker_and_the_retry_quota_hold_across_event_loops(backend):
    calls = []

    async def down():
        calls.append(1)
        raise ConnectionError

    def calls_in(loops, **options):
        calls.clear()
        step = ag.step(down, idempotent=True, fallback=lambda error: None, **options)
        for _ in range(loops):
            run_really(backend, step)
        return len(calls)

    assert calls_in(6, attempts=1, breaker=ag.Breaker(failures=2, recovery=3600)) == 2
    assert calls_in(20, attempts=20, backoff=0) < 150


@pytest.mark.parametrize("nested", [False, True])
def test_a_slow_cleanup_leaves_the_fallback_its_time_and_still_finishes(nested):
    done = []

    async def remove():
        await anyio.sleep(3)
        done.append(anyio.current_time())

    async def work():
        ag.cleanup(remove)
        await anyio.sleep(3600)

    async def slow_answer(error):
        await anyio.sleep(0.8)
        return "so far"

    inner = ag.step(work)

    async def around():
        await inner()

    async def main():
        with ag.budget(10) as scope:
            return await ag.step(around if nested else work, fallback=slow_answer)(), scope.elapsed

    answer, elapsed = ag.testing.run(main)
    assert (answer, done) == ("so far", [12]) and elapsed < 10


@pytest.mark.parametrize("asked", [False, True])
def test_the_log_holds_an_errors_text_only_when_asked(caplog, asked):
    def fail(*_):
        raise ValueError("sec" + "ret")

    @ag.step(timeout=1, fallback=lambda error: None)
    async def job():
        ag.cleanup(fail)
        await anyio.sleep(5)

    ag.configure(log_error_text=asked)
    with caplog.at_level(logging.DEBUG, "agentguard"), ag.subscribe(fail):
        ag.testing.run(job)
    failures = [record for record in caplog.records if "ValueError" in record.getMessage()]
    assert len(failures) == 3 and not any(record.exc_info for record in failures)
    assert ("secret" in caplog.text) is asked
