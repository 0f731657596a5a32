"""The cost of a budget, a step, an estimate and the import, each beside its peer."""

import asyncio
import random
import subprocess
import sys

import anyio

import agentguard as ag
from agentguard.prediction import live
from benchmarks.timing import interleave, repeated, use_cached_bytecode

ROUNDS = 21


async def budget():
    def entering(scope):
        async def contender():
            for _ in range(50):
                for _ in range(100):
                    with scope(10):
                        pass
                await asyncio.sleep(0)
            return 5000

        return contender

    async def native():
        async with asyncio.timeout(10):
            pass

    contenders = {"ours": entering(ag.budget), "anyio.fail_after": entering(anyio.fail_after)}
    return await interleave({**contenders, "asyncio.timeout": repeated(native, 5000)}, ROUNDS)


def _resilient(work):
    import pyresilience

    return pyresilience.resilient(
        retry=pyresilience.RetryConfig(max_attempts=4),
        timeout=pyresilience.TimeoutConfig(seconds=10),
        fallback=pyresilience.FallbackConfig(handler=lambda error: 0),
    )(work)


async def step(recording=False):
    import tenacity
    from opentelemetry import trace

    if recording:
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        provider = TracerProvider()
        provider.add_span_processor(SpanProcessor())
        trace.set_tracer_provider(provider)
    tracer = trace.get_tracer("by hand")

    async def work():
        return 1

    @tenacity.retry(stop=tenacity.stop_after_attempt(4), wait=tenacity.wait_exponential_jitter(), reraise=True)
    async def attempt():
        with anyio.fail_after(10):
            return await work()

    async def by_hand():
        with tracer.start_as_current_span("execute_tool work"):
            try:
                return await attempt()
            except TimeoutError:
                return 0

    calls = {"ours": ag.step(work, timeout=10, idempotent=True, fallback=lambda error: 0)}
    calls["tenacity + fail_after + span"] = by_hand
    if not recording:
        calls["pyresilience"] = _resilient(work)
    return await interleave({name: repeated(call, 2000) for name, call in calls.items()}, ROUNDS)


async def learned_step():
    """Calls of a brief step share a prediction only if their inputs are equal, so both kinds are timed."""
    ag.configure(retrain=False)

    async def work():
        return 1

    ours = ag.step(work, timeout=ag.learned(10), idempotent=True, fallback=lambda error: 0)
    calls = {"ours": ours, "pyresilience": _resilient(work)}
    calls["ours with a new size each call"] = ours.with_options(name="sized", size=lambda: 1 + random.random())

    def with_history_written(call):
        async def contender():
            units = await repeated(call, 2000)()
            live.flush()  # Or our writer's thread would take its time out of the next contender's turn.
            return units

        return contender

    return await interleave({name: with_history_written(call) for name, call in calls.items()}, ROUNDS)


async def estimate():
    import numpy as np
    import xgboost

    rng = random.Random(1)
    limit, predictor = ag.learned(default=300), ag.Predictor()

    def ask():
        size, region = rng.lognormvariate(3, 1), rng.choice(["eu", "us"])
        found = predictor.estimate("scan", limit, size=size, tenant=f"t{rng.randrange(9)}", features={"region": region})
        return found, size * (3 if region == "eu" else 1) * rng.lognormvariate(-2, 0.3)

    for _ in range(5000):
        predictor.observe(*ask(), "ok")
    predictor.fit()
    assert ask()[0].source == "model"

    table = np.random.default_rng(1).random((5000, 16))
    options = {"objective": "reg:quantileerror", "quantile_alpha": 0.97, "nthread": 1}
    booster = xgboost.train(options, xgboost.DMatrix(table, table.sum(axis=1)), 100)

    async def ours():
        return predictor.estimate(
            "scan", limit, size=1 + 50 * rng.random(), tenant="t1", features={"region": "eu"}
        ).timeout

    async def peer():
        return booster.predict(xgboost.DMatrix(table[:1], nthread=1))

    return await interleave({"ours": repeated(ours, 1000), "XGBoost": repeated(peer, 300)}, ROUNDS)


def importing():
    """Timed inside each process, so that starting Python is in neither figure."""

    def seconds(statement):
        code = f"import time; started = time.perf_counter(); {statement}; print(time.perf_counter() - started)"
        return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)

    use_cached_bytecode()
    statements = {"ours": "from agentguard import budget, step", "DBOS": "from dbos import DBOS"}
    rounds = [{name: seconds(statement) for name, statement in statements.items()} for _ in range(10)][1:]
    return {name: sorted(each[name] for each in rounds)[4] * 1e6 for name in statements}
