"""A slice of the seeded trials: shared and nested caps, results of any size, races, timeouts, kills and resumes."""

import statistics

from benchmarks.agent_spend import run_trial


def test_no_cap_is_passed_and_every_agent_that_started_answers():
    outcomes = [run_trial(seed, most_agents=8) for seed in range(24)]
    for seed, outcome in enumerate(outcomes):
        assert not outcome.passed_a_cap and not outcome.agents["gave no answer"], seed
        assert outcome.spent_is_the_bill or not outcome.all_arrived, seed
    assert {outcome.all_arrived for outcome in outcomes} == {True, False}
    assert statistics.fmean(outcome.spent for outcome in outcomes if outcome.would_go_on) > 0.7
