"""Small pieces of work for plans and pools."""

import functools

import anyio

from agentguard.scheduling import Plan


async def nap(seconds, value=None, log=None):
    if log is not None:
        log.append(value)
    await anyio.sleep(seconds)
    return value


def plan_of(nodes, log=None, name=None):
    """``nodes`` maps a name to its seconds, or to its seconds and options. It is expected to take what it takes."""
    plan = Plan(name)
    for node, given in nodes.items():
        seconds, options = given if isinstance(given, tuple) else (given, {})
        plan.add(node, functools.partial(nap, seconds, node, log), **{"expected": seconds, **options})
    return plan


async def timed(awaitable):
    started = anyio.current_time()
    result = await awaitable
    return result, anyio.current_time() - started
