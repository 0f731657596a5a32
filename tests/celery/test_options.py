"""Celery's own options, on guarded tasks."""

import asyncio
import datetime
import math

import celery
import pytest
from celery.exceptions import ImproperlyConfigured, SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

import agentguard as ag
from agentguard_celery import Guard, RemoteError
from tests.support import eventually


@pytest.fixture(params=["delay", "remote", "eager", "eager remote"])
def call(request, tasks):
    """Each way to have a task run."""

    def run(task, *args):
        if "remote" in request.param:
            return asyncio.run(tasks.guard.remote(task)(*args))
        return task.delay(*args).get(60, interval=0.01)

    tasks.app.conf.task_always_eager = "eager" in request.param
    yield run
    tasks.app.conf.task_always_eager = False


def test_autoretry_tries_the_failed_step_again_and_repeats_no_effect(tasks, call):
    assert call(tasks.persist) == "answer"
    assert tasks.log() == ["pay", "call", "call", "call"]
    with pytest.raises(BrokenPipeError):
        call(tasks.persist, True)


def test_a_retry_polls_again_and_repeats_no_effect(tasks, call):
    assert call(tasks.wait_for_export) == 2
    assert tasks.log() == ["start export", "poll", "poll", "poll"]


def test_a_retry_with_other_arguments_makes_only_its_new_effects(tasks, call):
    assert call(tasks.count_down, 2) == "liftoff"
    assert tasks.log() == ["begin", "say 2", "say 1", "say 0"]


def test_the_outcome_of_a_quick_retry_is_not_overwritten_by_the_try_before_it(tasks):
    sent = tasks.try_twice.delay("fail")
    eventually(lambda: sorted(tasks.log()) == ["failed", "retried"])
    assert tasks.app.backend.get_task_meta(sent.id, cache=False)["status"] == "FAILURE"


def test_hooks_that_are_given_as_options_hear_of_a_remote_calls_retry_and_result(tasks):
    assert asyncio.run(tasks.guard.remote(tasks.try_twice)("succeed")) == "second try"
    eventually(lambda: sorted(tasks.log()) == ["retried", "success second try"])


def test_a_retry_that_does_not_end_its_try_is_sent_all_the_same(tasks):
    tasks.try_twice.delay("go on")
    eventually(lambda: sorted(tasks.log()) == ["success first try", "success second try"])


def test_a_retry_that_cannot_be_sent_fails_its_task(tasks):
    with pytest.raises(RemoteError, match="SerializerNotInstalled"):
        asyncio.run(tasks.guard.remote(tasks.try_twice)("unsendable"))
    eventually(lambda: "failed" in tasks.log())


def test_a_base_class_wraps_the_body_and_hears_its_result(tasks, call):
    assert call(tasks.misbehave, "no") == "from the base class"
    eventually(lambda: tasks.log() == ["success from the base class"])
    assert (tasks.misbehave.acks_late, tasks.double.acks_late) == (False, True)


def test_pydantic_models_go_in_and_come_out(tasks, call):
    assert call(tasks.mirror, tasks.Point(x=1)) in ({"x": -1}, tasks.Point(x=-1))


def test_a_step_can_be_bound(tasks, call):
    assert call(tasks.bound_step, 1) == ["bound_step", 1]


def test_a_task_can_call_itself_as_a_function_and_another_eagerly(tasks, call):
    assert (call(tasks.factorial, 4), call(tasks.call_eagerly)) == (24, 8)
    assert asyncio.run(tasks.factorial(3)) == 6


def test_a_replacing_task_has_a_run_of_its_own(tasks):
    assert tasks.hand_over.delay(1).get(60) == 42
    assert tasks.log() == ["hand over 1", "hand over 0", "double 21"]
    with pytest.raises(TypeError, match=r"replace\(\) cannot be used"):
        asyncio.run(tasks.guard.remote(tasks.hand_over)(1))


def test_wrong_arguments_are_refused_when_sent(tasks):
    with pytest.raises(TypeError, match="number"):
        tasks.double.delay()


def test_a_task_for_later_is_not_held_to_its_senders_deadline(tasks):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=0.2)
    with ag.budget(50):
        sent = [tasks.time_left.apply_async(**options) for options in ({"countdown": 0.2}, {"eta": soon}, {})]
    first, second, at_once = (each.get(60) for each in sent)
    assert first == second == math.inf and at_once < 50


def test_a_soft_time_limit_is_raised_in_the_body(tasks):
    recovering, failing = tasks.slow.delay(True), tasks.slow.delay(False)
    assert recovering.get(60) == "partial"
    with pytest.raises(SoftTimeLimitExceeded):
        failing.get(60)
    assert tasks.log() == ["wrapped up"]


def test_a_task_cleans_up_ahead_of_its_time_limit(tasks):
    assert 90 < tasks.time_left.apply_async(time_limit=100).get(60) <= 99
    with pytest.raises(TimeLimitExceeded):
        tasks.misbehave.apply_async(["hang"], time_limit=1.5).get(60)
    assert "stopped" in tasks.log()


def test_groups_chords_maps_and_callbacks(tasks):
    double = tasks.double
    assert celery.chord([double.s(1), double.s(2)], double.s(), app=tasks.app).delay().get(60) == [2, 4, 2, 4]
    assert double.map([5, 5]).delay().get(60) == [10, 10]
    assert tasks.log().count("double 5") == 2
    assert double.chunks([(1,), (2,), (3,)], 2).group().delay().get(60) == [[2, 4], [6]]
    double.apply_async([7], link=double.s())
    tasks.misbehave.apply_async(["raise"], link_error=tasks.report.s())
    eventually(lambda: {"double 14", "reported Peculiar('odd')"} <= set(tasks.log()))


def test_options_of_the_message(tasks):
    options = {"priority": 3, "compression": "gzip", "shadow": "twice", "headers": {"mine": 1}, "task_id": "chosen"}
    assert tasks.double.apply_async([2], **options).get(60) == 4
    assert ag.runs.inspect_run("celery-chosen", store=tasks.URL).finished
    with pytest.raises(TaskRevokedError):
        tasks.double.apply_async([3], expires=-1).get(60)


def test_a_green_pool_serves_plain_tasks_and_refuses_async_ones_by_name(deploy):
    with deploy() as tasks, ag.budget(100):
        tasks.start_worker("-P", "gevent")
        assert tasks.look.delay().get(60)[0] < 100
        with pytest.raises(ImproperlyConfigured, match="gevent pool"):
            tasks.double.delay(1).get(60)


def test_tasks_that_run_at_once_share_one_loop_and_each_has_its_own_request(deploy):
    with deploy() as tasks:
        tasks.start_worker("-P", "threads", "-c", "4")
        for sent in [tasks.whoami.delay(0.2) for _ in range(6)]:
            assert sent.get(60) == [sent.id, sent.id, sent.id, 1]
        assert tasks.wait_for_export.delay().get(60) == 2
        with ag.budget(0.5):
            hung = tasks.misbehave.delay("hang")
        with pytest.raises(ag.BudgetExceeded):
            hung.get(60)


def test_one_loop_serves_a_prefork_process_for_life(tasks):
    assert [tasks.whoami.delay().get(60)[-1] for _ in range(4)] == [1] * 4


def test_declaring_a_task_does_not_finalize_the_app():
    app = celery.Celery(set_as_current=False, autofinalize=False)
    Guard(app, store="memory://").task(asyncio.sleep, shared=False)
    assert not app.finalized


def test_what_cannot_be_a_task_is_refused_by_name():
    async def stream():
        yield

    guard = Guard(celery.Celery(set_as_current=False), store="memory://")
    with pytest.raises(TypeError, match="async generator"):
        guard.task(stream)
    with pytest.raises(ValueError, match="result backend"):
        guard.remote(guard.task(asyncio.sleep, shared=False))
