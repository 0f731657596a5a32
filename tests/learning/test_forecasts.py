"""Forecasts for pools and races, while the first reading of the store is still under way."""

from concurrent.futures import ThreadPoolExecutor

from agentguard._budgets.protocols import Work
from agentguard._learning.shared import SharedPredictor


def test_a_forecast_waits_for_the_first_reading_once_and_does_not_lock_it_out(monkeypatch):
    shared, lock_was_free = SharedPredictor(), []

    def try_lock():
        if is_free := shared.lock.acquire(blocking=False):
            shared.lock.release()
        return is_free

    with ThreadPoolExecutor(1) as reader:
        monkeypatch.setattr(shared, "_block", lambda: lock_was_free.append(reader.submit(try_lock).result()))
        assert shared.forecast(Work("search"), 0.0, None) is None
    assert lock_was_free == [True]
