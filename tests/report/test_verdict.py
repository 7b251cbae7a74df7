import subprocess
import sys

import numpy as np
import pytest

from prsflow.report.verdict import format_headlines
from tests.report.synthetic import TRAITS, create_study, create_tables, drop_tables, replace_metric

COHORT_SCORES = {"mine": {"method": "bayes"}}


def create_study_and_tables(trait, scores=COHORT_SCORES, **settings):
    study = create_study({"y": trait}, scores, **settings)
    return study, create_tables(study)


def test_headline_states_the_estimate_interval_and_sample():
    study, tables = create_study_and_tables(TRAITS["height"])
    assert format_headlines(tables, study) == [
        "y: The score 'mine' explains 12.3% of the variance beyond age, sex and 10 PCs (incremental R² "
        "0.123, 95% CI 0.101 to 0.146), in 2,000 people whose outcomes played no part in building it."
    ]


@pytest.mark.parametrize(
    ("trait", "expected_text"),
    [
        (TRAITS["t2d"], "incremental liability R² 0.123"),
        ({"type": "binary"}, "incremental R² 0.123"),
        (TRAITS["cad"], "multiplies the hazard by 1.62 (95% CI 1.59 to 1.64)"),
    ],
)
def test_headline_metric_depends_on_the_trait_type(trait, expected_text):
    study, tables = create_study_and_tables(trait)
    assert expected_text in format_headlines(tables, study)[0]


def test_headline_prefers_the_corrected_metric():
    study, tables = create_study_and_tables(TRAITS["t2d"])
    tables = replace_metric(tables, "r2", metric="liability_r2_corrected", estimate=0.111)
    assert "liability R² 0.111" in format_headlines(tables, study)[0]


@pytest.mark.parametrize(
    ("trait", "effect", "value"),
    [("height", "beta_per_sd", -0.4), ("t2d", "odds_ratio_per_sd", 0.7), ("cad", "hazard_ratio_per_sd", 0.7)],
)
def test_large_r2_does_not_hide_a_reversed_effect(trait, effect, value):
    study, tables = create_study_and_tables(TRAITS[trait])
    line = format_headlines(replace_metric(tables, effect, estimate=value), study)[0]
    assert "wrong direction" in line
    assert "explains" not in line


@pytest.mark.parametrize(
    ("metric", "change", "expected_text"),
    [
        ("effect_neg_log10_p", {"estimate": 1.0}, "no evidence that 'mine' predicts y"),
        ("effect_neg_log10_p", {"estimate": np.nan}, "No test was possible"),
        ("r2", {"ci_low": 0.0}, "The evidence is weak"),
        ("r2", {"estimate": np.nan}, "could not be estimated"),
    ],
)
def test_inconclusive_results_are_labeled(metric, change, expected_text):
    study, tables = create_study_and_tables(TRAITS["height"])
    assert expected_text in format_headlines(replace_metric(tables, metric, **change), study)[0]


@pytest.mark.parametrize("overlap", ["unknown", "none"])
def test_external_score_is_independent_only_if_overlap_is_none(overlap):
    study, tables = create_study_and_tables(
        TRAITS["height"], {"theirs": {"column": "prs", "overlap": overlap}}
    )
    line = format_headlines(tables, study)[0]
    assert ("Overlap unknown" in line) == (overlap == "unknown")
    assert ("no part in building it" in line) == (overlap == "none")


def test_pcs_that_were_not_computed_are_not_reported():
    study, tables = create_study_and_tables(TRAITS["height"])
    tables = drop_tables(tables, {"pc_variance"})
    assert "beyond age and sex (" in format_headlines(tables, study)[0]


def test_verdict_does_not_import_matplotlib():
    code = "import sys, prsflow.report.verdict; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
