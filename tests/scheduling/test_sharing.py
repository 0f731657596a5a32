"""How a plan divides the enclosing budget."""

from pathlib import Path

import anyio
import pytest

import agentguard as ag
from agentguard.scheduling import Plan
from tests.scheduling.helpers import nap, plan_of, timed
from tests.support import on_virtual_backends, run_script, run_virtually, virtual

HANG = 1e6


async def run_within(seconds, plan, slots=1):
    with ag.budget(seconds):
        return await plan.run(slots=slots, reserve=1e-6)


@virtual
async def test_stages_share_by_their_predictions_and_pass_unused_time_on():
    async def left():
        return ag.remaining()

    plan = Plan()
    plan.add("a", left, expected=10)
    plan.add("b", left, expected=10, after="a")
    plan.add("c", left, expected=20, after="b")
    assert (await run_within(44, plan)).done == pytest.approx({"a": 11, "b": 44 - 25, "c": 44})


@on_virtual_backends
@pytest.mark.parametrize("after", [["a"], []])
@pytest.mark.parametrize(("takes", "seconds"), [(80, 100), (18, 30)])
def test_a_node_that_runs_over_lives_while_the_plan_has_time(backend, after, takes, seconds):
    plan = plan_of({"a": (takes, {"expected": 2, "priority": 1}), "b": (10, {"after": after})})
    assert run_virtually(backend, lambda: run_within(seconds, plan)).complete


def test_trios_mock_clock_stands_still_while_history_is_first_read():
    script = """
        import trio, trio.testing
        from agentguard.scheduling import Plan

        async def main():
            plan = Plan()
            plan.add("a", lambda: trio.sleep(7))
            await plan.run()
            print(trio.current_time())

        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    """
    assert run_script(script) == (0, "7.0\n")
    assert not Path(".agentguard").exists()


@virtual
async def test_a_step_inside_a_node_outlives_the_share_too():
    plan = plan_of({"b": (10, {"after": "a"})})
    plan.add("a", lambda: ag.step(nap, timeout=60)(19), expected=1)
    assert (await run_within(30, plan)).complete


@virtual
async def test_a_scan_and_a_fallback_leave_time_for_the_stage_after():
    plan = plan_of({"report": (10, {"after": ["scan", "ask"]})})
    plan.add("scan", lambda: ag.scan(ag.step(nap), [1] * 1000, concurrency=1), expected=10)
    plan.add("ask", lambda: ag.step(nap, fallback=lambda error, seconds: "template")(HANG), expected=10)
    result = await run_within(60, plan, slots=2)
    assert result.complete and result.done["ask"] == "template"
    assert 40 < len(result.done["scan"].done) < 50


@on_virtual_backends
def test_a_hung_node_gives_its_slot_to_those_that_can_still_finish(backend):
    plan = plan_of({"hung": (HANG, {"expected": 5}), "child": (1, {"after": "hung"}), "a": 4, "b": 4})
    result = run_virtually(backend, lambda: run_within(60, plan))
    assert (list(result.done), result.skipped) == (["a", "b"], ["child"])
    assert "'hung' was cut off" in str(result.failed["hung"])


@pytest.mark.parametrize(("takes", "finished"), [(10, 5), (25, 2), (4, 10)])
@virtual
async def test_with_too_little_time_as_many_as_can_be_are_finished(takes, finished):
    result = await run_within(55, plan_of({str(index): (takes, {"expected": 10}) for index in range(10)}))
    assert len(result.done) == finished
    assert len(result.pending) == 10 - finished


@virtual
async def test_nodes_that_are_all_far_slower_than_predicted_are_not_all_cut():
    result = await run_within(30, plan_of({str(index): (4, {"expected": 1}) for index in range(40)}))
    assert (len(result.failed), len(result.done)) == (1, 6)


@virtual
async def test_a_plan_stops_ahead_of_the_deadline_with_what_it_has():
    with ag.budget(10):
        result, seconds = await timed(plan_of({"a": 1, "b": (60, {"after": "a"}), "c": (1, {"after": "b"})}).run())
    assert (result.done, result.pending, seconds) == ({"a": "a"}, ["b", "c"], pytest.approx(9))


@virtual
async def test_nothing_starts_once_time_is_up():
    log = []
    with ag.budget(1):
        assert (await plan_of({"a": 0}, log).run(reserve=5)).pending == ["a"]
    assert log == []


@pytest.mark.parametrize(("seconds", "missing"), [(100, []), (30, ["polish", "enrich"])])
@virtual
async def test_optional_nodes_are_dropped_first(seconds, missing):
    nodes = {
        "fetch": 10,
        "enrich": (20, {"after": "fetch", "optional": True}),
        "polish": (1, {"after": "enrich", "optional": True}),
        "report": (10, {"after": ["fetch", "enrich"]}),
    }
    assert (await run_within(seconds, plan_of(nodes))).missing == missing


@on_virtual_backends
@pytest.mark.parametrize("after", [["extra"], []])
def test_an_optional_node_that_hangs_never_costs_a_required_one(backend, after):
    plan = plan_of({"extra": (HANG, {"expected": 20, "optional": True}), "report": (10, {"after": after})})
    result = run_virtually(backend, lambda: run_within(60, plan))
    assert (list(result.done), result.dropped) == (["report"], ["extra"])


@virtual
async def test_an_optional_node_gets_the_time_that_required_ones_did_not_use():
    log = []
    plan = plan_of({"extra": (20, {"optional": True}), "needed": (1, {"expected": 15})}, log)
    assert (await run_within(25, plan)).complete
    assert log == ["needed", "extra"]


@virtual
async def test_finished_nodes_keep_an_idle_limit_alive():
    with ag.budget(idle=3):
        assert (await plan_of(dict.fromkeys("abcd", 2)).run(slots=1)).complete
        assert anyio.current_time() == pytest.approx(8)
