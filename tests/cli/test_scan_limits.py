"""``--timeout auto``, under the virtual clock."""

import asyncio
from contextlib import ExitStack

import pytest

import agentguard as ag
from agentguard._cli.scan.earlier import Earlier, Request
from agentguard._cli.scan.inputs import OwnFiles
from agentguard._cli.scan.items import Template
from agentguard._cli.scan.outputs import OutputFiles
from agentguard._cli.scan.runner import Rules, Runner, Task
from agentguard.stores import open_store


def run(seconds_of_each, *, effects=False):
    """Returns the last item's task, how long it took, whether it ended well, and what the scan said."""
    said = []

    async def sleep(words, sink, **options):
        await asyncio.sleep(float(words[1]))
        return 0

    async def main(stack):
        store, command = open_store(), ("sleep",)
        earlier = Earlier(Request(store, command, effects, False), "run", None)
        files = OutputFiles(store, "run", stack)
        runner = Runner(Rules(Template(command), effects), earlier, files, OwnFiles(None), said.append, sleep)
        async with ag.resumable("run"):
            for number, seconds in enumerate(seconds_of_each):
                task, ok = Task((str(seconds),)), True
                with ag.budget() as scope:
                    try:
                        await runner.run(number, task)
                    except ag.BudgetExceeded:
                        ok = False
        return task, scope.elapsed, ok, said

    with ExitStack() as stack:
        return ag.testing.run(main, stack)


def test_the_limit_never_falls_below_a_minute():
    task, _, ok, said = run([0.01] * 400 + [59])
    assert (ok, task.cuts, said) == (True, (), [])


def test_a_cut_is_reported_and_the_item_gets_longer():
    task, _, ok, said = run([0.01] * 400 + [300])
    assert ok
    assert len(said) == len(task.cuts) > 0
    assert all(line.startswith("cut: 300: ") for line in said)


@pytest.mark.parametrize("before", [[], [0.01] * 400, [500] * 400], ids=["first", "after quick", "after slow"])
@pytest.mark.parametrize("effects", [False, True])
def test_a_hung_item_costs_at_most_half_an_hour(before, effects):
    _, took, ok, _ = run([*before, 1e6], effects=effects)
    assert not ok
    assert 600 <= took <= 1800.001
