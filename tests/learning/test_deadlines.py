"""How learned limits, retries and races spend the time that is left."""

import contextlib
import itertools
import random

import anyio
import pytest

import agentguard as ag
from agentguard.testing import run
from tests.learning.helpers import HANG, around, call_each, rows

FAIL = -1.0
_numbers = itertools.count()


class Service:
    """Takes about 10 s. ``play`` scripts the attempts of one call, and a negative number fails after that long."""

    def __init__(self, timeout=ag.learned(600, min=1), spread=0.1, **options):  # noqa: B008
        self.step = ag.step(self._answer, timeout=timeout, idempotent=True, name=f"service-{next(_numbers)}", **options)
        self._spread, self._script, self.starts, self.running = spread, [], [], 0

    async def _answer(self, seconds):
        seconds = self._script.pop(0) if self._script else seconds
        self.starts.append(anyio.current_time())
        self.running += 1
        try:
            await anyio.sleep(abs(seconds))
        finally:
            self.running -= 1
        if seconds < 0:
            raise ConnectionError
        return seconds

    async def warm(self, count=300):
        await call_each(self.step, around(10, count, spread=self._spread))
        return self

    async def play(self, *script, deadline=None):
        """Returns when each attempt started, and when the call ended."""
        self._script, self.starts, began = list(script), [], anyio.current_time()
        with ag.budget(deadline):
            await self.step(script[-1])
        return [start - began for start in self.starts], anyio.current_time() - began


def played(*script, deadline=None, count=300, **options):
    async def main():
        return await (await Service(**options).warm(count)).play(*script, deadline=deadline)

    return run(main)


def test_a_hang_is_cut_in_time_for_its_retry():
    options = {"timeout": ag.learned(6000), "count": 15}
    assert played(HANG, 10, deadline=90, **options) == ([0, pytest.approx(30)], pytest.approx(40))
    assert played(HANG, 10, **options)[0][1] > 40


def test_a_near_deadline_does_not_shorten_a_limit_below_min():
    assert played(HANG, 10, timeout=ag.learned(600, min=40), deadline=60)[0] == [0, pytest.approx(40)]


def test_a_near_deadline_does_not_cut_usual_runs():
    async def main():
        service = await Service().warm()
        return [len((await service.play(seconds, deadline=28))[0]) for seconds in around(10, 300, seed=1)]

    assert run(main).count(1) >= 294


def test_an_attempt_is_not_cut_if_no_retry_could_follow():
    assert played(19, deadline=20) == ([0], pytest.approx(19))
    with pytest.raises(ag.BudgetExceeded, match="learned limit"):
        played(19, deadline=20, attempts=1)


def test_the_retry_follows_our_own_cut_at_once(events):
    played(HANG, 10)
    played(HANG, 10, backoff=4)
    played(HANG, 10, timeout=30)
    assert [retry.wait for retry in events("retry")[-3:]] == [0, pytest.approx(4, abs=1), pytest.approx(1, abs=0.25)]


def test_only_the_first_wait_after_an_error_gives_way_to_a_near_deadline():
    starts, _ = played(FAIL, FAIL, 10, deadline=21)
    assert starts[1] == pytest.approx(1.4, abs=0.1) and starts[2] - starts[1] == pytest.approx(3, abs=0.5)


def test_with_no_deadline_the_race_starts_at_the_p95():
    starts, ended = played(HANG, 10, hedge=True)
    assert starts == [0, pytest.approx(11.8, abs=0.8)] and ended == pytest.approx(starts[1] + 10)


@pytest.mark.parametrize("timeout", [ag.learned(600), 100, None])
def test_the_race_starts_earlier_when_time_is_short(timeout):
    roomy, tight = (played(HANG, 10, hedge=True, timeout=timeout, deadline=left)[0][1] for left in (1000, 14))
    assert tight < 4 and 11 < roomy < 15


@pytest.mark.parametrize("second", [HANG, FAIL], ids=["hangs", "fails"])
def test_a_race_that_gives_no_answer_is_followed_by_another(second):
    starts, ended = played(HANG, second, 10, hedge=True)
    assert starts[2] == pytest.approx(2 * starts[1]) and ended == pytest.approx(starts[2] + 10)


def test_a_raced_attempt_that_is_only_slow_may_finish_and_the_losers_are_ended(store):
    async def main():
        service = await Service(hedge=True).warm()
        return await service.play(30, 30, 30), service.running

    (starts, ended), running = run(main)
    assert (len(starts), ended, running) == (3, pytest.approx(30), 0)
    assert [(row.outcome, row.hedged) for row in rows()[-3:]] == [
        ("ok", False),
        ("cancelled", True),
        ("cancelled", True),
    ]


def test_a_very_slow_raced_attempt_is_not_cut_when_its_retry_could_not_meet_the_deadline():
    starts, ended = played(100, 100, 100, 100, hedge=True, deadline=120)
    assert (len(starts), ended) == (3, pytest.approx(100))


def test_a_call_whose_attempts_all_hang_still_ends():
    with pytest.raises(ag.BudgetExceeded, match="learned limit") as caught:
        played(HANG, hedge=True, attempts=1)
    assert caught.value.elapsed < 100


def test_there_is_no_race_without_history():
    assert played(100, hedge=True, count=0, deadline=200)[0] == [0]


@pytest.mark.parametrize("deadline", [12, 15, 30, 1000, None])
def test_races_stay_under_a_tenth_of_the_calls(deadline):
    async def main():
        service, calls = await Service(hedge=True, spread=0.3).warm(50), 0
        for seconds in around(10, 2000, seed=1, spread=0.3):
            with contextlib.suppress(ag.BudgetExceeded):
                await service.play(seconds, deadline=deadline)
            calls += len(service.starts)
        return calls / 2000

    assert 1 < run(main) < 1.1


def test_races_save_most_of_the_deadlines_that_hangs_would_cost():
    def missed(**options):
        async def main():
            service, draw, count = await Service(spread=0.5, **options).warm(), random.Random(0), 0
            for seconds in around(10, 1000, seed=1, spread=0.5):
                try:
                    await service.play(*[HANG] * (draw.random() < 0.03), seconds, deadline=45)
                except ag.BudgetExceeded:
                    count += seconds < 45
            return count

        return run(main)

    assert missed(hedge=True) < missed() / 2


def test_the_virtual_clock_runs_through_years_of_long_calls():
    assert run(call_each, ag.step(anyio.sleep, timeout=ag.learned(1e6)), around(123_456.789, 600)) <= 6
