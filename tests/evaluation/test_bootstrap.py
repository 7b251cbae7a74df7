from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from prsflow.evaluation.bootstrap import Resampler, gather_replicates, run_bootstrap
from prsflow.evaluation.inference import (
    compute_bootstrap_p_value,
    compute_percentile_interval,
    compute_signed_interval,
)
from prsflow.evaluation.nested_models import NestedModels
from prsflow.evaluation.target import create_subsets
from prsflow.stats.outcome_families import BINARY
from prsflow.stats.outcomes import Outcome
from tests.evaluation.targets import (
    FAMILY_NAMES,
    create_target,
    find_diagnostics,
    get_metrics,
    run_evaluation,
    simulate_data,
)


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_a_replicate_equals_a_fit_to_the_resampled_rows(family_name):
    outcome, covariates, score = simulate_data(family_name)
    rare_level = np.arange(400) < 4  # Many replicates lack it, or have only cases or only controls in it.
    covariates = np.column_stack([covariates, rare_level])
    target = create_target(outcome, covariates, {"score": score})
    weights = Resampler(target, 30, seed=1).draw_weights(0)
    for counts, actual in zip(weights, NestedModels(create_subsets(target)[0]).fit(weights), strict=True):
        sample_indices = np.repeat(np.arange(400), counts.astype(int))
        models = NestedModels(
            create_subsets(
                create_target(
                    outcome.take(sample_indices), covariates[sample_indices], {"score": score[sample_indices]}
                )
            )[0]
        )
        expected = models.fit(models.unit_weights)[0]
        for field, tolerance in {
            "linear_log_likelihood": 1e-6,
            "log_likelihood": 5e-3,
            "concordance": 1e-3,
            "brier": 1e-4,
        }.items():
            assert_allclose(actual[field], expected[field], atol=tolerance, rtol=0)
        assert_allclose(
            actual["effect"][2:] * score[sample_indices].std() / score.std(),
            expected["effect"][2:],
            atol=2e-3,
        )


@pytest.mark.parametrize("family_name", FAMILY_NAMES)
def test_jobs_and_threads_do_not_change_results(family_name):
    outcome, covariates, score = simulate_data(family_name, sample_count=150)
    groups = {"most": np.array(["a", "a", ""] * 50)}
    target = create_target(outcome, covariates, {"a": score, "b": score + covariates[:, 1]}, groups=groups)
    expected, *results = (
        run_evaluation(target, replicate_count=210, job_count=job_count, threads=threads)
        for job_count, threads in [(1, 1), (3, 2), (8, 1)]
    )
    for actual in results:
        for name, table in expected.to_dict().items():
            pd.testing.assert_frame_equal(table, actual[name], check_exact=True)
        assert actual.diagnostics == expected.diagnostics


def test_a_replicate_depends_on_neither_other_scores_nor_the_number_of_replicates():
    outcome, covariates, score = simulate_data("binary")

    def compute_effects(scores, replicate_count, seed=1):
        shard = run_bootstrap(
            create_target(outcome, covariates, scores),
            replicate_count=replicate_count,
            job_index=0,
            job_count=1,
            seed=seed,
            threads=1,
        )
        return gather_replicates([shard], 0)["effect"][:120, -1]

    expected = compute_effects({"a": score}, 120)
    assert_allclose(compute_effects({"b": score**2, "a": score}, 200), expected, rtol=1e-9)
    assert not np.allclose(compute_effects({"a": score}, 120, seed=2), expected)


def test_the_members_of_a_family_have_equal_weights():
    outcome, covariates, score = simulate_data("binary")
    weights = Resampler(
        create_target(outcome, covariates, {"a": score}, np.arange(400) % 100 * 7), 50, seed=1
    ).draw_weights(0)
    assert (weights.reshape(50, 4, 100) == weights[:, None, :100]).all()
    assert (weights.sum(axis=1) == 400).all()


def test_replicates_without_a_case_are_counted_and_reported():
    _, covariates, score = simulate_data("binary", sample_count=60)
    target = create_target(Outcome(BINARY, 1.0 * (np.arange(60) < 2)), covariates[:, :0], {"a": score})
    tables = run_evaluation(target, replicate_count=100)
    failed_count = (Resampler(target, 100, seed=1).draw_weights(0)[:, :2].sum(axis=1) == 0).sum()
    assert tables["bootstrap_summary"]["failed"].tolist() == [failed_count]
    (warning,) = find_diagnostics(tables, "failed_replicates")
    assert warning.level == "warning"
    assert warning.fields == {"failed_count": failed_count, "replicate_count": 100}
    assert np.isfinite(get_metrics(tables, "a")["ci_low"]["auc", "score"])


def test_folds_widen_cross_fitted_scores_only():
    outcome, covariates, score = simulate_data("quantitative")
    folds = 1 + np.arange(400) % 4
    standardized = (
        pd.Series(score).groupby(folds).transform(lambda values: (values - values.mean()) / values.std())
    )
    unfolded_target = create_target(outcome, covariates, {"learned": standardized, "fixed": score})
    scores = {"learned": score * folds + 10 * folds, "fixed": score}
    before, after = (
        run_evaluation(unfolded_target),
        run_evaluation(replace(unfolded_target, scores=scores, folds=folds, fixed_scores={"fixed"})),
    )
    pd.testing.assert_frame_equal(get_metrics(before, "fixed"), get_metrics(after, "fixed"))
    for row, scale in [(("beta_per_sd", "full"), np.positive), (("r2", "incremental"), np.sqrt)]:
        old, new = (get_metrics(tables, "learned").T[row] for tables in (before, after))
        assert new.estimate == pytest.approx(old.estimate)
        assert scale(new.ci_high) - scale(new.ci_low) == pytest.approx(
            np.sqrt(2) * (scale(old.ci_high) - scale(old.ci_low))
        )
        assert new.ci_method == f"{old.ci_method}+folds"


def test_percentiles_are_order_statistics_of_one_more_than_the_replicates():
    assert compute_percentile_interval(np.r_[np.arange(199.0, 0, -1), np.nan]) == pytest.approx((5, 195))


def test_a_signed_interval_reaches_zero_only_when_the_signs_disagree():
    roots = np.arange(1.0, 200)
    assert compute_signed_interval((roots - 150) ** 2, roots - 150) == pytest.approx((0, 145**2))
    assert compute_signed_interval(roots**2, -roots) == pytest.approx((25, 195**2))


def test_a_p_value_agrees_with_its_interval():
    for shift in np.linspace(1, 3.5, 40):
        replicates = np.random.default_rng(1).normal(shift, size=199)
        assert (compute_bootstrap_p_value(replicates) <= 0.05) == (
            compute_percentile_interval(replicates)[0] > 0
        )
