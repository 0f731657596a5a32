import asyncio
import contextlib
import gc
import math
import pickle
import threading
import time
import warnings
import weakref
from datetime import timedelta

import anyio
import pytest

import agentguard as ag
from tests.support import kinds, on_real_backends, on_virtual_backends, run_really, run_script, run_virtually, virtual


@on_real_backends
def test_a_budget_ends_a_wait_and_names_itself(backend):
    async def main():
        with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(60, name="audit"):
            async with ag.budget(0.05, name="scan"):
                assert anyio.current_effective_deadline() - anyio.current_time() <= 0.0501
                await anyio.sleep(60)
        return caught.value

    error = run_really(backend, main)
    assert (error.path, error.reason, error.limit) == ("audit/scan", "deadline", 0.05)
    assert isinstance(error, TimeoutError)


@virtual
async def test_the_deadline_is_the_earliest_of_seconds_share_and_reserve():
    assert ag.remaining() == math.inf
    with ag.budget(timedelta(seconds=100)):
        await anyio.sleep(20)
        for options, left in [({"share": 0.25}, 20), ({"reserve": 30}, 50), ({"share": 0.5, "reserve": 70}, 10)]:
            with ag.budget(**options):
                assert ag.remaining() == left
        with ag.budget(5, share=0.5), ag.budget(1000):
            assert ag.remaining() == 5


@virtual
async def test_the_clock_starts_on_entry_and_stops_on_exit():
    scope = ag.budget(10)
    await anyio.sleep(60)
    with scope:
        await anyio.sleep(3)
        assert scope.remaining == 7
    await anyio.sleep(60)
    assert (scope.elapsed, scope.expired) == (3, False)
    with pytest.raises(RuntimeError, match="only once"), scope:
        pass


def test_with_no_enclosing_deadline_reserve_does_nothing_and_share_is_an_error():
    with ag.budget(reserve=5):
        assert ag.remaining() == math.inf
        with pytest.raises(ValueError, match="share"), ag.budget(share=0.5):
            pass


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("seconds", -1),
        ("seconds", math.nan),
        ("seconds", "5"),
        ("seconds", True),
        ("share", 0),
        ("share", 1.5),
        ("reserve", -1),
        ("idle", 0),
        ("name", ""),
        ("optional", "yes"),
        ("on_timeout", 3),
    ],
)
def test_bad_options_are_refused_by_name(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        ag.budget(**{option: value})


@on_virtual_backends
@pytest.mark.parametrize("inner", [{"seconds": 10}, {"share": 1}, {"seconds": 99}])
def test_a_tie_belongs_to_the_outer_budget_and_is_never_absorbed(backend, inner):
    hooks = []

    async def main():
        with ag.budget(10, name="outer"):
            with ag.budget(name="inner", optional=True, on_timeout=hooks.append, **inner):
                await anyio.sleep_forever()
            pytest.fail("the inner budget absorbed the outer one's expiry")

    with pytest.raises(ag.BudgetExceeded) as caught:
        run_virtually(backend, main)
    assert (caught.value.path, hooks) == ("outer", [])


def test_time_remains_until_a_budget_has_expired_also_when_only_the_last_bits_differ():
    async def main():
        with ag.budget(0.1 + 0.2) as scope:
            await anyio.sleep(0.3)
            return scope.expired, ag.remaining()

    assert run_virtually("trio", main) == (False, 0.1 + 0.2 - 0.3)


@on_virtual_backends
def test_an_optional_budget_calls_its_hook_and_lets_the_work_go_on(backend, events):
    hooks = []

    async def main():
        with ag.budget(1, name="extra", optional=True, on_timeout=hooks.append) as scope:
            ag.heartbeat(partial="half")
            await anyio.sleep(5)
        return scope

    assert run_virtually(backend, main).expired
    assert [error.partial for error in hooks] == ["half"]
    assert kinds(events) == ["timeout", "degraded"]


@virtual
async def test_an_async_hook_is_awaited():
    seen = []

    async def hook(error):
        await anyio.sleep(1)
        seen.append(error.path)

    async with ag.budget(1, name="slow", optional=True, on_timeout=hook):
        await anyio.sleep(5)
    assert seen == ["slow"]


@virtual
async def test_the_users_own_timeout_passes_through():
    mine = TimeoutError("mine")
    with pytest.raises(TimeoutError) as caught, ag.budget(5, optional=True):
        raise mine
    assert caught.value is mine


@virtual
async def test_no_body_starts_once_time_is_up():
    with pytest.raises(ag.BudgetExceeded), ag.budget(0):
        pytest.fail("started")
    with ag.budget(5), pytest.raises(ag.BudgetExceeded) as caught, ag.budget(reserve=5, name="late"):
        pytest.fail("started")
    assert caught.value.path == "late"


@on_virtual_backends
@pytest.mark.parametrize("stop", ["await", "step", "check"])
def test_an_optional_budget_left_no_time_enters_expired(backend, stop):
    @ag.step
    async def work():
        pytest.fail("started")

    async def main():
        with ag.budget(5):
            with ag.budget(reserve=10, optional=True) as scope:
                assert scope.expired
                ag.check() if stop == "check" else await (work() if stop == "step" else anyio.sleep(0))
                pytest.fail("went on")
            return scope.expired, ag.remaining()

    assert run_virtually(backend, main) == (True, 5)


@on_virtual_backends
def test_a_swallowed_cancellation_still_ends_in_the_error(backend):
    async def main():
        with ag.budget(1):
            try:
                await anyio.sleep(5)
            except anyio.get_cancelled_exc_class():
                return "swallowed"

    with pytest.raises(ag.BudgetExceeded):
        run_virtually(backend, main)


@on_real_backends
def test_a_blocking_overrun_keeps_its_result_and_the_next_step_does_not_start(backend, events):
    @ag.step
    async def blocks():
        time.sleep(0.6)
        return "kept"

    @ag.step
    async def following():
        pytest.fail("started")

    async def main():
        with ag.budget(0.3, name="run") as scope:
            result = await blocks()
            with pytest.raises(ag.BudgetExceeded):
                await following()
        return result, scope.expired

    assert run_really(backend, main) == ("kept", True)
    assert [event.path for event in events if event.kind == "overrun"] == ["run/blocks"]


@virtual
async def test_a_loop_that_catches_each_refusal_is_still_ended():
    @ag.step
    async def work():
        await anyio.sleep(0.3)

    with ag.budget(1), ag.budget(reserve=2, optional=True) as scope:
        for _ in range(1000):
            with pytest.raises(TimeoutError):
                await work()
        pytest.fail("it was never cancelled")
    assert scope.expired


@virtual
async def test_a_task_is_held_to_the_deadline_after_the_block_has_been_left():
    async def child():
        await anyio.sleep(1)
        with ag.budget(100, name="child", optional=True):
            await anyio.sleep_forever()

    with ag.budget(5, name="parent"):
        task = asyncio.create_task(child())
    with pytest.raises(ag.BudgetExceeded) as caught:
        await task
    assert (caught.value.path, anyio.current_time()) == ("parent", 5)


@on_virtual_backends
def test_expiry_inside_a_task_group_is_one_plain_error(backend):
    async def child(seconds):
        with ag.budget(seconds, name="child"):
            await anyio.sleep_forever()

    async def main():
        with ag.budget(5, name="parent"):
            async with anyio.create_task_group() as group:
                group.start_soon(child, 5)
                group.start_soon(child, 50)

    with pytest.raises(ag.BudgetExceeded, match=r"'parent'.*child 10 s \(2 calls, 2 cut off\)"):
        run_virtually(backend, main)


@virtual
async def test_native_cancellation_is_not_a_timeout():
    async def work():
        with ag.budget(5, optional=True):
            await anyio.sleep_forever()

    task = asyncio.create_task(work())
    await anyio.sleep(1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@on_virtual_backends
def test_detached_lets_clean_up_outlive_the_budget(backend):
    seen = []

    async def main():
        with ag.budget(1, optional=True):
            try:
                await anyio.sleep_forever()
            finally:
                with ag.detached(10):
                    await anyio.sleep(3)
                    seen.append(ag.remaining())

    run_virtually(backend, main)
    assert seen == [pytest.approx(7)]


@virtual
async def test_leaving_in_another_task_is_a_clear_error_and_cancels_no_bystander():
    scope = ag.budget(1, name="shared")

    async def enters():
        scope.__enter__()
        await anyio.sleep(10)
        return "unharmed"

    task = asyncio.create_task(enters())
    await anyio.sleep(0.5)
    with pytest.raises(RuntimeError, match="another task"):
        scope.__exit__(None, None, None)
    assert await task == "unharmed"


def test_without_a_loop_a_budget_bounds_check():
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0.02, name="plain"):
        while True:
            ag.check()
    assert pickle.loads(pickle.dumps(caught.value)).path == "plain"
    with ag.budget(idle=0.02, optional=True) as scope:
        while True:
            ag.check()
    assert scope.expired


def test_a_loop_started_inside_a_budget_inherits_it():
    async def main():
        with ag.budget(name="inside"):
            await anyio.sleep_forever()

    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0.2, name="outside"):
        anyio.run(main, backend="trio")
    assert caught.value.path == "outside"


@on_virtual_backends
@pytest.mark.parametrize(("beats", "reason", "elapsed"), [(100, "deadline", 2), (5, "idle", 0.8)])
def test_work_lives_while_it_beats_and_the_error_says_which_limit_ended_it(backend, beats, reason, elapsed):
    async def main():
        with ag.budget(2, idle=0.3), ag.budget(name="inner"):
            for _ in range(beats):
                await anyio.sleep(0.1)
                ag.heartbeat()
            await anyio.sleep_forever()

    with pytest.raises(ag.BudgetExceeded) as caught:
        run_virtually(backend, main)
    assert (caught.value.reason, caught.value.elapsed) == (reason, pytest.approx(elapsed))


@virtual
async def test_an_idle_parent_ends_its_tasks_too():
    async def child():
        with ag.budget(100):
            await anyio.sleep_forever()

    with ag.budget(idle=1, name="parent", optional=True):
        task = asyncio.create_task(child())
        await anyio.sleep_forever()
    with pytest.raises(ag.BudgetExceeded) as caught:
        await task
    assert (caught.value.path, caught.value.reason, anyio.current_time()) == ("parent", "idle", 1)


@virtual
async def test_progress_gives_the_nearest_named_budget_an_eta():
    with ag.budget(name="outer") as outer, ag.budget(name="inner") as inner:
        assert inner.eta is None
        for done in range(1, 11):
            await anyio.sleep(2)
            ag.heartbeat(done, 40)
        assert inner.eta.low < inner.eta.expected == 60 < inner.eta.high
        assert outer.eta is None


@virtual
async def test_timings_draw_where_the_time_went():
    with ag.budget(name="audit") as audit:
        for _ in range(2):
            with ag.budget(name="scan"), ag.budget(), ag.budget(1, name="lint", optional=True):
                await anyio.sleep(5)
    assert str(audit.timings) == "audit 2 s\n└─ scan 2 s (2 calls)\n   └─ lint 2 s (2 calls, 2 cut off)"


def test_two_threads_that_blame_one_budget_at_once_do_not_crash_the_interpreter():
    """Python 3.11 frees an object's values twice if a collection lets another thread in while it grows a dict."""
    assert run_script("""
        import gc, threading
        from agentguard._budgets.scope import Scope

        def let_another_thread_in(*_):
            if armed and armed.pop():
                thread = threading.Thread(target=lambda: scope.identity)
                thread.start()
                thread.join()

        [Scope() for _ in range(100)]
        Scope().overran, armed = True, []
        gc.callbacks.append(let_another_thread_in)
        for _ in range(200):
            scope, spare_dicts = Scope(), [{} for _ in range(200)]
            gc.set_threshold(1)
            armed.append(True)
            scope.identity
            armed.clear()
            gc.set_threshold(700)
        print("alive")
    """) == (0, "alive\n")


def test_looking_at_a_blocked_loop_does_not_freeze_the_interpreter():
    """Python 3.11 locks up if it collects a ``threading.local`` while it lists the threads' frames."""
    assert run_script("""
        import asyncio, faulthandler, gc, threading
        import agentguard as ag

        def litter(phase, _):
            if phase == "stop":
                garbage = [threading.local()]
                garbage.append(garbage)

        async def main():
            reported = threading.Event()
            with ag.subscribe(lambda event: reported.set()), ag.budget(50):
                gc.callbacks.append(litter)
                gc.set_threshold(1)
                reported.wait()
            print(gc.isenabled())

        faulthandler.dump_traceback_later(30, exit=True)
        asyncio.run(main())
    """) == (0, "True\n")


@on_real_backends
def test_a_blocked_loop_is_reported_while_it_is_blocked(backend):
    reported = threading.Event()
    seen = []

    def listen(event):
        seen.append(event)
        reported.set()

    @ag.step
    async def blocker():
        assert reported.wait(30)

    @ag.step
    async def bystander():
        await anyio.sleep(0.05)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(bystander)
            await anyio.sleep(0.01)
            await blocker()

    with ag.subscribe(listen):
        run_really(backend, main)
    assert (seen[0].kind, seen[0].path) == ("loop_blocked", "blocker")


def test_a_tool_that_ignores_cancellation_is_reported(events):
    @ag.step(timeout=0.05)
    async def stubborn():
        give_up = time.monotonic() + 30
        while not any(event.kind == "overrun" for event in events) and time.monotonic() < give_up:
            try:
                await anyio.sleep(1)
            except asyncio.CancelledError:
                continue

    with pytest.raises(ag.BudgetExceeded):
        asyncio.run(stubborn())
    first = next(event for event in events if event.kind == "overrun")
    assert (first.path, first.still_running) == ("stubborn", True)


def test_an_asyncio_timeout_that_fires_at_the_same_moment_leaks_no_cancellation():
    async def main():
        with ag.budget(0.11):
            async with asyncio.timeout(0.1):
                asyncio.get_running_loop().call_soon(time.sleep, 0.2)
                await asyncio.sleep(60)

    with pytest.raises(TimeoutError):
        asyncio.run(main())


@virtual
async def test_gather_that_returns_exceptions_still_ends_in_the_error():
    nap = ag.step(anyio.sleep)
    with pytest.raises(ag.BudgetExceeded), ag.budget(1):
        await asyncio.gather(nap(9), nap(0), return_exceptions=True)


def test_a_cancellation_swallowed_after_an_overrun_still_ends_in_the_error():
    async def main():
        with ag.budget(0.3):
            with ag.budget(name="blocks"):
                time.sleep(0.3)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)

    with pytest.raises(ag.BudgetExceeded):
        asyncio.run(main())


def test_check_sees_an_idle_limit_while_the_loop_is_blocked():
    async def main():
        with ag.budget(60, idle=0.05):
            while True:
                ag.check()

    with pytest.raises(ag.BudgetExceeded, match="idle"):
        asyncio.run(main())


@virtual
async def test_a_long_lived_budget_keeps_nothing_of_the_tasks_that_outlived_their_own():
    async def child():
        with ag.budget():
            await anyio.sleep(5)

    with ag.budget(idle=100):
        with ag.budget() as inner:
            task = asyncio.create_task(child())
            await anyio.sleep(1)
        await task
        left = weakref.ref(inner)
        del inner, task
        await anyio.sleep(1)
        gc.collect()
        assert left() is None


@virtual
async def test_the_virtual_clock_moves_while_a_task_group_cleans_up_and_waits_for_anyio_threads():
    async def child():
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(2)

    with ag.budget(1, optional=True):
        async with asyncio.TaskGroup() as group:
            group.create_task(child())
    assert anyio.current_time() == pytest.approx(3, abs=0.02)
    with ag.budget(60):
        await anyio.to_thread.run_sync(time.sleep, 0.05)


def test_the_virtual_clock_waits_for_the_default_executor_to_close():
    async def main():
        asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.1)

    with warnings.catch_warnings(record=True, action="always") as seen:
        ag.testing.run(main, patience=0)
    assert not [each for each in seen if "executor" in str(each.message)]


@on_real_backends
def test_budgets_that_ended_early_neither_hide_nor_hasten_a_deadline(backend):
    async def main():
        with ag.budget(0.2, optional=True) as outer:
            for number in range(1000):  # Enough for the shared timer to sweep, with deadlines on both sides.
                with ag.budget(0.1), ag.detached(0.1 + number / 1000):
                    pass
            await anyio.sleep(600)
        return outer.elapsed

    assert 0.199 <= run_really(backend, main) < 600


@virtual
async def test_the_virtual_clock_does_not_jump_to_a_budget_that_has_ended():
    with ag.budget(60):
        await anyio.sleep(1)
    woken, loop = asyncio.Event(), asyncio.get_running_loop()
    threading.Timer(0.05, loop.call_soon_threadsafe, [woken.set]).start()
    await woken.wait()
    assert anyio.current_time() == 1
