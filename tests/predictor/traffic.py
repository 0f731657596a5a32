"""Seeded calls, run against a predictor as steps would run them."""

import random
from dataclasses import dataclass
from math import inf
from statistics import geometric_mean

from agentguard import learned

LIMIT = learned(300)
START = 1_800_000_000.0


@dataclass
class Run:
    seconds: float
    estimate: object
    inputs: dict

    @property
    def killed(self):
        return self.estimate.timeout < self.seconds < inf


class Traffic:
    def __init__(self, predictor, seed=0, limit=LIMIT):
        self.predictor, self.limit, self.random, self.now = predictor, limit, random.Random(seed), START

    def around(self, seconds, spread=0.2):
        return seconds * self.random.lognormvariate(0, spread)

    def ask(self, task="tool", **inputs):
        return self.predictor.estimate(task, self.limit, **{"at": self.now, **inputs})

    def call(self, seconds, task="tool", **inputs):
        """One call that needs ``seconds``, or hangs if that is infinite."""
        self.now += 600
        estimate = self.ask(task, **inputs)
        if seconds > estimate.timeout:
            self.predictor.observe(estimate, estimate.timeout, "timeout")
        else:
            self.predictor.observe(estimate, seconds, "ok")
        return Run(seconds, estimate, inputs)

    def retried(self, seconds, hangs=0.0):
        """One call's attempts, each needing ``seconds()`` unless it hangs. Returns the first."""
        runs = []
        while len(runs) < 4 and (not runs or runs[-1].seconds > runs[-1].estimate.timeout):
            cut_at = runs[-1].estimate.timeout if runs else None
            runs.append(self.call(inf if self.random.random() < hangs else seconds(), cut_at=cut_at))
        return runs[0]

    def steady(self, count, seconds=10, *, spread=0.2, hangs=0.0, **inputs):
        return [
            self.call(inf if self.random.random() < hangs else self.around(seconds, spread), **inputs)
            for _ in range(count)
        ]

    def sized(self, count, **inputs):
        sizes = [self.random.uniform(20, 200) for _ in range(count)]
        return [self.call(self.around(size / 10, 0.1), size=size, **inputs) for size in sizes]


def false_kills(runs):
    return sum(run.killed for run in runs) / sum(run.seconds < inf for run in runs)


def wait(runs):
    return geometric_mean(run.estimate.timeout for run in runs)
