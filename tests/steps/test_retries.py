import asyncio
import itertools

import anyio
import httpx
import pytest

import agentguard as ag
from tests.support import kinds, on_virtual_backends, run_virtually, virtual


def failing(*errors, **options):
    """An idempotent step that raises each error in turn, and then returns. It lists when it was called."""
    times, remaining = [], iter(errors)

    @ag.step(idempotent=True, **options)
    async def flaky():
        times.append(anyio.current_time())
        if error := next(remaining, None):
            raise error
        return "ok"

    return flaky, times


def status(code, **headers):
    request = httpx.Request("GET", "http://127.0.0.1/")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(code, headers=headers))


@on_virtual_backends
def test_waits_double_with_jitter(backend, events):
    flaky, times = failing(*[ConnectionError()] * 3)
    assert run_virtually(backend, flaky) == "ok"
    for (earlier, later), nominal in zip(itertools.pairwise(times), [1, 2, 4], strict=True):
        assert 0.75 * nominal <= later - earlier <= 1.25 * nominal
    assert [event.attempt for event in events] == [1, 2, 3]


@pytest.mark.parametrize(
    ("error", "calls"),
    [
        (ConnectionResetError(), 2),
        (httpx.ConnectError(""), 2),
        (httpx.ReadTimeout(""), 2),
        (ExceptionGroup("", [ConnectionError()]), 2),
        *[(status(code), 2) for code in (408, 429, 500, 503)],
        (status(404), 1),
        (httpx.UnsupportedProtocol(""), 1),
        (ValueError(), 1),
        (FileNotFoundError(), 1),
        (TimeoutError(), 2),
    ],
)
@virtual
async def test_only_passing_errors_are_retried(error, calls):
    flaky, times = failing(error)
    await asyncio.gather(flaky(), return_exceptions=True)
    assert len(times) == calls


@pytest.mark.parametrize("retry_on", [KeyError, (KeyError, OSError), lambda error: isinstance(error, KeyError)])
@virtual
async def test_retry_on_replaces_the_list(retry_on):
    flaky, times = failing(KeyError(), status(500), retry_on=retry_on)
    with pytest.raises(httpx.HTTPStatusError):
        await flaky()
    assert len(times) == 2


@virtual
async def test_a_step_that_is_not_idempotent_runs_once():
    calls = []

    @ag.step
    async def pay():
        calls.append(1)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await pay()
    assert calls == [1]


@virtual
async def test_attempts_and_waits_together_stay_inside_the_budget():
    calls = []

    @ag.step(idempotent=True, timeout=0.4, attempts=3, backoff=0.05, retry_on=BaseException)
    async def silent():
        calls.append(1)
        await anyio.sleep_forever()

    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(1, name="run"):
        await silent()
    assert (caught.value.path, anyio.current_time(), len(calls)) == ("run", 1, 3)


@virtual
async def test_a_wait_that_cannot_fit_is_not_begun():
    error = ConnectionError()
    flaky, _ = failing(error)
    with ag.budget(0.3), pytest.raises(ConnectionError) as caught:
        await flaky()
    assert (caught.value, anyio.current_time()) == (error, 0)


@pytest.mark.parametrize(("seconds", "result", "times"), [(10, "ok", [0, 5]), (2, "stale", [0])])
@virtual
async def test_retry_after_is_honoured_if_it_fits(seconds, result, times):
    flaky, called = failing(status(429, **{"Retry-After": "5"}), fallback=lambda error: "stale")
    with ag.budget(seconds):
        assert await flaky() == result
    assert (called, anyio.current_time()) == (times, times[-1])


@pytest.mark.parametrize("value", ["soon", "nan", "-4", "Wed, 21 Oct 2015 07:28:00 GMT"])
@virtual
async def test_a_useless_retry_after_leaves_the_backoff(value):
    flaky, times = failing(status(503, **{"Retry-After": value}))
    await flaky()
    assert 0.75 <= times[1] <= 1.25


@virtual
async def test_exhausted_retries_are_not_multiplied_by_enclosing_steps():
    inner, times = failing(*[ConnectionError() for _ in range(99)])

    @ag.step(idempotent=True)
    async def outer():
        await inner()

    with pytest.raises(ConnectionError):
        await outer()
    assert len(times) == 4


@virtual
async def test_an_attempt_that_started_an_effect_is_not_retried():
    paid = []

    @ag.step
    async def pay():
        paid.append(1)

    @ag.step(idempotent=True)
    async def middle():
        await pay()

    @ag.step(idempotent=True)
    async def checkout():
        await middle()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await checkout()
    assert paid == [1]


@virtual
async def test_attempts_share_a_key_and_hand_on_their_partial_result():
    seen = []

    @ag.step(idempotent=True, timeout=1)
    async def crawl():
        pages = ag.last_partial() or 0
        seen.append((ag.idempotency_key(), pages))
        ag.heartbeat(partial=pages + 1)
        await anyio.sleep(0 if pages == 2 else 5)

    await crawl()
    await crawl()
    assert [pages for _, pages in seen] == [0, 1, 2] * 2
    assert [len({key for key, _ in part}) for part in (seen[:3], seen)] == [1, 2]


@virtual
async def test_an_outage_does_not_become_a_storm():
    flaky, times = failing(*[ConnectionError() for _ in range(4000)])
    await asyncio.gather(*[flaky() for _ in range(1000)], return_exceptions=True)
    assert 1000 < len(times) < 1100


@virtual
async def test_retries_that_help_are_not_rationed():
    failed = set()

    @ag.step(idempotent=True)
    async def once(item):
        if item not in failed:
            failed.add(item)
            raise ConnectionError

    assert (await ag.scan(once, range(1000), concurrency=500)).complete


@on_virtual_backends
def test_a_hedge_wins_and_the_loser_is_cancelled(backend):
    durations, ended = iter([60, 1]), []

    @ag.step(idempotent=True, hedge=2)
    async def fetch():
        seconds = next(durations)
        ag.cleanup(note, seconds)
        await anyio.sleep(seconds)
        return seconds

    async def note(seconds):
        ended.append(seconds)

    async def main():
        with ag.budget() as scope:
            return await fetch(), scope.elapsed

    assert run_virtually(backend, main) == (1, 3)
    assert ended == [1, 60]


@virtual
async def test_a_quick_call_is_not_hedged_and_a_quick_failure_does_not_wait_for_one():
    flaky, times = failing(ValueError(), hedge=5)
    with pytest.raises(ValueError):
        await flaky()
    assert (await flaky(), times) == ("ok", [0, 0])


@virtual
async def test_an_effect_inside_a_hedged_step_is_an_error():
    @ag.step
    async def pay():
        pytest.fail("started")

    @ag.step(idempotent=True, hedge=1)
    async def checkout():
        await pay()

    with pytest.raises(RuntimeError, match="hedge"):
        await checkout()


@virtual
async def test_a_breaker_goes_straight_to_the_fallback_and_probes_for_recovery(events):
    flaky, times = failing(
        *[ConnectionError() for _ in range(3)],
        attempts=1,
        breaker=ag.Breaker(failures=2, recovery=10),
        fallback=lambda error: type(error).__name__,
    )
    results = []
    for pause in (0, 0, 0, 10, 0, 10, 0):
        await anyio.sleep(pause)
        results.append(await flaky())
    assert results == [*["ConnectionError"] * 2, "BreakerOpen", "ConnectionError", "BreakerOpen", "ok", "ok"]
    assert times == [0, 0, 10, 20, 20]
    assert [event.open for event in events if event.kind == "breaker"] == [True, False]


@virtual
async def test_a_failing_subscriber_does_not_fail_the_work(events):
    flaky, _ = failing(ConnectionError())
    with ag.subscribe(lambda event: 1 / 0):
        assert await flaky() == "ok"
    assert kinds(events) == ["retry"]


@virtual
async def test_an_error_object_that_is_raised_again_is_retried_again():
    flaky, times = failing(*[ConnectionError()] * 8)
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await flaky()
    assert len(times) == 8
