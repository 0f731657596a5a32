import pytest

from agentguard_dashboard.board import Board
from tests.dashboard.samples import DAY
from tests.history.helpers import record, row


@pytest.fixture
def judge(store):
    def judge(*groups):
        """Each group is how many rows, and their fields."""
        fields = [each for amount, each in groups for _ in range(amount)]
        record(
            store,
            [
                row(each.get("at", 0) + n, **{k: v for k, v in each.items() if k != "at"})
                for n, each in enumerate(fields)
            ],
        )
        return Board(store).view("overview")["tasks"][0]["verdict"]

    return judge


def ok(amount, seconds, limit, **more):
    return amount, {"duration": seconds, "limit": limit, **more}


def hung(amount, limit, **more):
    return ok(amount, limit, limit, outcome="timeout", **more)


def facts(verdict, *names):
    return tuple(verdict[name] for name in ("words", "setting", *names))


def test_one_attempt_under_a_new_limit_is_enough_to_judge_it(judge):
    assert facts(judge(ok(500, 5, 6), ok(1, 5, 3600)), "limit") == ("loose", "timeout=8", 3600)


def test_a_limit_that_was_put_right_is_no_longer_blamed(judge):
    assert facts(judge(hung(50, 2), ok(30, 5, 10))) == ("fine", None)


def test_a_lowered_limit_is_judged_by_the_runs_before_it(judge):
    verdict = judge(ok(90, 2, 60), ok(10, 9, 60), ok(1, 2, 5))
    assert facts(verdict, "killed", "would_cut") == ("too tight", "timeout=15", 10, 0)


def test_real_hangs_cost_less_under_a_shorter_limit(judge):
    assert facts(judge(ok(90, 2, 60), hung(10, 60)), "saved") == ("times out", "timeout=3", 570)


def test_timeouts_beside_runs_that_only_just_finished_get_more_time(judge):
    assert facts(judge(ok(97, 9.5, 10), hung(3, 10)), "saved") == ("close", "timeout=15", -15)


def test_a_task_without_a_limit_is_given_one(judge):
    verdict = judge(ok(30, 4, None), ok(1, 106, None, outcome="cancelled", cause="parent"))
    assert facts(verdict, "saved") == ("no limit", "timeout=6", 100)


def test_few_runs_are_left_to_a_learned_limit(judge):
    assert facts(judge(ok(3, 4, 30))) == ("few runs", "timeout=ag.learned(default=30)")


def test_a_learned_limit_is_given_a_bound(judge):
    verdict = judge(ok(95, 2, 4, source="profile"), ok(5, 6, 4, source="profile", cause="shadow"))
    assert facts(verdict, "killed") == ("too tight", "timeout=ag.learned(default=10, min=10)", 5)


def test_a_task_that_has_slowed_is_judged_by_its_last_days(judge):
    assert facts(judge(ok(900, 2, 10), ok(12, 8, 10, at=10 * DAY)), "healthy") == ("drifting", "timeout=15", 12)
