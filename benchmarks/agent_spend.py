"""Seeded trials of agents under shared caps, against a provider that keeps its own bill. Also what metering costs."""

import argparse
import asyncio
import json
import logging
import math
import os
import random
import re
import statistics
import time
import uuid
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest import mock

import agentguard as ag
from agentguard._base.jitter import jitter
from agentguard.agents import AgentGuard, Usage
from tests.agents import frameworks
from tests.agents.provider import PRICES, Provider, Reply

os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", OPENAI_AGENTS_DISABLE_TRACING="true", LANGSMITH_TRACING="false")

TOOLS = [{"type": "function", "function": {"name": "read"}}]
WAYS = ["pydantic_ai", "langchain", "openai_agents", *frameworks.STREAMED[1::2], "pydantic_ai-messages"]
MODEL_TIMEOUT = 120


@dataclass
class Outcome:
    unit: str
    used: float
    """The bill, as a share of the cap."""
    spent: float = 0.0
    passed_a_cap: bool = False
    all_arrived: bool = True
    spent_is_the_bill: bool = True
    would_go_on: bool = True
    agents: Counter = field(default_factory=Counter)


class Trial:
    def __init__(self, seed, most_agents=32, calm=False):
        chance = self.chance = random.Random(seed)
        self.agents = round(math.exp(chance.uniform(0, math.log(most_agents + 0.49))))
        self.unit = chance.choice(["tokens", "dollars"])
        # For each agent, from a few turns' worth to a few dozen.
        size = self.agents * 8 ** chance.random()
        self.cap = round(15_000 * size) if self.unit == "tokens" else round(0.08 * size, 2)
        self.groups = 1 if calm else chance.choice([1, 1, 2, 3])
        self.inner_cap = type(self.cap)(self.cap * chance.uniform(1, 1.8) / self.groups)
        self.turns = chance.choice([math.inf, math.inf, math.inf, 4])
        self.result_bytes = chance.choice([300, 2000, 2000, 8000])
        self.troubles = set() if calm else {name for name in ("hedge", "timeout", "kill") if chance.random() < 0.3}
        self.run_id = uuid.uuid4().hex
        self.provider = Provider()
        self.provider.script = self.reply
        self.provider.bytes_per_token = chance.choice([1, 3, 4, 4, 4])

    def reply(self, request):
        chance = self.chance
        after = chance.lognormvariate(1, 0.5)
        if "hedge" in self.troubles and chance.random() < 0.05:
            after *= 15
        if "timeout" in self.troubles and (luck := chance.random()) < 0.06:
            return [Reply(after=9999), Reply(drops=True), Reply(status=529)][int(luck / 0.02)]
        reasoning = int(chance.lognormvariate(4.5, 1))
        if request.tools and len(request.results) < self.turns:
            calls = [("read", {})] * chance.choice([1, 1, 1, 3])
            return Reply(calls=calls, reasoning=reasoning, after=after)
        return Reply("word " * int(chance.lognormvariate(5.5, 0.7)), reasoning=min(reasoning, 800), after=after)

    def tool(self):
        async def read() -> str:
            await asyncio.sleep(self.chance.random())
            size = self.result_bytes * self.chance.lognormvariate(0, 1)
            return "page " * int((1_000_000 if self.chance.random() < 0.01 else size) / 5)

        return read

    def options(self):
        options = {"tool_defaults": {"idempotent": True}}
        if "hedge" in self.troubles:
            options["backup"] = ["spare"]
        if "timeout" in self.troubles:
            options["model"] = {"timeout": MODEL_TIMEOUT, "attempts": 4, "backoff": 1}
        return options

    def bare_loop(self):
        """The own-loop API with no SDK, which is quick enough for a thousand trials."""
        guard, read = AgentGuard(**self.options()), self.tool()

        async def ask(turn):
            choice = {"tools": TOOLS, "tool_choice": "none" if turn.final else "auto"}
            body = {"model": turn.model, "messages": turn.messages, "max_completion_tokens": turn.max_output} | choice
            reply, _, ((content, _),) = await self.provider.deliver("/chat/completions", body)
            if reply.status != 200:
                raise Overloaded
            return json.loads(content)

        async def use(call):
            result = await guard.call_tool("read", read, {}, call_id=call["id"])
            return {"role": "tool", "tool_call_id": call["id"], "content": str(result)}

        async def run(prompt):
            messages = [{"role": "user", "content": prompt}]
            while True:
                reply = (await guard.call_model(ask, messages, model="scripted", tools=TOOLS))["choices"][0]["message"]
                if "tool_calls" not in reply:
                    return frameworks.Answer(reply["content"], None)
                messages += [reply, *await asyncio.gather(*map(use, reply["tool_calls"]))]

        return run

    async def entry(self, run):
        async def agent(number):
            try:
                return (await run(f"Agent {number}. " + "word " * 100)).text
            except Exception as error:
                return error

        async def group(first):
            cap = ag.budget(name=f"group {first}", **{self.unit: self.inner_cap}) if self.groups > 1 else nullcontext()
            with cap:
                numbers = range(first, self.agents, self.groups)
                return zip(numbers, await asyncio.gather(*map(agent, numbers)), strict=True)

        in_run = ag.resumable(self.run_id, store="memory://") if "kill" in self.troubles else nullcontext()
        async with in_run:
            with ag.budget(36_000, name="all", **{self.unit: self.cap}) as self.scope:
                return dict(pair for each in await asyncio.gather(*map(group, range(self.groups))) for pair in each)

    async def guarded(self, way):
        for kills in reversed(range(3 if "kill" in self.troubles else 1)):
            run = (
                self.bare_loop()
                if way == "bare"
                else frameworks.build(way, self.provider, [self.tool()], **self.options())
            )
            task = asyncio.create_task(self.entry(run))
            await asyncio.wait([task], timeout=self.chance.uniform(0, 30) if kills else None)
            task.cancel()
            await asyncio.wait([task])
        return self.judge(task.result(), getattr(self.scope.spent, self.unit))

    async def with_usage_limits(self):
        """pydantic-ai's own way: one ``RunUsage`` and one ``UsageLimits`` for all the agents."""
        from pydantic_ai import Agent, RunUsage, UsageLimitExceeded, UsageLimits

        agent, usage = Agent(frameworks.pydantic_model(self.provider), tools=[self.tool()]), RunUsage()
        limits = UsageLimits(request_limit=None, total_tokens_limit=self.cap)

        async def run(number):
            try:
                return (await agent.run(f"Agent {number}. " + "word " * 100, usage=usage, usage_limits=limits)).output
            except UsageLimitExceeded as error:
                return error

        return self.judge(dict(enumerate(await asyncio.gather(*map(run, range(self.agents))))), usage.total_tokens)

    def judge(self, answers, spent):
        provider, bills, last = self.provider, Counter(), {}
        for charge in provider.bill:
            number = int(re.search(r"Agent (\d+)", str(charge.request.items[:2]))[1])
            bills[number % self.groups] += getattr(charge, self.unit)
            last[number] = charge.request
        bill, lost = sum(bills.values()), set(map(id, provider.lost))
        outcome = Outcome(self.unit, bill / self.cap, spent / self.cap, all_arrived=not lost)
        outcome.passed_a_cap = bill > self.cap or (self.groups > 1 and max(bills.values(), default=0) > self.inner_cap)
        outcome.spent_is_the_bill = math.isclose(spent, bill, rel_tol=1e-9)
        outcome.would_go_on = self.turns == math.inf
        for number, answer in answers.items():
            if isinstance(answer, str) and answer:
                outcome.agents["answered"] += 1
            elif getattr(answer, "status_code", None) == 529:
                outcome.agents["met an overload on every attempt"] += 1
            elif number not in last:
                outcome.agents["did not start"] += 1
            else:
                outcome.agents["lost its last request" if id(last[number]) in lost else "gave no answer"] += 1
        assert not provider.refusals and not provider.rewrites
        return outcome


class Overloaded(Exception):
    status_code = 529


def run_trial(seed, way="bare", **options):
    ag.configure(prices={"scripted": PRICES, "spare": PRICES})
    trial = Trial(seed, **options)
    with mock.patch.object(jitter, "random", random.Random(seed).random):
        return ag.testing.run(trial.with_usage_limits if way == "limits" else lambda: trial.guarded(way))


def report(title, outcomes):
    arrived = [each for each in outcomes if each.all_arrived]
    agents = sum((each.agents for each in outcomes), Counter())
    shares = {
        unit: [each.spent for each in outcomes if each.would_go_on and each.unit in unit]
        for unit in ("tokens dollars", "tokens", "dollars")
    }
    both, tokens, dollars = (f"{statistics.fmean(values):.0%}" if values else "-" for values in shares.values())
    print(
        f"{title}: {len(outcomes)} trials; a cap was passed in {sum(each.passed_a_cap for each in outcomes)} "
        f"(highest bill {max(each.used for each in outcomes):.0%} of its cap); spent was the bill in "
        f"{sum(each.spent_is_the_bill for each in arrived)} of the {len(arrived)} where every reply arrived; "
        f"spent averaged {both} of the cap (tokens {tokens}, dollars {dollars}); agents: {dict(agents)}",
        flush=True,
    )


async def metering(turns, rounds=15):
    """Median processor µs for one model call with no network, under no cap and under both kinds."""
    ag.configure(prices={"scripted": PRICES})
    guard, samples = AgentGuard(), {"no cap": [], "capped": []}

    async def ask(turn):
        turn.report(Usage(250 * len(turn.messages), 20))
        return {"role": "assistant", "tool_calls": [{"id": f"call {len(messages)}", "function": {"name": "read"}}]}

    for _ in range(rounds):
        for name, caps in (("no cap", {}), ("capped", {"tokens": 10**10, "dollars": 10**6})):
            messages, started = [{"role": "user", "content": "Go."}], time.process_time()
            with ag.budget(600, **caps), guard.one_agent():
                for _ in range(turns):
                    reply = await guard.call_model(ask, messages, model="scripted", tools=TOOLS)
                    messages += [
                        reply,
                        {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "x" * 1000},
                    ]
            samples[name].append((time.process_time() - started) / turns * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000, help="through the own-loop API")
    parser.add_argument("--framework-trials", type=int, default=70, help="spread over the frameworks and their APIs")
    parser.add_argument("--peer-trials", type=int, default=30, help="with token caps and no troubles")
    options = parser.parse_args()
    logging.disable()
    for turns in (10, 100):
        bare, capped = asyncio.run(metering(turns)).values()
        print(
            f"A model call, over {turns} turns: {bare:.0f} µs with no cap, and {capped - bare:.0f} µs more under caps"
        )
    if options.trials:
        report("Own loop", [run_trial(seed) for seed in range(options.trials)])
    if options.framework_trials:
        report("Frameworks", [run_trial(seed, WAYS[seed % len(WAYS)]) for seed in range(options.framework_trials)])
    seeds = [seed for seed in range(10 * options.peer_trials) if Trial(seed).unit == "tokens"][: options.peer_trials]
    for title, way in (("pydantic-ai with Guard", "pydantic_ai"), ("pydantic-ai's UsageLimits", "limits")) * bool(
        seeds
    ):
        report(title, [run_trial(seed, way, calm=True) for seed in seeds])


if __name__ == "__main__":
    main()
