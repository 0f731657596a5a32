"""A call never gets the result of another thread's work, or of another object."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import agentguard as ag
from agentguard import sync


@pytest.mark.parametrize("with_loop", [False, True])
def test_work_in_a_thread_pool_gets_its_own_results_whichever_comes_first(with_loop):
    def new_sandbox() -> str:
        return ag.idempotency_key()

    def enter(order):
        turns = {user: threading.Event() for user in order}
        turns[order[0]].set()

        def work(user):
            assert turns[user].wait(30)
            sandbox = asyncio.run(ag.step(new_sandbox)()) if with_loop else sync.step(new_sandbox)()
            turns[order[(order.index(user) + 1) % 3]].set()
            return sandbox

        with sync.resumable("r"), ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, "abc"))

    first = enter("abc")
    assert len(set(first)) == 3
    assert enter("cba") == first


class Greets:
    @ag.step(idempotent=True)
    async def greet(self) -> str:
        return self.user


class Updated(Greets):
    def __init__(self, region="eu", **options):
        self.region = region
        self.__dict__.update(options)


class Delegated(Greets):
    def __init__(self, user):
        self.log_in(user)

    def log_in(self, user):
        self.user = user


class Namespace(SimpleNamespace, Greets): ...


@pytest.mark.parametrize("kind", [Updated, Delegated, Namespace])
def test_fields_count_however_the_constructor_stores_them(kind):
    async def enter(user):
        async with ag.resumable("r"):
            return await kind(user=user).greet()

    assert [ag.testing.run(enter, user) for user in ("ann", "bo", "ann")] == ["ann", "bo", "ann"]


def test_work_that_reuses_a_pools_thread_is_a_task_of_its_own():
    new_sandbox = sync.step(ag.idempotency_key)

    def work(user):
        return user, new_sandbox()

    def enter(users):
        with sync.resumable("r"), ThreadPoolExecutor(1) as pool:
            return dict(pool.map(work, users))

    assert enter("abc") == enter("cba")
