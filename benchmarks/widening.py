"""What widening a learned limit saves, for slow inner steps and under load: python -m benchmarks.widening"""

import asyncio
import logging
import os
import random
import subprocess
import sys
import time

import agentguard as ag
from agentguard._learning.load import LoadSignal, process_load
from agentguard._learning.service import LearningService, register
from agentguard.stores import open_store
from benchmarks.timing import alone


def slow_inner_steps(are_steps):
    """Stages of ten parts. In one stage of a hundred, every part takes two to four times as long."""
    logging.disable()
    ag.configure(retrain=False)
    draw, part = random.Random(0), ag.step(asyncio.sleep, timeout=600) if are_steps else asyncio.sleep

    async def main():
        cut = 0
        for _ in range(5000):
            pace = draw.uniform(2, 4) if draw.random() < 0.01 else 1
            seconds = [pace * draw.lognormvariate(0, 0.2) for _ in range(10)]
            with ag.budget(ag.learned(60), name="stage", optional=True) as stage:
                for each in seconds:
                    await part(each)
            cut += stage.expired
        return cut / 5000

    return ag.testing.run(main)


def contention(with_load):
    """Work of 20 ms of CPU time, learned on a calm machine. Then two busy processes start for each core."""
    logging.disable()
    ag.configure(retrain=False)
    register(LearningService(open_store(), load=process_load if with_load else LoadSignal(lambda: dict)))

    def cut_share(seconds):
        cuts, until = [], time.monotonic() + seconds
        while time.monotonic() < until:
            with ag.budget(ag.learned(1, min=0), name="work") as work:
                done_at = time.thread_time() + 0.02
                while time.thread_time() < done_at:
                    pass
            cuts.append(work.expired)
        return sum(cuts) / len(cuts)

    cut_share(8)
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2 * (os.cpu_count() or 1))]
    try:
        return cut_share(5)
    finally:
        for process in busy:
            process.kill()
            process.wait()


def main():
    print("| Healthy runs that pass their limit | With the widening | Without |\n|---|---|---|")
    for title, measure in (("Slow inner steps", slow_inner_steps), ("The first 5 s of contention", contention)):
        print(f"| {title} | {alone(measure, True):.2%} | {alone(measure, False):.2%} |", flush=True)


if __name__ == "__main__":
    main()
