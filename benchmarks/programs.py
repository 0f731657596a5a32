"""Random programs for the crash benchmark: each is run, crashed and resumed, and judged by the effects that it made.

A program is deterministic apart from its steps and its timing. Its steps return a new token each time they really run,
take another time and fail differently in each session, and it hands every token that it has to its next effect.
At its end the effects that it believes it has made must be exactly those made, each by the task that believes so.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import random
import uuid

import anyio
import trio.testing

import agentguard as ag
from agentguard.scheduling import Plan
from agentguard.stores import open_store

CRASHES = 3
PAUSES = (0, 0, 0.01, 0.3, 0.7, 1.9)
_world = contextvars.ContextVar("world")
_owner = contextvars.ContextVar("owner")


def generate(rng):
    """A list of (kind, number, parts...)."""
    numbers = itertools.count()

    def block(depth):
        return [statement(depth) for _ in range(rng.randint(1, 3))]

    def statement(depth):
        kinds = ["read", "read", "write", "write", "same read", "same write", "pause", "stream", "fallback", "retry"]
        if depth and rng.random() < 0.45:
            kinds = list(_COMPOUND)
        kind, number = rng.choice(kinds), next(numbers)
        if kind not in _COMPOUND:
            return kind, number, rng.choice(PAUSES)
        return kind, number, [block(depth - 1) for _ in range(_COMPOUND[kind] or rng.randint(2, 3))]

    return block(rng.randint(1, 3)) + block(1)


# With the number of blocks in each, where that is fixed.
_COMPOUND = {
    "nested": 1,
    "branch": 1,
    "scan": 1,
    "plan": 0,
    "tasks": 0,
    "semaphore": 0,
    "lock": 0,
    "queue": 1,
    "catch": 2,
    "compensate": 1,
    "optional": 1,
    "give up": 1,
    "first come": 0,
    "impatient": 1,
    "fail together": 0,
}


class World:
    """What outlives a session: the effects made, and the dice."""

    def __init__(self, rng):
        self.rng = rng
        self.made = {}
        self.in_flight = {}
        self.tokens = itertools.count()
        self.failure_rate = 0.0
        self.events = 0
        self.crash_at = None
        self.crash = None

    async def work(self):
        self.tick()
        await anyio.sleep(self.rng.uniform(0.01, 1))
        self.tick()

    def tick(self):
        self.events += 1
        if self.events == self.crash_at:
            self.crash()


@ag.step(idempotent=True, attempts=1)
async def read(name: str, known: tuple, may_fail: bool) -> int:
    world = _world.get()
    await world.work()
    if may_fail and world.rng.random() < world.failure_rate:
        raise ConnectionError(name)
    return next(world.tokens)


@ag.step(idempotent=False)
async def write(name: str, known: tuple) -> int:
    world = _world.get()
    token = next(world.tokens)
    world.made[token] = _owner.get()
    world.in_flight[ag.idempotency_key()] = token
    await world.work()
    return token


@ag.step(idempotent=True, attempts=1, fallback=lambda error, name: -1)
async def read_or_default(name: str) -> int:
    return await read(name, (), True)


@ag.step(idempotent=True)
async def stream(name: str):
    for _ in range(2):
        await _world.get().work()
        yield next(_world.get().tokens)


@dataclasses.dataclass
class Task:
    """One line of a program's work. ``believed`` is shared by all, and maps an effect's token to its owner."""

    path: str
    believed: dict
    known: list = dataclasses.field(default_factory=list)
    may_fail: bool = False
    may_write: bool = True

    def child(self, name, **changes):
        return dataclasses.replace(self, path=f"{self.path}/{name}", known=list(self.known[-2:]), **changes)

    async def write(self, name, known):
        if not self.may_write:
            return
        _owner.set(self.path)
        token = await write(name, known)
        self.believed[token] = self.path
        self.known.append(token)

    async def run(self, block):
        for kind, number, detail in block:
            await getattr(self, "do_" + kind.replace(" ", "_"))(f"{self.path}#{number}", detail)

    async def do_read(self, name, _):
        self.known.append(await read(name, tuple(self.known[-2:]), self.may_fail))

    async def do_write(self, name, _):
        await self.write(name, tuple(self.known))

    async def do_same_read(self, name, _):
        self.known.append(await read("same", (), False))

    async def do_same_write(self, name, _):
        await self.write("same", ())

    async def do_pause(self, name, seconds):
        await anyio.sleep(seconds)

    async def do_stream(self, name, _):
        self.known.append(tuple([token async for token in stream(name)]))

    async def do_fallback(self, name, _):
        self.known.append(await read_or_default(name))

    async def do_retry(self, name, _):
        for _ in range(3):
            with contextlib.suppress(ConnectionError):
                return self.known.append(await read(name, (), True))
        return None

    async def do_nested(self, name, blocks):
        inner = self.child(name.rpartition("#")[2], believed={})
        known, believed = await nested(name, lambda: _reporting(inner, blocks[0]))
        self.known += known
        self.believed.update(believed)

    async def do_branch(self, name, blocks):
        with ag.branch(name):
            await self.run(blocks[0])

    async def _together(self, name, blocks, guard=contextlib.nullcontext):
        """A failure in one task would cut the effects of the others, so none fails."""
        tasks = [self.child(f"{name.rpartition('#')[2]}.{place}", may_fail=False) for place in range(len(blocks))]
        await _all([(_guarded, task.path, task, block, guard) for task, block in zip(tasks, blocks, strict=True)])
        self.known += [token for task in tasks for token in task.known[-1:]]

    async def do_tasks(self, name, blocks):
        await self._together(name, blocks)

    async def do_semaphore(self, name, blocks):
        semaphore = anyio.Semaphore(2)
        await self._together(name, blocks, lambda: semaphore)

    async def do_lock(self, name, blocks):
        lock = anyio.Lock()
        await self._together(name, blocks, lambda: lock)

    async def do_queue(self, name, blocks):
        jobs = [self.child(f"{name.rpartition('#')[2]}.{place}", may_fail=False) for place in range(4)]
        waiting = collections.deque(jobs)

        async def worker():
            while waiting:
                job = waiting.popleft()
                await job.do_read(job.path, None)  # Workers may take other jobs next time, so a job says which it is.
                await job.run(blocks[0])

        await _all([(worker,), (worker,)])
        self.known += [job.known[-1] for job in jobs]

    async def do_scan(self, name, blocks):
        number = name.rpartition("#")[2]

        async def one(place):
            task = self.child(f"{number}.{place}", may_fail=True)
            await task.run(blocks[0])
            return task.known[-1:]

        result = await ag.scan(
            lambda item: one(item[1]), [(name, place) for place in range(3)], concurrency=2, reserve=0
        )
        self._take(result.complete, [error for _, error in result.failed], [value for _, value in result.done])

    async def do_plan(self, name, blocks):
        plan = Plan(name)
        for place, block in enumerate(blocks):
            task = self.child(f"{name.rpartition('#')[2]}.{place}", may_fail=True, believed={})
            arguments = task.path, lambda task=task, block=block: _reporting(task, block)
            plan.add(str(place), nested, args=arguments, after=["0"] if place == 2 else ())
        result = await plan.run(slots=2, reserve=0)
        for _, believed in result.done.values():
            self.believed.update(believed)
        self._take(result.complete, result.failed.values(), [known[-1:] for known, _ in result.done.values()])

    def _take(self, is_complete, errors, values):
        for error in errors:
            if not isinstance(error, ConnectionError):
                raise error
        if not is_complete:
            raise Incomplete
        self.known += [token for value in values for token in value]

    async def do_catch(self, name, blocks):
        try:
            self.known.append(await read(name, (), True))
        except ConnectionError:
            await self.run(blocks[1])
        else:
            await self.run(blocks[0])

    async def do_compensate(self, name, blocks):
        try:
            try:
                self.known.append(await read(name, (), True))
            except ConnectionError:
                await self.write(name + " undo", ())
                raise
        except ConnectionError:
            return
        await self.run(blocks[0])

    async def do_optional(self, name, blocks):
        """An effect that a budget cuts has an unknown outcome, which no program can believe in, so these only read."""
        task = self.child(name.rpartition("#")[2], may_write=False, may_fail=False)
        with ag.budget(1.2, optional=True):
            await task.run([each for each in blocks[0] if not _holds(each, ("scan", "plan"))])
        self.known += task.known

    async def do_impatient(self, name, blocks):
        task = self.child(name.rpartition("#")[2], may_write=False, may_fail=False)
        with anyio.move_on_after(0.5):
            await task.do_read(name, None)
        self.known += task.known
        await self.run(blocks[0])

    async def do_give_up(self, name, blocks):
        inner = self.child(name.rpartition("#")[2], believed={}, may_fail=False)

        async def work():
            await inner.run(blocks[0])
            try:
                await read(name, (), True)
            except ConnectionError as error:
                await inner.write(name + " undo", ())
                raise Undone(inner.believed) from error
            return inner.known, inner.believed

        try:
            self.believed.update((await nested(name, work))[1])
        except Undone as undone:
            self.believed.update(undone.believed)

    async def do_first_come(self, name, blocks):
        async def one(place):
            self.known.append(await read(f"{name}.{place}", (), False))

        await _all([(one, place) for place in range(len(blocks))])

    async def do_fail_together(self, name, blocks):
        async def one(place):
            self.known.append(await read(f"{name}.{place}", (), True))

        try:
            await _all([(one, place) for place in range(len(blocks))])
        except ConnectionError:
            self.known.append("failed")


class Undone(Exception):
    def __init__(self, believed):
        super().__init__("undone")
        self.believed = believed


class Incomplete(Exception):
    """The program gives up, and is entered again."""


@ag.step(idempotent=True, attempts=1, key=lambda name, work: name)
async def nested(name: str, work) -> tuple:
    return await work()


async def _reporting(task, block):
    await task.run(block)
    return task.known, task.believed


async def _guarded(path, task, block, guard):
    await task.run(block[:-1])
    async with guard():
        await task.run(block[-1:])


def _holds(statement, kinds):
    kind, _, detail = statement
    return kind in kinds or (kind in _COMPOUND and any(_holds(each, kinds) for block in detail for each in block))


async def _all(calls):
    try:
        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(*call)
    except BaseExceptionGroup as errors:
        raise next((each for each in errors.exceptions if isinstance(each, Exception)), errors) from None


class _Mortal:
    """A store whose process can die: from then on nothing more reaches it."""

    def __init__(self, store):
        self._store = store
        self.is_dead = False

    def __getattr__(self, name):
        return getattr(self._store, name)

    def append(self, appends):
        return [None] * len(appends) if self.is_dead else self._store.append(appends)


@functools.cache
def _store():
    return _Mortal(open_store("memory://programs"))


def _session(program, world, store, run_id, backend):
    """Returns what the program believes, or the error that it ended in, or None if it crashed."""

    async def main():
        _world.set(world)
        made_before = None
        with anyio.CancelScope() as life:

            def crash():
                nonlocal made_before
                store.is_dead, made_before = True, dict(world.made)
                life.cancel()

            world.crash = crash
            try:
                async with ag.resumable(run_id, store=store):
                    task = Task("", {}, may_fail=True)
                    await task.run(program)
                if not store.is_dead:
                    return task.believed
            except (ConnectionError, Incomplete, ag.AgentGuardError) as error:
                if not store.is_dead:
                    return error
        world.made = made_before
        return None

    if backend == "asyncio":
        return ag.testing.run(main)
    return anyio.run(main, backend="trio", backend_options={"clock": trio.testing.MockClock(autojump_threshold=0)})


def trial(seed, backend="asyncio"):
    """Crash one program three times and then let it finish. Returns "right", "refused" or "wrong", and the detail."""
    rng = random.Random(seed)
    program, world, run_id = generate(rng), World(rng), uuid.uuid4().hex
    store = _store()
    try:
        for session in range(CRASHES + 4):
            world.events, world.crash_at = 0, rng.randint(1, 16) if session < CRASHES else None
            world.failure_rate = 0.3 if session <= CRASHES else 0.0
            outcome = _session(program, world, store, run_id, backend)
            store.is_dead = False
            if isinstance(outcome, ag.AgentGuardError) and not isinstance(outcome, ag.OutcomeUnknown):
                return "refused", str(outcome)
            if isinstance(outcome, dict) and outcome != world.made:
                return "wrong", f"it believes and made differ in {outcome.items() ^ world.made.items()}"
            if isinstance(outcome, dict) and session > CRASHES:
                return "right", ""
            _settle(world, store, run_id)
        return "refused", f"it never finished: {outcome!r}"
    finally:
        store.delete(store.acquire(run_id, "the benchmark", 60))


def _settle(world, store, run_id):
    """As an operator would: look each unknown outcome up by its idempotency key."""
    if store.entry(run_id) is None or not any(True for _ in store.read(run_id)):
        return
    for call in ag.runs.inspect_run(run_id, store=store).unsettled:
        if (token := world.in_flight.get(call.idempotency_key)) in world.made:
            ag.runs.settle(run_id, call.id, result=token, store=store)
        else:
            ag.runs.settle(run_id, call.id, rerun=True, store=store)


def trials(seeds, backend):
    """The seeds that were not right, by verdict."""
    found = {"wrong": {}, "refused": {}}
    for seed in seeds:
        verdict, detail = trial(seed, backend)
        if verdict != "right":
            found[verdict][seed] = detail
    return found
