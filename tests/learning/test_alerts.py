import json

import pytest

import agentguard as ag
from agentguard.prediction import live
from agentguard.prediction.history import HistoryRow
from agentguard.testing import run
from tests.learning.helpers import DAY, HANG, around, call_each, python, seed, sleeper, steady_rows, warm
from tests.support import eventually


def hanging_every(nth, count):
    return [HANG if i % nth == nth - 1 else seconds for i, seconds in enumerate(around(10, count))]


def alerts(events, measure):
    return [alert for alert in events("alert") if alert.measure == measure]


@pytest.mark.parametrize("timeout", [ag.learned(60), 60], ids=["learned", "fixed"])
def test_a_high_timeout_rate_is_logged_once(events, caplog, timeout):
    ag.configure(history=True)
    run(call_each, sleeper(timeout=timeout), hanging_every(8, 600))
    (alert,) = alerts(events, "timeout_rate")
    assert (alert.path, alert.threshold, alert.value) == ("tool", 0.05, pytest.approx(0.125, abs=0.04))
    assert caplog.text.count("timeout_rate is") == 1


def test_a_few_timeouts_are_not_evidence(events):
    run(call_each, sleeper(), [HANG, 10, HANG, 10, 10])
    run(call_each, sleeper("other"), hanging_every(50, 600))
    assert alerts(events, "timeout_rate") == []


def test_the_threshold_is_a_setting(events):
    ag.configure(alert_timeout_rate=0.005)
    run(call_each, sleeper(), hanging_every(50, 600))
    assert len(alerts(events, "timeout_rate")) == 1


def test_an_alert_comes_again_after_a_recovery(events):
    run(call_each, sleeper(), hanging_every(4, 100) + around(10, 300) + hanging_every(4, 100))
    assert len(alerts(events, "timeout_rate")) == 2


def test_a_parents_expiry_is_no_timeout_of_the_task(events):
    async def main():
        for _ in range(100):
            with ag.budget(1, optional=True):
                await sleeper()(10)

    run(main)
    assert events("alert") == []


def test_short_lived_processes_add_up_to_a_rate(store, events):
    seed(row._replace(outcome="timeout") if i % 5 == 0 else row for i, row in enumerate(steady_rows("tool", 10)))
    run(call_each, sleeper(), [HANG])
    assert len(alerts(events, "timeout_rate")) == 1


@pytest.mark.parametrize("timeout", [ag.learned(20, max=20), 20], ids=["learned", "fixed"])
def test_a_limit_that_cuts_healthy_runs_raises_the_false_kill_alert(events, timeout):
    ag.configure(history=True)

    run(call_each, sleeper(timeout=timeout), around(10, 600, spread=0.5))
    (alert,) = alerts(events, "false_kill_rate")
    assert 0.01 < alert.value < 0.3


@pytest.mark.parametrize("timeout", [ag.learned(60), 20], ids=["learned", "fixed"])
def test_real_hangs_are_not_false_kills(events, timeout):
    ag.configure(history=True)
    run(call_each, sleeper(timeout=timeout), hanging_every(10, 1000))
    assert alerts(events, "false_kill_rate") == []


@pytest.mark.parametrize("timeout", [ag.learned(600, min=600), 600], ids=["learned", "fixed"])
def test_drift_is_noticed_in_the_background_and_said_once(events, timeout):
    ag.configure(history=True)

    async def days(count, seconds):
        for took in around(seconds, 8 * count):
            await sleeper(timeout=timeout)(took)
            await sleeper("pause", timeout=DAY)(DAY / 8)

    async def main():
        await days(20, 10)
        live.refresh()
        assert events("drift") == []
        await days(3, 15)
        eventually(lambda: events("drift"))
        await days(1, 15)
        live.refresh()

    run(main)
    (drift,) = events("drift")
    assert drift.path == "tool" and 1.3 < drift.ratio < 1.7 and drift.earlier_median == pytest.approx(10, rel=0.1)
    assert [alert.value for alert in alerts(events, "drift")] == [drift.ratio]


def test_a_new_process_notices_drift_in_stored_history(store, events):
    seed(steady_rows("tool", 10, ago=20 * DAY, over=10 * DAY) + steady_rows("tool", 20, ago=DAY))
    seed([HistoryRow(0, "tool", 1000)])
    run(sleeper(), 20)
    assert eventually(lambda: events("drift"))[0].ratio == pytest.approx(2, rel=0.1)


def test_a_steady_task_raises_nothing(events):
    run(warm, "tool", 10, 1000)
    assert events("alert") == []


def test_prediction_error_is_a_metric():
    done = python("""
        import anyio, agentguard as ag
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        tool = ag.step(name="tool", timeout=ag.learned(60, min=60))(anyio.sleep)

        async def main():
            for seconds in [10] * 100 + [30]:
                await tool(seconds)

        ag.testing.run(main)
        print(reader.get_metrics_data().to_json())
    """)
    found = json.loads(done.stdout)["resource_metrics"][0]["scope_metrics"][0]["metrics"]
    (point,) = next(metric for metric in found if metric["name"] == "agentguard.prediction.error")["data"][
        "data_points"
    ]
    assert point["count"] > 50 and point["max"] == pytest.approx(3, rel=0.1)


WORKER = """
    import anyio, agentguard as ag

    ag.configure(history=True)
    ag.subscribe(lambda event: event.kind == "alert" and print(event.measure, flush=True))
    tool = ag.step(name="tool", timeout=5)(anyio.sleep)
    ag.testing.run(ag.scan, tool, [1, 60] * 4)
"""


def test_the_timeouts_of_a_fixed_limit_add_up_across_processes_that_end_at_once(store):
    assert [python(WORKER).stdout.split() for _ in range(3)] == [[], [], ["timeout_rate"]]


def test_attempts_that_are_read_back_from_the_store_count_once(store, events):
    async def main():
        await call_each(sleeper(), hanging_every(3, 15))
        live.refresh()
        await call_each(sleeper(timeout=60, refuse_hopeless=True), [HANG])

    run(main)
    assert events("alert") == []
