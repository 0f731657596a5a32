import asyncio
import threading
import traceback

import anyio
import pytest

import agentguard as ag
from agentguard import budgets
from tests.support import on_virtual_backends, run_virtually, virtual


def test_a_handle_shows_only_its_documented_names():
    with ag.budget(5) as handle:
        assert budgets.current_budget() == handle
        names = {name for name in dir(handle) if not name.startswith("_")}
    assert {"remaining", "elapsed", "expired", "path", "eta", "timings"} <= names
    assert len(names) <= 10


def test_a_traceback_shows_the_path_that_users_import():
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0):
        pass
    assert traceback.format_exception_only(caught.value)[0].startswith("agentguard.BudgetExceeded: ")


@virtual
async def test_a_decorated_async_function_gets_a_budget_for_each_call():
    @ag.budget(5, name="nap")
    async def nap(seconds):
        await anyio.sleep(seconds)
        return ag.remaining()

    assert [await nap(1), await nap(2)] == [4, 3]
    quick, slow = await asyncio.gather(nap(4), nap(6), return_exceptions=True)
    assert (quick, slow.path, slow.limit) == (1, "nap", 5)


def test_a_decorated_plain_function_stays_in_its_thread():
    @ag.budget(500)
    def look():
        """Its own words."""
        return threading.current_thread(), ag.remaining()

    thread, left = look()
    assert thread is threading.current_thread()
    assert 400 < left <= 500
    assert (look.__name__, look.__doc__) == ("look", "Its own words.")


def test_what_a_budget_cannot_decorate_is_refused():
    def numbers():
        yield 1

    with pytest.raises(TypeError, match="put @step on a generator"):
        ag.budget(1)(numbers)
    with pytest.raises(TypeError, match="no result to return"):
        ag.budget(1, optional=True)(print)


@on_virtual_backends
def test_a_cancelled_budget_raises_its_error_through_optional_budgets_and_fallbacks(backend, events):
    error = ag.RunCancelled("stop")

    @ag.step(idempotent=True, timeout=60, fallback=lambda error: "fallback")
    async def work():
        with ag.budget(30, optional=True):
            await anyio.sleep(20)

    async def cancel(budget):
        await anyio.sleep(3)
        budgets.cancel(budget, error)

    async def main():
        async with anyio.create_task_group() as group:
            with pytest.raises(ag.RunCancelled) as caught, budgets.cancellable() as budget:
                group.start_soon(cancel, budget)
                await work()
        return caught.value, budget.elapsed

    assert run_virtually(backend, main) == (error, 3)
    assert events == []


def test_check_raises_the_error_that_a_budget_was_cancelled_with():
    with pytest.raises(ag.RunCancelled), budgets.cancellable() as budget, ag.budget(60):
        budgets.cancel(budget, ag.RunCancelled())
        ag.check()
    with pytest.raises(ValueError, match="cancellable"), ag.budget(60) as plain:
        budgets.cancel(plain, ag.RunCancelled())
