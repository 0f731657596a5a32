"""A failure that the run has acted on replays, and one that it has not is tried again."""

import asyncio
from contextlib import suppress

import anyio
import pytest

import agentguard as ag
from agentguard import runs
from agentguard.agents import AgentGuard
from agentguard.scheduling import Plan
from tests.support import on_virtual_backends, run_virtually, virtual


class Shop:
    """Its stock check fails until it is ``open``."""

    def __init__(self):
        self.open = False
        self.error = ConnectionError("no route")
        self.checks = 0
        self.effects = []

    @ag.step(idempotent=True, attempts=1)
    async def in_stock(self, order):
        self.checks += 1
        if self.open:
            return True
        if self.error is None:
            await anyio.sleep(100)
        raise self.error

    @ag.step(idempotent=False)
    async def do(self, what):
        self.effects.append(what)
        return what


async def twice(shop, program, **second):
    outcomes = []
    for options in ({}, second):
        try:
            async with ag.resumable("order", store=f"memory://{id(shop)}", **options) as shop.run:
                outcomes.append(await program())
        except Exception as error:
            outcomes.append(error)
        shop.open = True
    return outcomes


async def caught(shop):
    with suppress(ConnectionError):
        return await shop.in_stock(1)


async def timed_out(shop):
    shop.error = None
    with suppress(TimeoutError):
        return await shop.in_stock.with_options(timeout=5)(1)


async def optional(shop):
    shop.error = None
    with ag.budget(5, optional=True):
        return await shop.in_stock(1)


async def required(shop):
    shop.error = None
    with suppress(ag.BudgetExceeded), ag.budget(5), ag.branch("stock"), ag.budget(50, name="inner"):
        return await shop.in_stock(1)


async def no_time_left(shop):
    with ag.budget(5 * shop.open, optional=True):
        return await shop.in_stock(1)


async def foreign_timeout(shop):
    shop.error = None
    with anyio.move_on_after(5):
        return await shop.in_stock(1)


async def in_a_task_group(shop):
    with suppress(ExceptionGroup):
        async with anyio.create_task_group() as group:
            group.start_soon(shop.in_stock, 1)
        return True


async def wrapped_in_a_step(shop):
    with suppress(ConnectionError):
        return await ag.step(lambda: shop.in_stock(1), idempotent=True, attempts=1)()


@on_virtual_backends
@pytest.mark.parametrize(
    "check", [caught, timed_out, optional, required, no_time_left, foreign_timeout, in_a_task_group, wrapped_in_a_step]
)
def test_an_order_that_was_refunded_is_not_shipped_until_a_retry(backend, check):
    shop = Shop()

    async def program():
        return await shop.do("ship" if await check(shop) else "refund")

    async def main():
        assert await twice(shop, program) == ["refund", "refund"]
        assert (shop.effects, shop.run.finished) == (["refund"], False)
        runs.retry("order", store=shop.run.store)
        assert await twice(shop, program) == ["ship", "ship"]
        assert (shop.effects, shop.run.finished) == (["refund", "ship"], True)

    run_virtually(backend, main)


@virtual
async def test_a_replayed_expiry_takes_no_time_and_keeps_what_the_other_tasks_had_found():
    shop = Shop()
    shop.error = None
    pause = ag.step(anyio.sleep, idempotent=True)

    async def find(found, seconds):
        await pause(seconds)
        await anyio.sleep(0.5)
        found.append(seconds)
        await pause(60)

    async def program():
        found = []
        with ag.budget(30, optional=True) as budget:
            await asyncio.gather(shop.in_stock(1), find(found, 2), find(found, 29.9), find(found, 40))
        return await shop.do(found), budget.elapsed

    (first, _), (second, took) = await twice(shop, program)
    assert (first, second, len(shop.effects)) == ([2], [2], 1)
    assert took < 2


@virtual
async def test_a_replayed_expiry_reads_as_it_first_did():
    shop = Shop()
    shop.error = None

    async def program():
        try:
            with ag.budget(5, name="stock"):
                await shop.in_stock(1)
        except ag.BudgetExceeded as error:
            return await shop.do((str(error), error.limit, error.elapsed))

    first, second = await twice(shop, program)
    assert (first, len(shop.effects)) == (second, 1)


@virtual
async def test_a_budget_that_expired_between_steps_expires_there_again():
    shop = Shop()

    async def program():
        done = []
        with ag.budget(10, optional=True):
            await ag.step(anyio.sleep, idempotent=True)(8)
            await anyio.sleep(5)
            done.append(await shop.do("extra"))
        return await shop.do(done)

    assert await twice(shop, program) == [[], []]
    assert shop.effects == [[]]


@virtual
async def test_acted_on_pins_a_failure_and_the_replay_names_the_way_on(caplog):
    shop = Shop()

    async def program():
        try:
            return await shop.in_stock(1)
        except ConnectionError as error:
            runs.acted_on()
            return error

    _, replayed = await twice(shop, program)
    assert (type(replayed), str(replayed), shop.checks) == (ConnectionError, "no route", 1)
    assert "retry=True" in replayed.__notes__[0] and "agentguard runs retry order" in caplog.text


@pytest.mark.parametrize("where", ["same task", "after gather", "after collecting", "in new tasks"])
@virtual
async def test_a_failure_that_was_compensated_and_raised_stays(where):
    shop = Shop()

    async def program():
        if where == "after collecting":
            (error,) = await asyncio.gather(shop.in_stock(1), return_exceptions=True)
            await shop.do("refund")
            raise error
        try:
            await (shop.in_stock(1) if where == "same task" else asyncio.gather(shop.in_stock(1)))
        except ConnectionError as error:
            await (asyncio.gather(shop.do("refund")) if where == "in new tasks" else shop.do("refund"))
            raise RuntimeError("refunded") from error

    first, second = await twice(shop, program)
    assert (type(second), shop.checks, shop.effects) == (type(first), 1, ["refund"])


@pytest.mark.parametrize("inside", ["step", "retried step", "item"])
@virtual
async def test_a_failure_stays_although_another_escapes_while_it_is_being_handled(inside):
    shop, other = Shop(), Shop()
    other.error = ConnectionError("another")

    @ag.step(idempotent=True, attempts=1 + (inside == "retried step"), fallback=lambda error: None)
    async def look_elsewhere():
        await other.in_stock(2)

    async def program():
        try:
            await shop.in_stock(1)
        except ConnectionError:
            await (ag.scan(other.in_stock, [2]) if inside == "item" else look_elsewhere())
            return await shop.do("refund")

    assert await twice(shop, program) == ["refund", "refund"]


@on_virtual_backends
@pytest.mark.parametrize("next_call", ["an effect", "a model call"])
def test_a_task_that_a_failure_has_cancelled_does_not_act_on_it(backend, next_call):
    shop = Shop()

    async def ask(turn):
        shop.effects.append("asked")
        return {"role": "assistant", "content": "done"}

    async def beside():
        await ag.step(anyio.lowlevel.checkpoint_if_cancelled, idempotent=True)()  # Cancelled while it is being saved.
        await (shop.do("asked") if next_call == "an effect" else AgentGuard().call_model(ask, []))

    async def program():
        async with anyio.create_task_group() as group:
            group.start_soon(beside)
            group.start_soon(shop.in_stock, 1)

    first, second = run_virtually(backend, lambda: twice(shop, program))
    assert (first.exceptions, second, shop.effects) == ((shop.error,), None, ["asked"])


@virtual
async def test_a_step_that_was_cancelled_with_its_whole_run_runs_again_at_once():
    shop = Shop()
    shop.error = None
    for _ in range(2):
        with anyio.move_on_after(5) as waited:
            async with ag.resumable("order"):
                try:
                    await shop.in_stock(1)
                finally:
                    with anyio.CancelScope(shield=True):
                        await shop.do("unlock")
        shop.open = True
    assert (waited.cancelled_caught, shop.checks, shop.effects) == (False, 2, ["unlock"])


@pytest.mark.parametrize("where", ["run", "awaited later", "item", "node"])
@virtual
async def test_a_failure_that_only_another_tasks_effect_followed_is_tried_again(where):
    shop = Shop()

    async def slowly_raised():
        try:
            return await shop.in_stock(1)
        finally:
            await anyio.sleep(2)

    async def other():
        await anyio.sleep(1)
        return await shop.do("mail")

    async def program():
        if where == "run":
            await asyncio.gather(slowly_raised(), other())
        elif where == "awaited later":
            task = asyncio.create_task(shop.in_stock(1))
            await other()
            await task
        elif where == "item":
            return (await ag.scan(lambda place: (slowly_raised, other)[place](), [0, 1])).complete
        else:
            plan = Plan()
            plan.add("check", slowly_raised, idempotent=True, attempts=1)
            plan.add("mail", other, idempotent=True)
            return (await plan.run()).complete
        return True

    first, second = await twice(shop, program)
    assert (first is True, second, shop.effects, shop.run.finished) == (False, True, ["mail"], True)


@pytest.mark.parametrize("kind", ["scan", "plan"])
@virtual
async def test_unfinished_work_goes_on_but_what_followed_it_is_not_replaced_without_a_retry(kind):
    shop = Shop()

    async def program():
        plan = Plan()
        plan.add("check", shop.in_stock, args=(1,))
        result = await (plan.run() if kind == "plan" else ag.scan(shop.in_stock, [1]))
        return await shop.do("ship" if result.complete else "refund")

    _, refusal = await twice(shop, program)
    assert (shop.checks, shop.effects) == (2, ["refund"])
    assert "diverged" in str(refusal) and "retry=True" in str(refusal)
    assert (await twice(shop, program, retry=True))[1] == "ship"
    assert (shop.checks, shop.effects) == (2, ["refund", "ship"])


@virtual
async def test_an_enclosing_steps_retry_tries_again_what_caused_it_and_nothing_else():
    shop, other = Shop(), Shop()

    @ag.step(idempotent=True, key=lambda: None)
    async def order():
        with suppress(ConnectionError):
            await other.in_stock("gift")
        try:
            await shop.in_stock(1)
        except ConnectionError:
            shop.open = other.open = True
            await shop.do("apologise")
            raise
        return await shop.do("ship")

    async with ag.resumable("order") as run:
        assert await order() == "ship"
    assert (shop.checks, other.checks, shop.effects, run.finished) == (2, 1, ["apologise", "ship"], True)


@virtual
async def test_an_engines_retry_lifts_only_the_error_that_ended_the_entry_and_only_once():
    shop, other = Shop(), Shop()

    async def enter(attempt):
        with suppress(ConnectionError):
            async with ag.resumable("order", retry=runs.EngineRetry(attempt)):
                with suppress(ConnectionError):
                    await other.in_stock("gift")
                try:
                    await shop.in_stock(1)
                except ConnectionError:
                    await shop.do("apologise")
                    raise
                await shop.do("ship")

    for attempt in (0, 1, 1):
        await enter(attempt)
    assert shop.checks == 2
    shop.open = other.open = True
    await enter(2)
    assert (shop.checks, other.checks, shop.effects) == (3, 1, ["apologise", "ship"])


@virtual
async def test_a_refresh_makes_again_only_the_calls_that_no_effect_followed():
    shop = Shop()
    shop.open = True
    for attempt in range(3):
        async with ag.resumable("order", retry=runs.EngineRetry(attempt, refresh=True)):
            await shop.in_stock("before")
            await shop.do("export")
            await shop.in_stock("after")
    assert (shop.checks, shop.effects) == (4, ["export"])


@virtual
async def test_an_engines_retry_allows_other_effects_only_with_other_arguments():
    shop = Shop()

    async def enter(attempt, page, what):
        async with ag.resumable("order", retry=runs.EngineRetry(attempt, refresh=True, arguments=[page])):
            await shop.do(what)

    await enter(0, 1, "page 1 at noon")
    with pytest.raises(ag.CheckpointError, match="diverged"):
        await enter(1, 1, "page 1 at one")
    await enter(2, 2, "page 2")
    assert shop.effects == ["page 1 at noon", "page 2"]


@virtual
async def test_a_retry_does_not_make_an_effect_that_a_hand_written_retry_already_made():
    refusals, payments = [ag.NotPerformed("busy")], []

    @ag.step
    async def pay():
        if refusals:
            raise refusals.pop()
        payments.append(1)

    for retry in (False, False, True):
        async with ag.resumable("order", retry=retry):
            try:
                await pay()
            except ag.NotPerformed:
                await pay()
    assert payments == [1]


@virtual
async def test_a_fallback_that_made_an_effect_is_gone_through_again():
    shop = Shop()

    async def refund(error, order):
        await shop.do("refund")
        if not shop.open:
            raise asyncio.CancelledError  # As if its process had died here.
        return False

    with suppress(asyncio.CancelledError):
        async with ag.resumable("order"):
            await shop.in_stock.with_options(fallback=lambda error, _, order: refund(error, order))(1)
    shop.open = True
    async with ag.resumable("order"):
        assert await shop.in_stock.with_options(fallback=lambda error, _, order: refund(error, order))(1) is False
    assert (shop.checks, shop.effects) == (1, ["refund"])


@virtual
async def test_a_settled_outcome_wins_over_a_pinned_error():
    shop = Shop()

    @ag.step
    async def pay():
        raise ConnectionResetError

    async def program():
        try:
            return await pay()
        except ConnectionResetError:
            return await shop.do("remind")

    assert await twice(shop, program) == ["remind", "remind"]
    (call,) = runs.inspect_run("order", store=shop.run.store).unsettled
    runs.settle("order", call.id, result="paid", store=shop.run.store)
    assert await twice(shop, program) == ["paid", "paid"]


@virtual
async def test_a_stream_replays_its_items_and_then_its_error():
    shop = Shop()

    @ag.step(idempotent=True)
    async def lines():
        yield shop.checks
        await shop.in_stock(1)
        yield "end"

    async def program():
        with suppress(ConnectionError):
            async for line in lines():
                await shop.do(line)
        return await shop.do("done")

    assert await twice(shop, program) == ["done", "done"]
    assert shop.effects == [0, "done"]
