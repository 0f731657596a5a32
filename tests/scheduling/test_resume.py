"""Plans inside resumable runs."""

import asyncio
import functools
from dataclasses import dataclass

import anyio
import pytest

import agentguard as ag
from agentguard.scheduling import Plan
from tests.scheduling.helpers import nap, plan_of
from tests.support import kinds, run_script, virtual


async def session(plan, seconds=None, **options):
    async with ag.resumable("r") as run:
        with ag.budget(seconds):
            result = await plan.run(**options)
    return result, run


@dataclass
class Page:
    title: str


@pytest.mark.parametrize("kind", ["async", "lambda", "step", "lambda of step", "def", "future", "stated step"])
@virtual
async def test_one_function_serves_many_nodes_and_none_runs_twice(kind):
    calls = []

    async def work() -> Page:
        calls.append(None)
        return Page(str(len(calls)))

    def plain() -> "asyncio.Future[Page]":
        return asyncio.ensure_future(work())

    step = ag.step(work)
    function = {
        "async": work,
        "lambda": lambda: work(),
        "step": step,
        "lambda of step": lambda: step(),
        "def": plain,
        "future": lambda: asyncio.ensure_future(work()),
        "stated step": step,
    }[kind]
    results = []
    for names in ("abc", "cba"):
        plan = Plan()
        for name in names:
            plan.add(name, function, expected=len(results), idempotent=kind == "stated step" or None)
        result, run = await session(plan, slots=1)
        results.append(result.done)
        assert run.finished
    assert results == [{"a": Page("1"), "b": Page("2"), "c": Page("3")}] * 2
    assert len(calls) == 3


@pytest.mark.parametrize("kind", ["step", "partial", "lambda", "stated"])
@virtual
async def test_an_idempotent_node_that_was_cut_off_runs_again(kind):
    log = []
    step = ag.step(nap, idempotent=True, key=lambda *args: None)
    function = {
        "step": ag.step(functools.partial(nap, 20, "b", log), idempotent=True, key=lambda: None),
        "partial": functools.partial(step, 20, "b", log),
        "lambda": lambda: step(20, "b", log),
        "stated": functools.partial(nap, 20, "b", log),
    }[kind]
    plan = plan_of({"a": 1, "c": (1, {"after": "b"})}, log)
    plan.add("b", function, after="a", idempotent=kind == "stated" or None)
    result, run = await session(plan, 10)
    assert (result.pending, run.finished) == (["c", "b"], False)
    result, run = await session(plan)
    assert (result.complete, run.finished, log) == (True, True, ["a", "b", "b", "c"])


@pytest.mark.parametrize("kind", ["async", "lambda", "def", "step"])
@virtual
async def test_an_effect_that_was_cut_off_waits_to_be_settled(kind):
    log = []

    async def charge():
        return await nap(20, "charge", log)

    def eager():
        log.append("charge")
        return nap(20)

    plan = plan_of({"receipt": (1, {"after": "charge"}), "other": 1})
    plan.add("charge", {"async": charge, "lambda": lambda: charge(), "def": eager, "step": ag.step(charge)}[kind])
    for seconds in (10, None):
        result, _ = await session(plan, seconds)
        assert (type(result.failed["charge"]), result.skipped) == (ag.OutcomeUnknown, ["receipt"])
    ag.runs.settle("r", result.failed["charge"].call_id, result="paid")
    result, run = await session(plan)
    assert (result.done["charge"], run.finished, log) == ("paid", True, ["charge"])


@virtual
async def test_an_effect_that_never_began_is_not_stuck():
    refusals = [ag.NotPerformed()]

    async def charge():
        if refusals:
            raise refusals.pop()

    plan = plan_of({"slow": (60, {"idempotent": True}), "unreached": (1, {"after": "slow"})})
    plan.add("charge", charge)
    assert len((await session(plan, 10))[0].missing) == 3
    assert (await session(plan))[0].complete


@pytest.mark.parametrize("idempotent", [None, True])
@virtual
async def test_a_scan_in_a_node_goes_on_where_it_stopped_and_the_report_is_written_again(idempotent):
    seen = []

    @ag.step(idempotent=True)
    async def check(item):
        await anyio.sleep(1)
        seen.append(item)

    @ag.step(idempotent=True)
    async def report():
        return len(plan.results["scan"].done)

    plan = Plan()
    plan.add("scan", lambda: ag.scan(check, range(30), concurrency=1), expected=5, idempotent=idempotent)
    plan.add("report", report, after="scan", expected=1)
    result, run = await session(plan, 20)
    assert 0 < result.done["report"] < 30 and not run.finished
    for _ in range(2):
        result, run = await session(plan)
        assert (result.done["report"], run.finished, seen) == (30, True, list(range(30)))


@virtual
async def test_a_fallback_that_was_acted_on_stays():
    sent = []

    async def send():
        sent.append(plan.results["write"])

    plan = plan_of({"write": (20, {"idempotent": True, "fallback": lambda error: "template"})})
    plan.add("send", send, after="write", expected=1)
    for seconds in (10, None):
        assert (await session(plan, seconds))[0].done["write"] == "template"
    assert sent == ["template"]


@virtual
async def test_finished_nodes_need_no_time(events):
    plan = plan_of(
        {"long": 100, "extra": (100, {"optional": True}), "last": (5, {"after": "long", "idempotent": True})}
    )
    await session(plan, slots=2)
    plan.add("new", functools.partial(nap, 1), after="last", expected=1)
    async with ag.resumable("r"):
        assert (await plan.promise()).expected == pytest.approx(1, rel=0.1)
        with ag.budget(5):
            assert (await plan.run(slots=1, refuse_hopeless=True)).complete
    assert "sla_risk" not in kinds(events)


@virtual
async def test_two_plans_with_the_same_nodes_need_names():
    for _ in range(2):
        async with ag.resumable("r"):
            log = []
            await plan_of({"a": 1}).run()
            with pytest.raises(ag.CheckpointError, match=r"Plan\(name="):
                await plan_of({"a": 2}).run()
            outer = Plan("outer")
            outer.add("a", plan_of({"a": 1}, log, "inner").run)
            assert (await outer.run()).done["a"].done == {"a": "a"}
    assert log == []
    assert sorted(ag.runs.inspect_run("r").notes) == ["plan", "plan:inner", "plan:outer"]


@virtual
async def test_the_note_tells_the_dashboard_what_was_planned_and_what_happened():
    plan = plan_of({"report": (3, {"after": "fetch", "expected": 2}), "fetch": 4, "side": 1})
    await session(plan, 60, slots=2)
    note = ag.runs.inspect_run("r").notes["plan"]
    assert (note["state"], note["seconds"], note["critical_path"]) == ("complete", 7, ["fetch", "report"])
    assert note["promise"]["p5"] < 6 < note["promise"]["p95"] < note["deadline"] == 58
    assert note["nodes"][-1] == {
        "name": "report",
        "after": ["fetch"],
        "optional": False,
        "predicted": 2,
        "source": "expected",
        "state": "done",
        "replayed": False,
        "started": 4,
        "seconds": 3,
        "error_type": None,
    }


def test_a_killed_process_repeats_no_effect():
    script = """
        import asyncio, os, sys
        import agentguard as ag

        async def effect(name):
            print(name, flush=True)
            if name == "b":
                os._exit(9)

        async def main():
            plan = ag.scheduling.Plan()
            for name, seconds in zip("abc", (3, 2, 1)):
                plan.add(name, lambda name=name: effect(name), expected=seconds)
            async with ag.resumable("r"):
                result = await plan.run(slots=1)
            print(*result.done, *(type(error).__name__ for error in result.failed.values()))

        asyncio.run(main())
    """
    assert run_script(script) == (9, "a\nb\n")
    assert ag.runs.inspect_run("r").notes["plan"]["state"] == "running"
    assert run_script(script) == (0, "c\na c OutcomeUnknown\n")


@virtual
async def test_keys_keep_like_plans_apart_in_any_order():
    log = []

    async def onboard(customer):
        plan = Plan("onboard", key=customer)
        plan.add("greet", lambda: nap(1, customer, log))
        return (await plan.run()).done["greet"]

    for customers in (["ann", "bo"], ["bo", "ann"]):
        async with ag.resumable("r"):
            assert (await ag.scan(onboard, customers)).done == [(each, each) for each in customers]
    assert log == ["ann", "bo"]


@virtual
async def test_a_step_that_is_retried_replays_the_nodes_of_its_plan():
    log, errors = [], [ConnectionError()]

    @ag.step(idempotent=True)
    async def outer():
        plan = plan_of({"plain": 1}, log)
        plan.add("step", lambda: ag.step(nap, key=lambda *args: None)(1, "step", log), after="plain")
        result = await plan.run()
        if errors:
            raise errors.pop()
        return result.done

    async with ag.resumable("r"):
        assert await outer() == {"plain": "plain", "step": "step"}
    assert log == ["plain", "step"]
