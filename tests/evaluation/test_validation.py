"""The helpers of the calibration study, which `make validate` runs."""

import pytest

from benchmarks import validate


def test_the_population_values_are_those_that_the_simulation_was_given(monkeypatch):
    monkeypatch.setattr(validate, "POPULATION_SIZE", 50_000)
    for scenario, metric in zip(validate.SCENARIOS, ["r2", "liability_r2"], strict=False):
        truth = validate.compute_true_values(scenario, seed=1)
        assert truth[metric, "incremental"] == pytest.approx(scenario.score_r2, abs=0.005)


@pytest.mark.parametrize(
    "scenario", validate.SCENARIOS, ids=lambda scenario: f"{scenario.name}, {scenario.family.name}"
)
def test_every_scenario_runs(scenario, monkeypatch):
    monkeypatch.setattr(validate, "POPULATION_SIZE", 2000)
    monkeypatch.setattr(validate, "REPLICATE_COUNT", 20)
    results = validate.run_scenario(scenario, study_count=1, seed=1)
    assert len(results) > 1 and set(results["value"]) <= {0, 1}


def test_a_value_beyond_its_limits_is_a_miss():
    assert validate.format_result_row("scenario", "check", 0.95, 0.93, 0.97).endswith("| ok |")
    assert validate.format_result_row("scenario", "check", 0.9, 0.93, 0.97).endswith("| MISS |")
