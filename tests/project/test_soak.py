"""A short, bounded soak: every kind of fault at once, in runs that keep being cut off."""

from tests.support import run_script

SOAK = """
    import asyncio, collections, contextlib, logging, random, threading, time
    import psutil
    import agentguard as ag
    from agentguard.scheduling import Pool

    logging.disable()
    ag.configure(retrain=False)
    rng, pool, effects, faults = random.Random(7), Pool(6), collections.Counter(), collections.Counter()

    async def stubborn():
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)

    async def refuse():
        raise ConnectionError

    def step(function, **options):
        return ag.step(function, idempotent=True, attempts=1, timeout=0.05, key=lambda *args: None, **options)

    FAULTS = {
        "hang": lambda: step(asyncio.sleep)(60),
        "thread": lambda: step(time.sleep)(0.2),
        "stubborn": lambda: step(stubborn, isolate="task")(),
        "command": lambda: step(ag.run_process)("sleep 60 | cat"),
        "process": lambda: step(time.sleep, name="isolated", isolate="process")(60),
        "refusal": refuse,
    }

    @ag.step(idempotent=False)
    async def pay(order):
        effects[order] += 1
        await asyncio.sleep(rng.random() / 100)

    @ag.step(idempotent=True, timeout=ag.learned(5), backoff=0.01, pool=pool, fallback=lambda error, order: "late")
    async def handle(order):
        with contextlib.suppress(ag.OutcomeUnknown):
            await pay(order)
        if rng.random() < 0.3:
            faults[kind := rng.choice(list(FAULTS))] += 1
            await FAULTS[kind]()

    def held():
        me = psutil.Process()
        commands = [child for child in me.children(recursive=True) if child.name() in ("sleep", "cat")]
        threads = [thread for thread in threading.enumerate() if thread.name == "agentguard-step"]
        return len(asyncio.all_tasks()) - 1, ag.stray_threads(), len(commands), len(threads)

    async def main():
        complete = False
        for session in range(200):
            with ag.budget(rng.uniform(0.05, 0.6) + session / 20, optional=True):
                with contextlib.suppress(ag.RunLocked):  # On a busy machine the last session may still be closing.
                    async with ag.resumable("soak"):
                        result = await ag.scan(handle, range(400), concurrency=12, reserve=0)
                        complete = result.complete
            if complete:
                break
        for _ in range(300):
            if not any(held()):
                break
            await asyncio.sleep(0.1)
        # A fallback's value stands once an effect has followed it, even if its own order was never paid.
        accounted = effects.keys() | {order for order, value in result.done if value == "late"}
        assert len(effects) > 350
        print(complete, session > 0, len(faults), len(accounted), max(effects.values()), held())

    asyncio.run(main())
"""


def test_mixed_faults_repeat_no_effect_and_leave_nothing_behind():
    assert run_script(SOAK) == (0, "True True 6 400 1 (0, 0, 0, 0)\n")
