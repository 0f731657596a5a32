import asyncio
import functools
import random

import anyio
import pytest

import agentguard as ag
from agentguard.scheduling import Plan
from tests.scheduling.helpers import nap, plan_of, timed
from tests.support import kinds, on_real_backends, on_virtual_backends, run_really, run_virtually, virtual


@on_real_backends
def test_any_kind_of_function_finds_earlier_results(backend):
    plan = Plan()

    @ag.step
    def double(number):
        return 2 * number

    async def total():
        return plan.results["lambda"] + plan.results["partial"]

    plan.add("total", total, after=["lambda", "partial"])
    plan.add("lambda", lambda: double(plan.results["step"]), after="step")
    plan.add("partial", functools.partial(double, 5))
    plan.add("step", ag.step(lambda: 3))

    async def main():
        with ag.budget(60):
            return await plan.run(slots=2)

    result = run_really(backend, main)
    assert result.complete
    assert list(result.done.items()) == [("total", 16), ("lambda", 6), ("partial", 10), ("step", 3)]


@on_virtual_backends
def test_the_critical_path_goes_first(backend):
    plan = plan_of({"a": 2, "b": 2, "c": 2, "head": 1, "tail": (5, {"after": ["head"]})})

    async def main():
        await plan.promise()  # trio's mock clock would jump while history is read.
        return await timed(plan.run(slots=2))

    assert run_virtually(backend, main)[1] == pytest.approx(6)


@virtual
async def test_priority_comes_before_the_critical_path():
    log = []
    await plan_of({"long": 9, "urgent": (1, {"priority": 1})}, log).run(slots=1)
    assert log == ["urgent", "long"]


@virtual
async def test_a_second_run_is_ordered_by_history():
    nodes = {"a": 2, "b": 2, "long": (4, {"expected": 0.1})}
    assert [(await timed(plan_of(nodes).run(slots=2)))[1] for _ in range(2)] == pytest.approx([6, 4])


@virtual
async def test_only_plans_of_one_name_share_history_across_shapes():
    for name, first in ((None, "b"), ("nightly", "a")):
        await plan_of({"a": 50, "b": 1}, name=name).run()
        log = []
        await plan_of({"a": 1, "b": 5}, log, name).run(slots=1)
        assert log[0] == first


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ({"a": "c", "b": "a", "c": "b", "behind": "c"}, "cycle: 'a' is after 'c' is after 'b' is after 'a'$"),
        ({"a": "a"}, "'a' is after 'a'"),
        ({"a": "typo"}, "does not have: 'a' is after 'typo'"),
    ],
)
@virtual
async def test_a_bad_graph_is_refused_before_anything_runs(after, message):
    log = []
    plan = plan_of({"free": 1} | {name: (1, {"after": [other]}) for name, other in after.items()}, log)
    with pytest.raises(ValueError, match=message):
        await plan.run()
    assert log == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"expected": -1}, ValueError, "expected"),
        ({"expected": float("inf")}, ValueError, "expected"),
        ({"after": [1]}, TypeError, "after"),
        ({"after": 1}, TypeError, "after"),
        ({"optional": 1}, TypeError, "optional"),
        ({"attempts": 3}, ValueError, "idempotent"),
        ({"isolate": "process"}, TypeError, "isolate"),
        ({"tiemout": 1}, TypeError, "tiemout"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Plan().add("a", nap, **options)


@virtual
async def test_misuse_is_named():
    plan = plan_of({"a": 1})
    with pytest.raises(ValueError, match="already has a node 'a'"):
        plan.add("a", nap)
    with pytest.raises(ValueError, match="slots"):
        await plan.run(slots=0)
    plan.add("again", plan.run)
    plan.add("plain", lambda: 5)
    failed = (await plan.run()).failed
    assert "is running" in str(failed["again"])
    assert "@step" in str(failed["plain"])
    assert (await Plan().run()).complete


@virtual
async def test_a_failure_skips_only_what_depends_on_it(events):
    async def fail():
        raise KeyError("no")

    plan = plan_of({"child": (1, {"after": "bad"}), "grandchild": (1, {"after": ["child", "other"]}), "other": 1})
    plan.add("bad", fail)
    result = await plan.run(slots=1)
    assert (result.done, type(result.failed["bad"])) == ({"other": "other"}, KeyError)
    assert (result.missing, result.complete) == (["bad", "child", "grandchild"], False)
    assert kinds(events) == ["degraded"]


@virtual
async def test_a_long_chain_runs_and_is_skipped_without_recursion():
    plan = Plan()
    for index in reversed(range(3000)):
        plan.add(str(index), functools.partial(nap, "bad" if index == 1500 else 1), after=[str(index - 1)][:index])
    result = await plan.run()
    assert (len(result.done), list(result.failed), len(result.skipped)) == (1500, ["1500"], 1499)


@virtual
async def test_a_node_takes_the_options_of_a_step():
    errors = [ConnectionError()]

    async def flaky():
        if errors:
            raise errors.pop()
        return "second try"

    plan = plan_of({"slow": (60, {"timeout": 1, "fallback": lambda error: "template"})})
    plan.add("flaky", flaky, idempotent=True)
    assert (await plan.run()).done == {"slow": "template", "flaky": "second try"}


@virtual
async def test_cancelling_a_plan_cancels_its_nodes():
    plan = plan_of({"quick": 1, "slow": 60})
    task = asyncio.create_task(plan.run())
    await anyio.sleep(2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (plan.results, len(asyncio.all_tasks())) == ({"quick": "quick"}, 1)


@virtual
async def test_a_step_whose_plan_had_an_effect_is_not_retried():
    log = []

    @ag.step(idempotent=True)
    async def outer():
        await plan_of({"charge": 1}, log).run()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await outer()
    assert log == ["charge"]


@pytest.mark.parametrize("seed", range(30))
@virtual
async def test_random_plans_keep_their_order_their_slots_and_their_deadline(seed):
    rng = random.Random(seed)
    plan, slots, seconds, running, ended = Plan(), rng.randint(1, 4), rng.choice([3, 20, 1e4]), set(), set()

    async def work(name, after, takes):
        assert running.isdisjoint(after) and len(running) < slots
        assert all(each in ended for each in after if not optional[each])
        running.add(name)
        try:
            await anyio.sleep(takes)
        finally:
            running.remove(name)
        ended.add(name)

    optional = {}
    for name in map(str, range(25)):
        after = rng.sample(list(optional), min(len(optional), rng.randint(0, 2)))
        optional[name], takes = rng.random() < 0.3, rng.lognormvariate(0, 1.2)
        expected = rng.choice([None, 0, 1, takes])
        plan.add(
            name, functools.partial(work, name, after, takes), after=after, expected=expected, optional=optional[name]
        )
    with ag.budget(seconds) as scope:
        result = await plan.run(slots=slots)
    assert not scope.expired and not running and set(result.done) == ended
    assert sorted([*result.done, *result.missing]) == sorted(optional)
    assert all(isinstance(error, ag.BudgetExceeded) for error in result.failed.values())
    assert result.complete or seconds < 1e4


@virtual
async def test_a_cancelled_future_fails_only_its_own_node():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    plan = plan_of({"other": 1})
    plan.add("bad", lambda: future)
    result = await plan.run()
    assert (list(result.done), type(result.failed["bad"])) == (["other"], RuntimeError)


@virtual
async def test_a_plan_runs_inside_a_holder_of_the_pool_that_its_nodes_use():
    pool = ag.scheduling.Pool(1)
    async with pool.slot():
        result, seconds = await timed(plan_of(dict.fromkeys("abc", (1, {"pool": pool}))).run())
    assert (result.complete, seconds) == (True, pytest.approx(3))


@virtual
async def test_a_nodes_breaker_holds_across_runs_and_plan_objects():
    calls = []

    async def fetch(source):
        calls.append(source)
        raise ConnectionError

    for _ in range(7):
        plan = Plan("feeds")
        plan.add("fetch", fetch, args=("news",), idempotent=True, attempts=1, breaker=True)
        result = await plan.run()
    assert (type(result.failed["fetch"]), calls) == (ag.BreakerOpen, ["news"] * 5)
