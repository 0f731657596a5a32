"""Runs the tests of steps, runs and scans a second time, through ``agentguard.sync``.

The test's own source stays async. It is driven in a thread with no event loop, where ``ag.step``, ``ag.scan`` and
``async with ag.resumable`` call their blocking forms, and a sleep blocks. Tests that start tasks have no such form.
"""

import asyncio
import functools
import inspect
import re
from math import inf
from pathlib import Path

import anyio
import pytest

import agentguard as ag
from agentguard import sync
from agentguard._budgets.blocking_loop import drive
from agentguard._isolation import threads
from agentguard._runtime.loop import running_loop
from tests import support

FOLDERS = ("steps", "runs")
NEEDS_TASKS = re.compile(
    r"asyncio\.(?!sleep)|anyio\.(?!sleep|current_time)|async for|anext|aclos|\byield\b|isolate=\"task\"|Plan\b"
)
NOT_ADAPTED = {
    # The adapters below hide a function's own signature and its binding. tests/sync checks both.
    "test_methods_are_steps_with_variants",
    "test_an_effect_called_wrongly_has_not_started",
    # Threads start in no fixed order.
    "test_a_timestamp_is_noticed_in_a_scanned_effect_and_in_a_fallbacks",
    # A hundred threads take real time on a busy machine, and the virtual clock counts it.
    "test_a_scan_that_expires_at_600_does_the_other_400_next_time",
}


def pytest_generate_tests(metafunc):
    test = metafunc.function
    if getattr(test, "is_virtual", False) and Path(metafunc.module.__file__).parent.name in FOLDERS:
        helpers = [test.__wrapped__.__globals__.get(name) for name in test.__wrapped__.__code__.co_names]
        ours = [each for each in helpers if inspect.isfunction(each) and each.__module__ == test.__module__]
        source = "".join(map(inspect.getsource, (test, *ours)))
        if not NEEDS_TASKS.search(source) and test.__name__ not in NOT_ADAPTED:
            metafunc.parametrize("style", ["async", "blocking"], indirect=True)


@pytest.fixture(autouse=True)
def style(request, monkeypatch):
    if getattr(request, "param", None) == "blocking":
        monkeypatch.setattr(support, "run_main", lambda main: ag.testing.run_blocking(lambda: drive(main())))
        monkeypatch.setattr(ag, "step", step)
        monkeypatch.setattr(ag, "scan", scan)
        monkeypatch.setattr(threads, "emit", lambda *event: None)  # A cut thread is a stray, and a cut task is not.
        for module in (asyncio, anyio):
            monkeypatch.setattr(module, "sleep", _blocking_where_needed(module.sleep))
        monkeypatch.setattr(anyio, "current_time", lambda: running_loop().now())
        monkeypatch.setattr(anyio, "sleep_forever", lambda: anyio.sleep(inf))


def _blocking_where_needed(sleep):
    async def either(seconds, *args):
        loop = running_loop()
        return await (loop.sleep(seconds) if loop.blocking else sleep(seconds, *args))

    return either


def plain(function):
    """An async function of a test, as the plain function that blocking code would have."""
    if isinstance(function, list | tuple):
        return [plain(each) for each in function]
    if isinstance(function, functools.partial):
        return functools.partial(plain(function.func), *function.args, **function.keywords)
    if hasattr(function, "blocking_step"):
        return function.blocking_step
    if not inspect.isfunction(function):
        return function

    @functools.wraps(function)
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        return drive(result) if inspect.iscoroutine(result) else result

    return call


def awaitable(blocking):
    @functools.wraps(blocking)
    async def call(*args, **kwargs):
        return blocking(*args, **kwargs)

    call.blocking_step = blocking
    call.with_options = lambda **options: awaitable(blocking.with_options(**_plain_options(options)))
    return call


def _plain_options(options):
    return {name: plain(value) if name == "fallback" else value for name, value in options.items()}


def step(function=None, /, **options):
    if function is None:
        return functools.partial(step, **options)
    return awaitable(sync.step(plain(function), **_plain_options(options)))


async def scan(function, items, **options):
    return sync.scan(plain(function), items, **options)
