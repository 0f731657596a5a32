import asyncio
import functools
import itertools

import anyio
import pytest

import agentguard as ag
from tests.support import on_real_backends, on_virtual_backends, run_really, run_virtually, virtual


@ag.step(idempotent=True)
async def wait(seconds, factor=1):
    await anyio.sleep(abs(seconds))
    if seconds < 0:
        raise ValueError(seconds)
    return seconds * factor


@on_virtual_backends
def test_results_are_split_and_in_input_order(backend):
    async def main():
        with ag.budget(10) as scope:
            return await ag.scan(wait, [3, -1, 60, 1, 61, 2], concurrency=2), scope.elapsed

    result, elapsed = run_virtually(backend, main)
    assert result.done == [(3, 3), (1, 1)]
    assert [(item, type(error)) for item, error in result.failed] == [(-1, ValueError)]
    assert (result.pending, result.complete, elapsed) == ([60, 61, 2], False, pytest.approx(9))


@on_real_backends
def test_a_plain_step_is_scanned(backend):
    result = run_really(backend, lambda: ag.scan(ag.step(abs), range(-50, 0)))
    assert (result.done, result.complete) == ([(n, -n) for n in range(-50, 0)], True)


@virtual
async def test_an_unsized_source_is_drawn_lazily():
    source = itertools.count(1)
    with ag.budget(5):
        result = await ag.scan(wait, source, concurrency=2, reserve=1.5)
    assert ([item for item, _ in result.done], result.pending, next(source)) == ([1, 2], [3, 4], 5)


@virtual
async def test_an_async_source_that_is_cut_off_is_not_complete():
    async def source():
        yield 1
        await anyio.sleep_forever()

    with ag.budget(5):
        result = await ag.scan(wait, source())
    assert (result.done, result.pending, result.complete) == ([(1, 1)], [], False)


@virtual
async def test_with_no_time_or_no_items_nothing_starts():
    assert (await ag.scan(wait, [])).complete
    with ag.budget(1):
        assert (await ag.scan(wait, [0, 0], reserve=5)).pending == [0, 0]


@virtual
async def test_items_with_a_fallback_are_not_all_degraded_at_the_deadline():
    with ag.budget(10):
        result = await ag.scan(wait.with_options(fallback=lambda error, item: "gave up"), [60] * 100, concurrency=2)
    assert (result.done, len(result.pending)) == ([(60, "gave up")] * 2, 98)


@pytest.mark.parametrize("function", [functools.partial(wait, factor=2), lambda item: wait(item, 2)])
@virtual
async def test_a_step_can_be_given_more_arguments(function):
    progress = []
    result = await ag.scan(function, [1, 2], on_progress=lambda *counts: progress.append(counts))
    assert (result.done, progress) == ([(1, 2), (2, 4)], [(1, 2), (2, 2)])


@virtual
async def test_mistakes_are_plain_errors():
    def broken():
        yield 1
        raise KeyError

    with pytest.raises(KeyError):
        await ag.scan(wait, broken())
    with pytest.raises(TypeError, match="@step"):
        await ag.scan(abs, [1])
    with pytest.raises(TypeError, match="items"):
        await ag.scan(wait, "abc")
    with pytest.raises(ValueError, match="concurrency"):
        await ag.scan(wait, [1], concurrency=0)


@virtual
async def test_the_time_of_every_item_is_accounted_for():
    with ag.budget(name="scan") as scope:
        await ag.scan(wait, [1, 2, 3, 4], concurrency=4)
    assert str(scope.timings) == "scan 4 s\n└─ wait 10 s (4 calls)"


@virtual
async def test_an_item_that_meets_a_cancelled_future_fails_alone():
    async def fetch(item):
        if item == 1:
            shared = asyncio.Future()
            shared.cancel()
            await shared

    result = await ag.scan(fetch, range(10), concurrency=2)
    assert (len(result.done), [item for item, _ in result.failed]) == (9, [1])


def test_ctrl_c_on_trio_is_not_wrapped_in_a_group():
    async def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_really("trio", lambda: ag.scan(interrupted, [1]))
