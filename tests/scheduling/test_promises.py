import asyncio
import functools
import math
import random

import anyio
import pytest

import agentguard as ag
from agentguard._predictor.simulation import PartDuration, promise_alone, promise_graph, promise_row
from agentguard.scheduling import Plan, Pool, current_promise, promise, promise_scan
from tests.scheduling.helpers import nap, plan_of
from tests.support import kinds, run_script, virtual

TEN = PartDuration.about("ten", 10, 0.5)


async def trained(seconds=10, **options):
    """A step with a history of about ``seconds``."""
    step = ag.step(nap, timeout=ag.learned(1000, min=1000), idempotent=True, **options)
    rng = random.Random(0)
    for _ in range(60):
        await step(seconds * rng.uniform(0.8, 1.2))
    return step


def risks(events):
    return [event for event in events if event.kind == "sla_risk"]


def test_one_part_is_its_own_distribution():
    alone, played = promise_alone(TEN, 10), promise_graph([TEN], [[]], 1, 10)
    assert (alone.expected, alone.p95, alone.chance) == pytest.approx((10, 22.8, 0.5), rel=0.01)
    assert (played.expected, played.p95, played.chance) == pytest.approx((10, 22.8, 0.5), rel=0.12)
    assert str(alone) == "expected in 10 s, very likely within 22.8 s; 50% chance within 10 s"


@pytest.mark.parametrize("count", [50, 5000])
def test_a_sum_lies_between_independent_parts_and_added_percentiles(count):
    mean = 10 * math.exp(0.5**2 / 2)
    independent = count * mean + 1.645 * math.sqrt(count) * mean * 0.533
    assert 1.1 * independent < promise_row([TEN], count, 1, math.inf).p95 < 0.85 * count * 22.8


def test_parts_side_by_side_end_with_the_slowest():
    assert promise_row([TEN], 20, 20, math.inf).expected > 1.8 * 10


def test_a_slow_start_makes_the_rest_look_slower():
    usual, slow = (promise_graph([TEN], [[]], 1, math.inf, seen=[score] * 10).expected for score in (0, 2))
    assert slow > 1.5 * usual


def test_what_is_left_of_a_run_is_that_of_the_runs_that_got_so_far():
    assert TEN.after(10).quantile(0.5) == pytest.approx(TEN.quantile(0.75) - 10, rel=0.01)
    assert TEN.after(1000).quantile(0.5) > 100


@virtual
async def test_there_is_no_promise_without_evidence():
    step = ag.step(nap)
    assert await promise(step, 1) is await promise_scan(step, [1]) is current_promise() is None
    assert await plan_of({"a": 1, "b": (1, {"expected": None})}).promise() is None
    with pytest.raises(TypeError, match="needs a step"):
        await promise(nap, 1)


@virtual
async def test_a_call_is_promised_by_its_arguments_and_its_queue():
    pool = Pool(1)
    step = ag.step(nap, size=lambda seconds: seconds, pool=pool)
    for seconds in (1, 100) * 40:
        await step(seconds)
    with ag.budget(30):
        short, long = await promise(step, 1), await promise(functools.partial(step, 100))
    assert short.chance > 0.9 > 0.1 > long.chance and short.remaining == 30
    queue = asyncio.gather(*(step(100) for _ in range(5)))
    await anyio.sleep(1)
    assert 300 < (await promise(step, 1)).expected < 600
    await queue


@pytest.mark.parametrize("timeout", [ag.learned(1000, min=1000), None])
@virtual
async def test_a_running_step_knows_what_is_left(timeout):
    await trained()

    @ag.step(name="nap", timeout=timeout, pool=Pool(1))
    async def look():
        await anyio.sleep(6)
        return current_promise()

    assert 3 < (await look()).expected < 5


@virtual
async def test_reported_progress_gives_a_promise_to_an_onlooker():
    with ag.budget(50, name="copy") as scope:
        for done in range(1, 11):
            await anyio.sleep(1)
            ag.heartbeat(done, 100)
        seen = current_promise(scope)
    assert seen.p5 < seen.expected == pytest.approx(90) and seen.chance < 0.2


@virtual
async def test_a_scan_warns_once_and_before_it_starts(events):
    step = await trained()
    began = anyio.current_time()
    with ag.subscribe(lambda event: event.kind != "sla_risk" or times.append(anyio.current_time() - began)):
        times = []
        with ag.budget(55, name="audit"):
            result = await ag.scan(step, [10] * 80)
    (risk,) = risks(events)
    assert (risk.path, risk.remaining, times, len(result.done)) == ("audit/nap", 53, [0], 40)
    assert 95 < risk.expected < 115
    with ag.budget(150):
        assert (await ag.scan(step, [10] * 80)).complete
    assert len(risks(events)) == 1


@virtual
async def test_a_scan_renews_its_promise_as_it_goes():
    step, promises, progress = ag.step(nap), [], []
    for _ in range(2):
        promises.clear()
        await ag.scan(step, [10] * 80, on_promise=promises.append, on_progress=lambda *counts: progress.append(counts))
    assert (len(promises), len(progress)) == (21, 160)
    assert [promises[place].expected for place in (0, 10, 20)] == pytest.approx([100, 50, 0], rel=0.15)


@virtual
async def test_a_hopeless_scan_is_refused_on_request_and_keeps_what_was_done(events):
    items = [10 + index / 1000 for index in range(40)]
    async with ag.resumable("history"):
        step = await trained()

    async def session(seconds, **options):
        async with ag.resumable("r"):
            with ag.budget(seconds):
                return await ag.scan(step, items, concurrency=1, **options)

    assert (await session(100, refuse_hopeless=True)).pending == items
    assert len((await session(305)).done) == 30
    began = anyio.current_time()
    result = await session(20, refuse_hopeless=True)
    assert (len(result.done), result.pending, anyio.current_time()) == (30, items[30:], began)
    events.clear()
    assert (await session(150, refuse_hopeless=True)).complete
    assert not risks(events)


@virtual
async def test_a_promise_that_cannot_be_made_is_refused():
    with pytest.raises(TypeError, match="length"):
        await ag.scan(ag.step(nap), iter([1]), refuse_hopeless=True)
    with pytest.raises(TypeError, match="need a step"):
        await ag.scan(nap, [1], on_promise=print)


def test_a_scan_without_predictions_loads_none():
    script = """
        import asyncio, sys
        import agentguard as ag

        async def main():
            with ag.budget(60):
                await ag.scan(ag.step(asyncio.sleep), [0])

        asyncio.run(main())
        print([name for name in sys.modules if name.endswith(("numpy", "simulation", "scan_forecast"))])
    """
    assert run_script(script) == (0, "[]\n")


@virtual
async def test_a_plan_is_promised_before_and_during_its_run():
    plan = plan_of({"a": 10, "b": (10, {"after": "a"}), "c": (10, {"after": "b"})})
    before = await plan.promise(slots=1)
    assert before.p5 < 30 < before.p95 < 3 * 17.8 and before.chance == 1
    running = asyncio.create_task(plan.run(slots=1))
    await anyio.sleep(22)
    assert (await plan.promise()).expected == pytest.approx(8, rel=0.1)
    await running


@virtual
async def test_optional_nodes_put_no_deadline_at_risk(events):
    with ag.budget(52):
        plan = plan_of({"needed": 10, "extra": (500, {"optional": True})})
        seen = await plan.promise()
        await plan.run()
    assert (seen.chance, seen.expected, risks(events)) == (1, pytest.approx(10, rel=0.05), [])


@pytest.mark.parametrize(("seconds", "takes"), [(30, 15), (400, 135)])
@virtual
async def test_an_optional_node_is_promised_only_if_it_can_fit(seconds, takes):
    nodes = {
        "sales": 10,
        "archive": (120, {"optional": True}),
        "index": (10, {"optional": True, "after": "archive"}),
        "report": (5, {"after": ["sales", "index"]}),
    }
    with ag.budget(seconds) as budget:
        seen = await plan_of(nodes).promise(slots=2)
        await plan_of(nodes).run(slots=2)
    assert budget.elapsed == pytest.approx(takes) and seen.expected == pytest.approx(takes, rel=0.05)


@pytest.mark.parametrize(("refuse", "started"), [(False, ["a", "b"]), (True, [])])
@virtual
async def test_a_plan_warns_and_is_refused_only_on_request(events, refuse, started):
    log = []
    with ag.budget(20):
        result = await plan_of({"a": 10, "b": (100, {"after": "a"})}, log).run(refuse_hopeless=refuse)
    assert (kinds(events), log, "b" in result.pending) == (["sla_risk", "degraded"], started, True)


def test_a_rare_long_run_counts_as_far_as_history_bears_it_out():
    def total(runs):
        spiky = PartDuration("spiky", 1, lambda share: 100 if share > 0.99 else 1, runs)
        return promise_row([spiky], 1000, 1, math.inf).p95

    assert total(20) == pytest.approx(1000) and total(2000) > 2000


@virtual
async def test_a_scan_is_promised_on_the_slots_that_it_may_use():
    step = await trained(pool=Pool(4, reserved=3))
    assert (await promise_scan(step, [10] * 10)).expected == pytest.approx(100, rel=0.15)


@virtual
async def test_a_plan_warns_once_and_not_for_each_node(events):
    for seconds in (None, 25):
        with ag.budget(seconds):
            await plan_of(dict.fromkeys("abcdef", 10), name="tight").run(slots=1)
    assert [event.path for event in risks(events)] == ["tight"]


@virtual
@pytest.mark.parametrize("slots", [1, 2])
async def test_a_plan_s_promise_counts_the_slots_of_its_nodes_pool(slots):
    pool, seconds = Pool(slots), 10 + 80 / slots + 10
    pages = {f"page-{number}": (10, {"pool": pool, "after": "list"}) for number in range(8)}
    plan = plan_of({"report": (10, {"after": list(pages)}), **pages, "list": 10})
    assert (await plan.promise()).expected == pytest.approx(seconds, rel=0.15)
    running = asyncio.create_task(plan.run())
    await anyio.sleep(35)
    assert (await plan.promise()).expected == pytest.approx(seconds - 35, rel=0.2)
    assert (await running).complete


@virtual
async def test_a_plan_that_its_pool_makes_hopeless_is_refused(events):
    plan = plan_of(dict.fromkeys("abcdefghijkl", (10, {"pool": Pool(1)})))
    with ag.budget(60):
        result = await plan.run(refuse_hopeless=True)
    assert not result.done and len(risks(events)) == 1


@virtual
async def test_a_resumed_plan_is_promised_without_the_nodes_that_it_has_saved():
    step = ag.step(nap, idempotent=True)

    def plan():
        made = Plan("chain")
        made.add("first", lambda: step(100), expected=100)
        made.add("second", lambda: step(10), expected=10, after="first")
        return made

    async with ag.resumable("r"):
        with ag.budget(105):
            assert (await plan().run()).pending == ["second"]
    async with ag.resumable("r"):
        assert (await plan().promise()).expected == pytest.approx(10, rel=0.05)
