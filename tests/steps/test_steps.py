import asyncio
import functools
import inspect
import sys
import threading
import time

import anyio
import pydantic
import pytest

import agentguard as ag
from tests.support import (
    eventually,
    kinds,
    on_real_backends,
    on_virtual_backends,
    run_really,
    run_script,
    run_virtually,
    virtual,
)


async def hang(*_):
    await anyio.sleep_forever()


def test_the_wrapper_is_a_coroutine_function_with_the_same_face():
    def search(query: str, limit: int = 3) -> list[str]:
        """Search."""
        return [query] * limit

    for wrapped in (ag.step(search), ag.step(timeout=1)(search).with_options(timeout=2)):
        assert inspect.iscoroutinefunction(wrapped)
        assert inspect.signature(wrapped) == inspect.signature(search)
        assert (wrapped.__name__, wrapped.__doc__) == ("search", "Search.")
        assert asyncio.run(wrapped("a", limit=2)) == ["a", "a"]


@virtual
async def test_methods_are_steps_with_variants():
    class Client(pydantic.BaseModel):
        host: str

        @ag.step(timeout=9, fallback=lambda error, self, path: f"no {self.host}")
        async def get(self, path: str):
            await anyio.sleep(5)
            return self.host + path

        @ag.step
        @classmethod
        def kind(cls):
            return cls.__name__

    client = Client(host="a")
    assert inspect.iscoroutinefunction(client.get)
    assert list(inspect.signature(client.get).parameters) == ["path"]
    assert await client.get("/x") == await Client.get(client, "/x") == "a/x"
    assert await client.get.with_options(timeout=1)("/x") == "no a"
    assert await Client.kind.with_options(timeout=1)() == "Client"


@virtual
async def test_partials_and_callable_objects_are_steps():
    class Tool:
        async def __call__(self, x):
            return x

    assert await ag.step(Tool())(1) == 1
    assert await ag.step(functools.partial(pow, 2))(3) == 8


@pytest.mark.parametrize(
    "options",
    [
        {"attempts": 3},
        {"hedge": 1},
        {"retry_on": ValueError},
        {"timeout": -1},
        {"timeout": float("nan")},
        {"idempotent": True, "attempts": 0},
        {"idempotent": True, "retry_on": "ValueError"},
        {"idempotent": 1},
        {"fallback": "cached"},
        {"isolate": "thread"},
        {"stall": 5},
        {"pool": 4},
        {"breaker": "on"},
        {"size": 10},
        {"timout": 5},
    ],
)
def test_bad_options_are_refused_at_once_by_name(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        ag.step(**options)


@pytest.mark.parametrize("option", ["timeout", "idle"])
@virtual
async def test_each_limit_fires(option):
    with pytest.raises(ag.BudgetExceeded) as caught:
        await ag.step(hang, **{option: 0.1})()
    assert (caught.value.path, caught.value.limit, anyio.current_time()) == ("hang", 0.1, 0.1)


@virtual
async def test_of_three_parallel_tools_two_results_are_kept():
    @ag.step(timeout=3)
    async def tool(seconds):
        await anyio.sleep(seconds)
        return seconds

    first, second, third = await asyncio.gather(tool(1), tool(2), tool(99), return_exceptions=True)
    assert (first, second, type(third)) == (1, 2, ag.BudgetExceeded)


@pytest.mark.parametrize(("seconds", "reserve", "stops_at"), [(10, None, 9), (100, None, 98), (10, 4, 6), (3, 4, 0)])
@virtual
async def test_a_step_with_a_fallback_stops_ahead_of_the_deadline(seconds, reserve, stops_at, events):
    step = ag.step(hang, reserve=reserve, fallback=lambda error, item: f"no {item}")
    with ag.budget(seconds):
        assert await step("x") == "no x"
    assert anyio.current_time() == stops_at
    assert kinds(events) == ["timeout", "degraded"]


@virtual
async def test_fallbacks_are_tried_in_order_even_if_one_hangs():
    def broken(error):
        raise KeyError

    with ag.budget(10):
        assert await ag.step(hang, fallback=[broken, hang, lambda error: error.path])() == "hang"


@virtual
async def test_a_fallback_hides_no_other_error():
    @ag.step(fallback=lambda error: "hidden")
    async def buggy():
        raise KeyError

    with pytest.raises(KeyError):
        await buggy()


@virtual
async def test_no_fallback_runs_once_an_enclosing_budget_has_expired():
    step = ag.step(hang, reserve=0, fallback=lambda error: pytest.fail("ran"))
    with pytest.raises(ag.BudgetExceeded), ag.budget(5):
        task = asyncio.create_task(step())
        await anyio.sleep_forever()
    with pytest.raises(ag.BudgetExceeded):
        await task


@pytest.mark.parametrize("ending", ["returns", "raises", "times out", "is cancelled"])
@virtual
async def test_clean_up_runs_however_a_step_ends(ending):
    cleaned = []

    async def remove(name):
        await anyio.sleep(1)
        cleaned.append(name)

    @ag.step(timeout=5)
    async def work():
        ag.cleanup(cleaned.append, "first")
        ag.cleanup(hang, timeout=2)
        ag.cleanup(lambda: 1 / 0)
        ag.cleanup(remove, "last")
        if ending == "raises":
            raise KeyError
        if ending != "returns":
            await hang()

    with anyio.move_on_after(1 if ending == "is cancelled" else 60):
        await asyncio.gather(work(), return_exceptions=True)
    await anyio.sleep(10)
    assert cleaned == ["last", "first"]


@on_real_backends
def test_a_plain_step_sees_the_time_left_and_frees_its_caller(backend, events):
    release, seen = threading.Event(), []

    @ag.step(timeout=0.3)
    def blocked():
        seen.append(ag.remaining())
        release.wait(30)
        try:
            ag.check()
        except ag.BudgetExceeded as error:
            seen.append(error.path)

    with pytest.raises(ag.BudgetExceeded):
        run_really(backend, blocked)
    assert ag.stray_threads() >= 1
    assert "stray" in kinds(events)
    release.set()
    eventually(lambda: len(seen) == 2)
    assert 0 < seen[0] <= 0.3
    assert seen[1] == "blocked"


def test_hundreds_of_stray_threads_starve_nothing_are_capped_and_do_not_delay_exit():
    code, output = run_script(
        """
        import asyncio, logging, time
        import agentguard as ag
        logging.disable()
        started = []
        def hang():
            started.append(1)
            time.sleep(3600)
        async def main():
            calls = [asyncio.create_task(ag.step(hang)()) for _ in range(300)]
            while len(started) < 300:
                await asyncio.sleep(0.01)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            print(ag.stray_threads(), await ag.step(lambda: "works")(), await asyncio.to_thread(str, "too"))
            ag.configure(max_stray_threads=300)
            print(await ag.step(hang, fallback=lambda error: type(error).__name__)())
        asyncio.run(main())
        """
    )
    assert (code, output) == (0, "300 works too\nTooManyStrays\n")


@virtual
async def test_a_retry_beside_its_own_stray_is_reported_and_the_stray_is_cleaned_up(events):
    release, cleaned, calls = threading.Event(), [], []

    @ag.step(idempotent=True, timeout=0.5, backoff=0)
    def slow_once():
        calls.append(1)
        if len(calls) == 1:
            release.wait(30)
            ag.cleanup(cleaned.append, "late")

    await slow_once()
    assert any(event.kind == "stray" and event.overlaps_retry for event in events)
    release.set()
    with anyio.fail_after(3000):
        while not cleaned:
            await asyncio.to_thread(time.sleep, 0.01)
            await anyio.sleep(1)


@virtual
async def test_the_virtual_clock_waits_for_real_threads():
    for _ in range(6):
        await ag.step(time.sleep, timeout=3600)(0.05)
    assert 0.25 <= anyio.current_time() < 60


def test_the_virtual_clock_gives_up_on_a_hung_thread():
    release = threading.Event()
    with pytest.raises(ag.BudgetExceeded):
        ag.testing.run(ag.step(release.wait, timeout=3600), patience=0.05)
    release.set()


def test_an_isolated_task_frees_its_caller_and_is_then_ended(events):
    ended = []

    @ag.step(timeout=1, isolate="task")
    async def stubborn():
        try:
            while True:
                try:
                    await anyio.sleep(60)
                except asyncio.CancelledError:
                    continue
        finally:
            ended.append(anyio.current_time())

    async def main():
        with pytest.raises(ag.BudgetExceeded):
            await stubborn()
        assert anyio.current_time() == pytest.approx(1.01)
        await anyio.sleep(1)
        assert len(asyncio.all_tasks()) == 1

    ag.testing.run(main)
    assert ended == [pytest.approx(1.51)]
    assert kinds(events) == ["timeout", "stray"]


@on_virtual_backends
def test_an_isolated_task_passes_on_results_errors_and_the_deadline(backend):
    @ag.step(timeout=5, isolate="task")
    async def divide(by, pause=1):
        await anyio.sleep(pause)
        return ag.remaining() / by

    async def main():
        assert await divide(2) == pytest.approx(2)
        with pytest.raises(ZeroDivisionError):
            await divide(0)
        with pytest.raises(ag.BudgetExceeded):
            await divide(1, 60)

    run_virtually(backend, main)


def test_importing_the_package_loads_nothing_heavy():
    code, output = run_script(
        """
        import sys
        from agentguard import budget, step
        assert "typing_extensions" not in sys.modules  # It comes with anyio's locks and task groups.
        from agentguard import resumable, scan
        heavy = {"httpx", "numpy", "onnxruntime", "opentelemetry", "psutil", "tenacity"}
        print(sorted(heavy & sys.modules.keys()))
        """
    )
    assert (code, output) == (0, "[]\n")


def test_a_method_that_is_a_step_equals_itself():
    class Tools:
        @ag.step
        async def search(self): ...

    one, other = Tools(), Tools()
    assert one.search in {one.search} and one.search != other.search


def test_steps_nested_too_deep_end_in_a_recursion_error():
    @ag.step(idempotent=True, timeout=60)
    async def descend():
        await descend()

    with pytest.raises(RecursionError):
        asyncio.run(descend())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once before Python 3.14")
def test_annotations_may_name_what_does_not_exist_yet():
    source = """
        import asyncio
        import agentguard as ag

        class Node:
            @ag.step
            async def link(self, other: Node, unknown: OnlyForTypeCheckers = None) -> int:
                return 1

        async def main():
            async with ag.resumable("run"):
                print(await Node().link(None))

        asyncio.run(main())
    """
    assert run_script(source) == (0, "1\n")


def test_the_signature_of_step_shows_every_option():
    options = list(inspect.signature(ag.step).parameters)[1:]
    assert options == list(ag.steps.StepOptions.__annotations__)
    assert all(f"    {option}: " in ag.step.__doc__ for option in options)


@on_real_backends
def test_a_failure_that_comes_too_late_for_its_fallback_is_the_budgets_expiry(backend):
    @ag.step(fallback=lambda error: pytest.fail("the fallback ran after the deadline"))
    async def dawdle():
        eventually(lambda: scope.expired)
        raise ConnectionError("no route")

    async def main():
        with scope:
            await dawdle()

    scope = ag.budget(1, name="research", optional=True)
    run_really(backend, main)
    assert scope.timings.cut
