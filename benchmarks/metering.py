"""What metering adds to a model request: python -m benchmarks.metering [--trials N]

Times are CPU time, in interleaved rounds, with a transport that answers from memory.
"""

import argparse
import asyncio
import json
import statistics
import time

import httpx2

import agentguard as ag
from agentguard._spend import LastTurn, ModelRequest, Usage, hold_request
from agentguard.http import guard

MODEL = "gpt-4o"
USAGE = {"model": MODEL, "usage": {"prompt_tokens": 1000, "completion_tokens": 200}}
WORD = b'data: {"id":"c","model":"gpt-4o","choices":[{"index":0,"delta":{"content":" word"}}],"usage":null}\n\n'
WHOLE = [json.dumps({"choices": [{"message": {"content": "word " * 200}}], **USAGE}).encode()]
STREAM = [*[WORD] * 200, b"data: %b\n\n" % json.dumps({"choices": [], **USAGE}).encode(), b"data: [DONE]\n\n"]
# name: (messages of 1 KB, streamed)
REQUESTS = {"1 KB": (1, False), "20 KB": (20, False), "200 KB": (200, False), "1 KB, 200 chunks": (1, True)}


def new_client(streamed):
    async def chunks():
        for chunk in STREAM if streamed else WHOLE:
            yield chunk

    headers = {"content-type": "text/event-stream" if streamed else "application/json"}
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, headers=headers, content=chunks()))
    return httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")


async def micros(call, caps, times=20):
    with ag.budget(600, **caps):
        began = time.process_time()
        for _ in range(times):
            await call()
        return (time.process_time() - began) / times * 1e6


async def medians(contenders, rounds=25):
    samples = [[await micros(*contender) for contender in contenders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


async def through_http(messages, streamed):
    conversation = [{"role": "user", "content": f"{number:04} " * 200} for number in range(messages)]
    body = json.dumps({"model": MODEL, "messages": conversation, "stream": streamed}).encode()
    bare, guarded = new_client(streamed), guard(new_client(streamed))

    def posting(client):
        return lambda: client.post("/v1/chat/completions", content=body)

    return await medians([(posting(bare), {}), (posting(guarded), {}), (posting(guarded), {"dollars": 1000})])


async def crowd(size):
    """Microseconds for each of ``size`` requests, of which the cap has room for only a few at a time."""

    async def ask():
        with await hold_request(ModelRequest(MODEL, 1_000_000, 1000)) as hold:
            await asyncio.sleep(0)
            hold.settle(Usage(1, 1))

    return await micros(lambda: asyncio.gather(*(ask() for _ in range(size))), {"tokens": 4_500_000}, 1) / size


async def measure():
    last_turn = LastTurn()

    async def hold_and_settle():
        with await hold_request(ModelRequest(MODEL, 1000), last_turn) as hold:
            hold.settle(Usage(1000, 200))

    uncapped, capped = await medians([(hold_and_settle, {}), (hold_and_settle, {"dollars": 1000})])
    print(f"A hold and its settlement: {uncapped:,.0f} µs with no cap, {capped:,.0f} µs under one")
    for size in (1000, 10_000):
        print(f"The same with {size:,} requests waiting: {await crowd(size):,.0f} µs")
    print("\n| Request | Bare client | Added with no cap | Added under a cap |\n|---|---|---|---|")
    for name, shape in REQUESTS.items():
        bare, counted, held = await through_http(*shape)
        print(f"| {name} | {bare:,.0f} µs | {counted - bare:,.0f} µs | {held - bare:,.0f} µs |")


def run_trials(count):
    from tests.spend.test_http import PRICES, trial

    ag.configure(prices={"m": PRICES})
    used = [asyncio.run(trial(seed)) for seed in range(count)]  # A trial raises if the bill passes its cap.
    print(f"{count} trials stayed under their caps, and spent {statistics.mean(used):.0%} of them on average")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, help="run this many random trials through HTTP instead")
    parser.add_argument("--shared", help="not used")
    trials = parser.parse_args().trials
    run_trials(trials) if trials else asyncio.run(measure())


if __name__ == "__main__":
    main()
