"""Blocking code is one line of work to its run, whichever threads and loops serve it."""

import itertools
from contextlib import suppress

import pytest

from agentguard import sync as ag


class Crash(BaseException):
    pass


@ag.step
def pay(amount):
    return amount


@ag.step
async def pay_async(amount):
    return amount


def in_a_body(amounts):
    @ag.step(timeout=3600, idempotent=True, key=lambda: "the same")
    def order():
        pay(amounts.pop())
        raise Crash

    order()


def on_a_loop(amounts):
    pay_async(amounts.pop())
    raise Crash


@pytest.mark.parametrize("work", [in_a_body, on_a_loop])
def test_with_no_other_task_a_diverged_effect_is_refused_at_once(work):
    amounts = [1, 2]
    with suppress(Crash), ag.resumable("order"):
        work(amounts)
    with pytest.raises(ag.CheckpointError, match="diverged"), ag.resumable("order"), ag.budget(15):
        work(amounts)


def test_items_that_were_acted_on_replay():
    fresh, paid = itertools.count(), []

    @ag.step(idempotent=True)
    def amounts():
        yield next(fresh)
        raise ConnectionError

    @ag.step
    def send(amount):
        paid.append(amount)

    for _ in range(2):
        with suppress(Crash), ag.resumable("stream"), ag.budget(15):
            for amount in amounts():
                send(amount)
                raise Crash
    assert paid == [0]


def test_a_wait_in_a_plans_node_parks():
    @ag.step(idempotent=True)
    def ask():
        return ag.wait_for("approval", park=True)

    def work():
        plan = ag.scheduling.Plan("review")
        plan.add("ask", ask)
        return plan.run().done

    with ag.resumable("review") as run, ag.budget(15):
        work()
    assert run.parked
    ag.runs.signal("review", "approval", 5)
    with ag.resumable("review"):
        assert work() == {"ask": 5}
