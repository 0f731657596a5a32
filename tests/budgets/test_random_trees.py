"""Random trees of budgets, against a model that knows only arithmetic."""

import asyncio
import math
import random

import anyio
import pytest

import agentguard as ag
from tests.support import on_virtual_backends, run_virtually


def random_tree(rng, depth):
    # Dyadic numbers keep the model exact, and make ties common.
    options = {"seconds": rng.choice([None, 1, 2, 4, 8, 16]), "reserve": rng.choice([0, 0, 1, 4])}
    options["share"] = rng.choice([None, None, 0.5, 1])
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))] if depth else []
    return options, rng.choice([0, 0.5, 1, 3]), rng.choice(["in turn", "group", "tasks"]), children


async def walk(tree, name, outer_deadline, outer_owner, blames, backend):
    options, pause, how, children = tree
    start = anyio.current_time()
    own = min(start + (options["seconds"] or math.inf), outer_deadline - options["reserve"])
    if options["share"]:
        own = min(own, start + options["share"] * (outer_deadline - start))
    deadline, owner = (own, name) if max(own, start) < outer_deadline else (outer_deadline, outer_owner)

    def descend(index):
        return walk(children[index], f"{name}/{index}", deadline, owner, blames, backend)

    try:
        with ag.budget(name=name.rpartition("/")[2], **options):
            assert start < deadline, "it started with no time left"
            assert ag.remaining() == deadline - start
            await anyio.sleep(pause)
            if how == "in turn":
                for index in range(len(children)):
                    await descend(index)
            elif how == "tasks" and backend == "asyncio":
                await asyncio.gather(*map(descend, range(len(children))))
            else:
                async with anyio.create_task_group() as group:
                    for index in range(len(children)):
                        group.start_soon(descend, index)
            if not children:
                await anyio.sleep_forever()
    except ag.BudgetExceeded as error:
        assert error.path == owner
        assert anyio.current_time() == max(start, deadline)
        if owner != name:
            raise
        blames.append(name)
    finally:
        assert anyio.current_time() <= max(start, deadline), "it outlived its deadline"


@on_virtual_backends
@pytest.mark.parametrize("batch", range(4))
def test_no_child_outlives_its_parent_and_the_right_budget_is_blamed(backend, batch):
    blames = []
    for seed in range(100 * batch, 100 * batch + 100):
        tree = random_tree(random.Random(seed), 4)

        async def main(tree=tree):
            with ag.budget(16, name="root", optional=True, on_timeout=lambda error: blames.append(error.path)):
                await walk(tree, "root/top", anyio.current_time() + 16, "root", blames, backend)

        run_virtually(backend, main)
    assert "root" in blames
    assert any(name.count("/") >= 3 for name in blames)
